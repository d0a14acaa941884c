"""`pdscore report`."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pdscore.cli.options import DEFAULT_STORE, JsonOption, StoreOption, VersionOption
from pdscore.cli.output import print_json, print_message, show_progress
from pdscore.cli.pricing import PricingCommand, get_pricing
from pdscore.cli.reading import (
    AsOfOption,
    BadOption,
    DefaultDateOption,
    GoodOption,
    Reading,
    TargetOverrideOption,
    WeightOverrideOption,
    add_reading_flags,
    add_setting_flags,
    build_read_options,
    declare_column_option,
)
from pdscore.scoring.errors import SettingsError, StoreError

if TYPE_CHECKING:
    from pdscore.model_store import Store, Version
    from pdscore.training.report.validation import ValidationReport

app = typer.Typer()

DEFAULT_OUTPUT = Path("report.html")
_MAX_DIFFERENCES = 20


@app.command(cls=PricingCommand)
@add_reading_flags
@add_setting_flags("date", "duration", "end_date", "prepaid", "fit_only")
def report(
    data: Annotated[
        Path | None,
        typer.Argument(
            metavar="DATA", help="Loans to evaluate on instead of the held-out rows, or applicants."
        ),
    ] = None,
    *,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE.html", help="The page.  [default: report.html]"
        ),
    ] = None,
    against: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Compare with this version on DATA.")
    ] = None,
    incumbent: Annotated[
        str | None, declare_column_option("Compare with the score in use now.")
    ] = None,
    challengers: Annotated[
        bool, typer.Option("--challengers", help="Fit other kinds of model to the training DATA.")
    ] = False,
    audit: Annotated[
        list[str] | None, declare_column_option("Compare its groups. Repeatable.")
    ] = None,
    reference: Annotated[
        list[str] | None,
        typer.Option(metavar="COL=VALUE", help="An audit's reference group. Repeatable."),
    ] = None,
    age: Annotated[str | None, declare_column_option("Run the age-62 check on this field.")] = None,
    target: TargetOverrideOption = None,
    bad: BadOption = None,
    good: GoodOption = None,
    weight: WeightOverrideOption = None,
    as_of: AsOfOption = None,
    default_date: DefaultDateOption = None,
    store: StoreOption = DEFAULT_STORE,
    version: VersionOption = None,
    json: JsonOption = False,
    context: typer.Context,
    settings: dict[str, Any],
    reading: Reading,
) -> None:
    """Write a version's validation report as one HTML file."""
    from pdscore.model_store import Store
    from pdscore.model_store.outputs import HTML_PAGE, open_output_path
    from pdscore.training.report.validation import validate

    output = output or (None if json else DEFAULT_OUTPUT)
    model_store = Store(store)
    with (
        open_output_path(output, HTML_PAGE, inputs=[data])
        if output
        else nullcontext() as page_path,
        show_progress() as report_step,
    ):
        model_version, champion = model_store.load(version), model_store.champion()
        report_data = validate(
            model_version,
            data,
            pricing=get_pricing(context),
            against=model_store.load(against) if against else None,
            champion=model_version
            if champion == model_version.number
            else _load_champion(model_store, champion),
            incumbent=incumbent,
            challengers=challengers,
            audit=audit or (),
            reference=_parse_references(reference or []),
            age=age,
            target=target,
            bad=bad,
            good=good,
            weight=weight,
            as_of=as_of,
            default_date=default_date,
            reading=build_read_options(reading),
            progress=report_step,
            **settings,
        )
        if page_path:
            # Importing matplotlib takes half a second, which `--json` can save.
            from pdscore.training.report.validation_page import render_validation_page

            report_step("Drawing")
            page_path.write_text(render_validation_page(report_data), "utf-8")
    if json:
        print_json(report_data)
        return
    lines = [_format_verdict(report_data), *_format_differences(report_data), f"Wrote {output}"]
    print_message("\n".join(lines))


def _format_verdict(report_data: "ValidationReport") -> str:
    summary = report_data["verdict"]
    lines = [
        f"{'Caution: ' * (finding in summary['cautions'])}{finding}"
        for finding in summary["findings"]
    ]
    return "\n  - ".join((summary["headline"], *lines, *summary["filters"]))


def _format_differences(report_data: "ValidationReport") -> list[str]:
    """Return a list of changes for each version that the report compares with."""
    baselines = filter(None, (report_data["against"], report_data["champion"]))
    differences = {baseline["version"]: baseline["differences"] for baseline in baselines}
    sections = []
    for number, rows in differences.items():
        changes = [f"{row['aspect']}: {row['change']}" for row in rows[:_MAX_DIFFERENCES]]
        if omitted_count := len(rows) - len(changes):
            changes.append(f"and {omitted_count:,} more, which the report lists")
        heading = f"Changes from version {number} to version {report_data['version']}:"
        sections.append("\n  - ".join((heading, *(changes or ["none"]))))
    return sections


def _parse_references(arguments: list[str]) -> dict[str, str]:
    references: dict[str, str] = {}
    for argument in arguments:
        column, _, value = argument.partition("=")
        if not (column and value):
            raise SettingsError(f"--reference takes COL=VALUE, such as sex=M, not {argument}.")
        if references.setdefault(column, value) != value:
            raise SettingsError(f"--reference gives {column} two groups; a column has one.")
    return references


def _load_champion(model_store: "Store", number: int | None) -> "Version | None":
    """Load version `number`, or return None: a corrupt champion must not block the report."""
    try:
        return model_store.load(number) if number else None
    except StoreError as error:
        typer.echo(f"Not compared with the champion. {error}", err=True)
        return None
