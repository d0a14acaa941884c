"""The monitoring commands: `outcomes` and `monitor`."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from pdscore.cli.ledger import (
    DEFAULT_LIST_LIMIT,
    CallerOption,
    LedgerOption,
    SinceOption,
    open_ledger,
    print_omitted_count,
)
from pdscore.cli.options import DEFAULT_STORE, JsonOption, StoreOption
from pdscore.cli.output import print_json, print_message
from pdscore.cli.reading import Reading, add_reading_flags, build_read_options

if TYPE_CHECKING:
    from pdscore.service.monitoring.findings import (
        AlarmLimits,
        Backtest,
        Monitoring,
        MonthlyDefaults,
        PeriodMonitoring,
        VersionMonitoring,
    )

app = typer.Typer()

ALARM_EXIT_CODE = 3
"""Distinct from 1 (error) and 2 (usage error), so that a scheduler can detect alarms."""

_HEADER = (
    "Period",
    "Applications",
    "Invalid",
    "Overrides",
    "PSI from training",
    "Drift",
    "PD",
    "Defaults",
    "Back-test",
)


@app.command()
@add_reading_flags
def outcomes(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A table of id, outcome and date.")],
    store: StoreOption = DEFAULT_STORE,
    ledger: LedgerOption = None,
    id: Annotated[
        str | None, typer.Option(metavar="COL", help="The column of decision or application ids.")
    ] = None,
    outcome: Annotated[
        str, typer.Option(metavar="COL", help="The column of outcomes.")
    ] = "outcome",
    date: Annotated[str, typer.Option(metavar="COL", help="The column of their dates.")] = "date",
    caller: CallerOption = None,
    caller_column: Annotated[
        str | None,
        typer.Option(metavar="COL", help="The column of callers.  [default: caller, if any]"),
    ] = None,
    json: JsonOption = False,
    *,
    reading: Reading,
) -> None:
    """Attach outcomes to stored decisions, and exit with 1 if any row is not stored.

    An outcome is default, performing, repaid or not_taken. Rows may be sent again.
    A row with true in the column `correction` replaces the loan's other reports of its date.
    """
    from pdscore.model_store.history import get_username
    from pdscore.service.ledger.outcomes import record_outcomes
    from pdscore.training.io.outcomes import read_outcome_file

    reports, table = read_outcome_file(
        file,
        build_read_options(reading),
        id_column=id,
        outcome_column=outcome,
        date_column=date,
        caller_column=caller_column,
    )
    for note in table.notes:
        print_message(note, err=True)
    with open_ledger(ledger, store) as connection:
        receipt = record_outcomes(
            connection, f"{get_username()} (command line)", reports, caller or None
        )
    errors = [
        {"where": table.describe_row(error["index"]), "id": reports.ids[error["index"]], **error}
        for error in receipt["errors"][: None if json else DEFAULT_LIST_LIMIT]
    ]
    if json:
        print_json({**receipt, "errors": errors})
    else:
        counts = "Recorded: {recorded:,}. Corrected: {corrected:,}. Already known: {repeated:,}."
        print_message(f"{counts.format_map(receipt)} Not stored: {len(receipt['errors']):,}.")
        for error in errors:
            print_message(f"  {error['where']}, id {error['id']}: {error['message']}")
        print_omitted_count(len(receipt["errors"]) - DEFAULT_LIST_LIMIT, "--json lists all")
        if receipt["after_default"]:
            print_message(
                f"Dated on or after a default, which still counts: {receipt['after_default']:,}. "
                "To withdraw a default, report another outcome with the default's date "
                "and true in the column `correction`."
            )
    raise typer.Exit(int(bool(errors)))


@app.command()
def monitor(
    store: StoreOption = DEFAULT_STORE,
    ledger: LedgerOption = None,
    version: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only this version's decisions.")
    ] = None,
    period: Annotated[
        Literal["week", "month", "quarter", "year"], typer.Option(help="The length of a cohort.")
    ] = "month",
    since: SinceOption = None,
    caller: CallerOption = None,
    limit: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE", help="Move an alarm's limit, as in psi=0.2. Repeatable."
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a page with plots.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Test for drift and back-test PDs, by version and period. Exit with 3 on an alarm."""
    from pdscore.model_store import Store
    from pdscore.model_store.outputs import HTML_PAGE, open_output_path
    from pdscore.service.monitoring.findings import Query
    from pdscore.service.monitoring.monitor import monitor
    from pdscore.service.monitoring.summary import describe_filter, group_problems

    model_store = Store(store)
    if version:
        model_store.load(version)
    query = Query(
        period=period,
        version=version,
        since=since and since.date(),
        callers=frozenset(caller) if caller else None,
        limits=_parse_limits(limit or ()),
    )
    with open_output_path(output, HTML_PAGE) if output else nullcontext() as page_path:
        with open_ledger(ledger, store) as connection:
            findings = monitor(connection, model_store, query)
        if page_path:
            from pdscore.training.report.monitoring import render_monitoring_page

            html = render_monitoring_page(
                findings, group_problems(findings), describe_filter(findings)
            )
            page_path.write_text(html, "utf-8")
    print_json(findings) if json else _print_findings(findings)
    if output:
        print_message(f"Wrote {output}", err=True)
    raise typer.Exit(ALARM_EXIT_CODE if findings["alarms"] else int(findings["left_out"] > 0))


