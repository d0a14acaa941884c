"""`pdscore train`."""

import inspect
from contextlib import ExitStack
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from pdscore.cli.ledger import LedgerOption, SinceOption
from pdscore.cli.options import DEFAULT_STORE, ForceOption, JsonOption, StoreOption, VersionOption
from pdscore.cli.output import print_json, print_message, show_progress
from pdscore.cli.reading import Reading, add_reading_flags, add_setting_flags
from pdscore.scoring.errors import SettingsError
from pdscore.training.options import OPTIONS

if TYPE_CHECKING:
    from pdscore.service.ledger.loans import LedgerTable

app = typer.Typer()


@app.command()
@add_reading_flags
@add_setting_flags(*OPTIONS)
def train(
    data: Annotated[
        Path | None, Argument(metavar="DATA", help="A table with a row for each loan.")
    ] = None,
    from_ledger: Annotated[
        bool,
        Option("--from-ledger", help="Train on the ledger's loans, from the champion's settings."),
    ] = False,
    ledger: LedgerOption = None,
    since: SinceOption = None,
    version: VersionOption = None,
    config: Annotated[
        Path | None, Option(metavar="FILE.toml", help="Settings, which flags override.")
    ] = None,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler on which to run the folds.")
    ] = None,
    force: ForceOption = None,
    store: StoreOption = DEFAULT_STORE,
    json: JsonOption = False,
    *,
    settings: dict[str, Any],
    reading: Reading,
) -> None:
    """Fit a model to a table of loans, and save it as a new version."""
    from pdscore.cli.summary import build_summary_document, format_summary
    from pdscore.model_store import Store
    from pdscore.training import pipeline

    if not (data or from_ledger):
        raise typer.BadParameter("Missing argument DATA. Give a table of loans, or --from-ledger.")
    if data and from_ledger:
        raise SettingsError("Give either DATA or --from-ledger, not both.")
    if data and (since or version):
        raise SettingsError(f"{'--since' if since else '--version'} requires --from-ledger.")
    with show_progress() as report_step, ExitStack() as stack:
        if cluster:
            from pdscore.training.batch.cluster import use_cluster

            stack.enter_context(use_cluster(cluster))
        if from_ledger:
            report_step("Reading the ledger")
        source = data or _read_ledger(store, ledger, version, since, settings.pop("as_of", None))
        # The undecorated function names flags in its errors, instead of keywords.
        train_model = inspect.unwrap(pipeline.train)
        model = train_model(
            source, config=config, progress=report_step, reading=reading, **settings
        )
        report_step("Saving")
        saved = Store(store).save(model.artifact, force=force)
    champion = Store(store).champion()
    if json:
        print_json(build_summary_document(model.artifact, saved, champion))
    else:
        print_message(format_summary(model.artifact, saved, champion))


def _read_ledger(
    store: str, ledger: str | None, version: int | None, since: datetime | None, as_of: str | None
) -> "LedgerTable":
    from pdscore.service import read_ledger_table

    try:
        last_day = date.fromisoformat(as_of) if as_of else None
    except ValueError:
        raise SettingsError(f"--as-of must be a date such as 2024-06-30, not {as_of}.") from None
    return read_ledger_table(
        store, ledger, version=version, since=since.date() if since else None, as_of=last_day
    )
