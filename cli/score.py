"""`pdscore score`."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from pdscore.cli.options import DEFAULT_STORE, JsonOption, StoreOption, VersionOption
from pdscore.cli.output import print_json, print_message, show_progress
from pdscore.cli.pricing import PricingCommand, get_pricing
from pdscore.cli.reading import (
    Data,
    Reading,
    add_reading_flags,
    build_read_options,
    declare_column_option,
)

app = typer.Typer()

REJECTED_ROWS_EXIT_CODE = 3
"""The output was written, but at least one row has no PD."""


@app.command(cls=PricingCommand)
@add_reading_flags
def score(
    data: Data,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE", help="A .csv, .tsv or .parquet file."),
    ],
    store: StoreOption = DEFAULT_STORE,
    version: VersionOption = None,
    id: Annotated[str | None, declare_column_option("The id column, if not training's.")] = None,
    keep: Annotated[
        list[str] | None, declare_column_option("Another column to carry through. Repeatable.")
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add each field's contribution.")
    ] = False,
    months: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="Add the PD within N months, and for life. Repeatable."),
    ] = None,
    months_on_book: Annotated[
        str | None,
        declare_column_option("The age of open loans in months, from which --months then counts."),
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to score Parquet on.")
    ] = None,
    as_json: JsonOption = False,
    *,
    context: typer.Context,
    reading: Reading,
) -> None:
    """Write a PD for each row of a file and, given pricing, a decision with its reasons."""
    from pdscore.model_store import Store
    from pdscore.training.batch.score_file import FileScorer, score_file

    model_version = Store(store).load(version)
    options, pricing = build_read_options(reading), get_pricing(context)
    scorer = FileScorer.from_version(
        model_version, options, id, keep or (), pricing, explain, months or None, months_on_book
    )
    with show_progress() as report_step:
        report_step(f"Scoring {data.name} with version {model_version.number}")
        totals = score_file(
            scorer, data, output, cluster, _create_progress_callback(report_step)
        ).to_dict()
    totals = {"horizon_months": model_version.model.horizon_months} | totals
    if as_json:
        model = {"version": model_version.number, "sha256": model_version.sha256}
        print_json({"output": str(output), "model": model, **totals})
    else:
        print_message("\n".join([f"Wrote {output}", *_format_totals(totals)]))
    if totals["refused"]:
        count = f"{totals['refused']:,} of {totals['rows']:,} rows"
        heading = f"{count} could not be scored. Each has its cause in the error column:"
        print_message("\n  ".join([heading, *totals["first_errors"]]), err=True)
        raise typer.Exit(REJECTED_ROWS_EXIT_CODE)


def _create_progress_callback(report_step: Callable[[str], None]) -> Callable[[int], None]:
    """Return a callback that reports every batch on a TTY, and every 2 seconds otherwise."""
    interval, last_report_time = 0 if sys.stderr.isatty() else 2, time.monotonic()

    def report_rows(row_count: int) -> None:
        nonlocal last_report_time
        if time.monotonic() - last_report_time >= interval:
            last_report_time = time.monotonic()
            report_step(f"Scored {row_count:,} rows")

    return report_rows


def _format_totals(totals: dict[str, Any]) -> list[str]:
    lines = [
        f"  {name.replace('_', ' ').replace('pd', 'PD'):<24}{_format_total(name, value):>20}"
        for name, value in totals.items()
        if isinstance(value, int | float)
    ]
    return [*lines, *totals["notes"]]


def _format_total(name: str, value: float) -> str:
    format_spec = ".2%" if name.startswith("mean_") else ",.2f" if isinstance(value, float) else ","
    return format(value, format_spec)