def _parse_limits(assignments: Sequence[str]) -> "AlarmLimits":
    import pydantic

    from pdscore.scoring.errors import SettingsError
    from pdscore.service.monitoring.findings import AlarmLimits

    try:
        return AlarmLimits.model_validate(
            dict(assignment.partition("=")[::2] for assignment in assignments)
        )
    except pydantic.ValidationError as error:
        first_error, names = error.errors()[0], ", ".join(AlarmLimits.model_fields)
        message = f"--limit {first_error['loc'][0]}: {first_error['msg']}. The limits are {names}."
        raise SettingsError(message) from error


def _print_findings(findings: "Monitoring") -> None:
    from pdscore.service.monitoring.summary import describe_filter, group_problems

    print_message(f"{findings['summary']} {describe_filter(findings)}".rstrip())
    for heading, problems in group_problems(findings).items():
        print_message(f"\n{heading}")
        for location, message in problems:
            print_message(f"  {location}: {message}")
    for version in reversed(findings["versions"]):
        _print_version(version)
    limits = ", ".join(f"{name}={value:g}" for name, value in findings["limits"])
    print_message(f"\nLimits: {limits}\n{findings['notes'][-1]}")


def _print_version(version: "VersionMonitoring") -> None:
    pooled = ("all matured", "", "", "", "", "", *_format_backtest(version["matured"]))
    rows = [_HEADER, *map(_format_period, version["periods"]), pooled]
    role = "" if version["role"] == "other" else f" ({version['role']})"
    print_message(f"\nVersion {version['version']}{role}")
    _print_table(rows, "<>>>><>><")
    if rates := version["matured"]["overridden"]:
        print_message(
            f"Of {rates['loans']:,} matured loans approved by override, "
            f"{rates['default_rate']:.2%} defaulted, against a mean PD of {rates['mean_pd']:.2%}."
        )
    if (early := version.get("early_defaults")) and early["vintages"]:
        _print_early_defaults("Vintage", early["vintages"])
        _print_early_defaults("Month", early["calendar_months"])


def _print_early_defaults(title: str, periods: "Sequence[MonthlyDefaults]") -> None:
    rows = [
        (
            row["period"],
            f"{row['loan_months']:,}",
            f"{row['coverage']:.0%}",
            f"{row['defaults']:,}",
            f"{row['expected_defaults']:,.1f}",
            row["verdict"].replace("_", " "),
        )
        for row in periods
    ]
    print_message("")
    header = (title, "Loan-months", "Reported", "Defaults", "Expected", "Verdict")
    _print_table([header, *rows], "<>>>><")


def _print_table(rows: Sequence[Sequence[str]], alignments: str) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignments, widths, strict=True)
        print_message(
            "  ".join(f"{cell:{alignment}{width}}" for cell, alignment, width in cells).rstrip()
        )


def _format_period(period: "PeriodMonitoring") -> Sequence[str]:
    drift, overrides = period["drift"], period["overrides"]["rate"]
    return (
        period["period"],
        f"{period['applications']:,}",
        f"{period['refused']:,}",
        "" if overrides is None else f"{overrides:.1%}",
        f"{drift['score']['psi']:.3f}" if drift["score"] else "",
        _format_status(drift["verdict"], drift["reason"]).partition(":")[0],
        *_format_backtest(period["backtest"]),
    )


def _format_backtest(backtest: "Backtest") -> Sequence[str]:
    rates = backtest["overall"]
    cells = (f"{rates['mean_pd']:.2%}", f"{rates['default_rate']:.2%}") if rates else ("", "")
    return (*cells, _format_status(backtest["verdict"], backtest["reason"]))


def _format_status(status: str, reason: str | None) -> str:
    return reason or ("ALARM" if status == "alarm" else "no alarm")
