"""`pdscore decisions`."""

from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from pdscore.cli.ledger import CallerOption, LedgerOption, SinceOption, open_ledger
from pdscore.cli.options import DEFAULT_STORE, JsonOption, StoreOption
from pdscore.cli.output import print_json, print_message
from pdscore.scoring.errors import SettingsError

app = typer.Typer()


@app.command()
def decisions(
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE", help="A .parquet, .csv or .jsonl file."),
    ],
    after: Annotated[
        str | None,
        typer.Option(metavar="CURSOR", help="Go on from where an earlier export ended."),
    ] = None,
    updates: Annotated[
        bool,
        typer.Option(
            "--updates",
            help="With --after, add earlier decisions with a new override or outcome, or purged.",
        ),
    ] = False,
    since: SinceOption = None,
    caller: CallerOption = None,
    store: StoreOption = DEFAULT_STORE,
    ledger: LedgerOption = None,
    json: JsonOption = False,
) -> None:
    """Export decisions with their inputs, overrides and outcomes, and print a cursor."""
    from pdscore.model_store import Store
    from pdscore.model_store.outputs import OutputKind, open_output_path
    from pdscore.service.ledger import export
    from pdscore.service.ledger.export_table import FILE_SIGNATURE, DecisionTable
    from pdscore.training.batch.results import map_in_threads
    from pdscore.training.io.writing import JSON_LINES_SUFFIXES, TABLE_SUFFIXES, write_frames

    if updates and not after:
        raise SettingsError("--updates needs --after.")
    start = export.Cursor.parse(after) if after is not None else None
    suffixes = (*TABLE_SUFFIXES, *JSON_LINES_SUFFIXES)
    kind = OutputKind("an export of decisions", suffixes, FILE_SIGNATURE)
    with open_ledger(ledger, store) as connection:
        source = None if connection.location.is_postgres else Path(connection.location.url)
        with open_output_path(output, kind, [source]) as temporary_path:
            end = export.read_end_cursor(connection, start)
            pages = export.read_pages(
                connection,
                start,
                end,
                updates=updates,
                since=since.date() if since else None,
                callers=caller or None,
            )
            # The empty page supplies the columns when there are no decisions to export.
            pages = chain([export.Page([], {})], pages)
            frames = map_in_threads(DecisionTable(Store(store)).build_frame, pages)
            decision_count = write_frames(frames, temporary_path, output.suffix)
            end = export.finalize_cursor(connection, start, end, updates=updates)
    if json:
        print_json({"decisions": decision_count, "output": output, "cursor": str(end)})
    else:
        print_message(f"Decisions written to {output}: {decision_count:,}")
        print_message(f"Cursor: {end}")
