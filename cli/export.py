"""`pdscore export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from pdscore.cli.options import DEFAULT_STORE, JsonOption, StoreOption, VersionOption
from pdscore.cli.output import print_json, print_message
from pdscore.cli.reading import declare_column_option
from pdscore.scoring.errors import SettingsError

app = typer.Typer()


@app.command()
def export(
    format: Annotated[
        Literal["sql", "scorecard", "csv", "joblib"],
        typer.Option(
            help="One SELECT, a workbook of points, a table of the terms, or a scikit-learn "
            "estimator."
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The file to write.  [default: pdscore-vN.SUFFIX]",
        ),
    ] = None,
    dialect: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="For sql: duckdb, postgres, sqlite, bigquery, databricks, snowflake, spark or "
            "tsql.",
        ),
    ] = None,
    table: Annotated[
        str | None, typer.Option(metavar="NAME", help="For sql: the table of applications.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        declare_column_option("For sql: a column to pass on, instead of all. Repeatable."),
    ] = None,
    months: Annotated[
        list[int] | None,
        typer.Option(
            min=1, metavar="N", help="For sql: add pd_N, the PD within N months. Repeatable."
        ),
    ] = None,
    by_month: Annotated[
        bool,
        typer.Option(
            "--by-month",
            help="For sql: a row for each loan and month, with its cumulative PD and prepayment.",
        ),
    ] = False,
    store: StoreOption = DEFAULT_STORE,
    version: VersionOption = None,
    json: JsonOption = False,
) -> None:
    """Write a model out for a database, a spreadsheet or other tools."""
    from pdscore.model_store import Store
    from pdscore.training.export import formats as exports

    if format == "sql" and not (dialect and table):
        raise SettingsError("--format sql needs --dialect and --table.")
    if format != "sql" and (dialect or table or keep or months or by_month):
        raise SettingsError(
            "--dialect, --table, --keep, --months and --by-month require --format sql."
        )
    model_version = Store(store).load(version)
    path = output or Path(f"pdscore-v{model_version.number}.{format.replace('scorecard', 'xlsx')}")
    if dialect and table:
        exports.export_sql(
            model_version, path, dialect, table, keep or (), months=months or (), by_month=by_month
        )
    elif format == "scorecard":
        exports.export_scorecard(model_version, path)
    elif format == "csv":
        exports.export_terms(model_version, path)
    else:
        from pdscore.training.classifier_export import export_estimator

        export_estimator(model_version, path)
    if json:
        print_json(
            {"version": model_version.number, "sha256": model_version.sha256, "output": path}
        )
    else:
        print_message(f"Wrote version {model_version.number} to {path}.")
