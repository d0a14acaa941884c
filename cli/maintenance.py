"""The ledger maintenance commands: `purge`, `adopt`, `backup`, `restore` and `migrate`."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from pdscore.cli.ledger import CallerOption, LedgerOption, declare_date_option, open_ledger
from pdscore.cli.options import DEFAULT_STORE, JsonOption, StoreOption
from pdscore.cli.output import print_json, print_message

app = typer.Typer()


@app.command()
def purge(
    store: StoreOption = DEFAULT_STORE,
    ledger: LedgerOption = None,
    older_than: Annotated[
        int | None,
        typer.Option(
            min=0, max=36_500, metavar="DAYS", help="Delete what has been inactive for longer."
        ),
    ] = None,
    before: Annotated[
        datetime | None, declare_date_option("Delete what was last active before this day.")
    ] = None,
    application_id: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Delete this application. Repeatable.")
    ] = None,
    decision_id: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Delete this decision. Repeatable.")
    ] = None,
    caller: CallerOption = None,
    allow_recent: Annotated[
        bool, typer.Option("--allow-recent", help="Accept a cut-off within the last year.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and delete nothing.")] = False,
    json: JsonOption = False,
) -> None:
    """Erase decisions permanently, with their overrides and outcomes, by age or by id."""
    from pdscore.model_store import Store
    from pdscore.service.monitoring.retention import purge_ledger

    with open_ledger(ledger, store) as connection:
        result = purge_ledger(
            connection,
            Store(store),
            older_than_days=older_than,
            before=before.date() if before else None,
            application_ids=application_id or (),
            decision_ids=decision_id or (),
            callers=caller or None,
            allow_recent=allow_recent,
            dry_run=dry_run,
        )
    if json:
        print_json(result)
        return
    verb = "that would be deleted" if dry_run else "deleted"
    print_message(f"Decisions {verb} from {connection.location}: {result.decisions:,}")
    caller_filter = f" of the caller {' or '.join(caller)}" if caller else ""
    for id in result.unknown_application_ids:
        print_message(f"No decision{caller_filter} has the application id {id}.")
    for id in result.unknown_decision_ids:
        print_message(f"No decision{caller_filter} has the id {id}.")
    for note in result.notes:
        print_message(note)


@app.command()
def adopt(
    store: StoreOption = DEFAULT_STORE, ledger: LedgerOption = None, json: JsonOption = False
) -> None:
    """Transfer a ledger to the store that replaces its own. Stop the old store's service first."""
    from pdscore.model_store import Store

    new_store = Store(store)
    with open_ledger(ledger, store) as connection:
        connection.assign_store(new_store)
    if json:
        print_json({"ledger": str(connection.location), "store": new_store.location})
    else:
        print_message(f"The ledger {connection.location} now belongs to {new_store.location}.")
        print_message("Keep the old store: only it can replay and monitor its own decisions.")


@app.command("backup")
def create_backup(
    output: Annotated[Path, typer.Option(metavar="FILE", help="A file that does not exist yet.")],
    store: StoreOption = DEFAULT_STORE,
    ledger: LedgerOption = None,
    json: JsonOption = False,
) -> None:
    """Copy a SQLite ledger to one file. The service can keep running."""
    from pdscore.service.ledger import locate
    from pdscore.service.ledger.backup import back_up_ledger

    location = locate(ledger, store)
    decision_count = back_up_ledger(location, output)
    if json:
        print_json({"ledger": str(location), "output": output, "decisions": decision_count})
    else:
        print_message(f"Decisions copied from {location} to {output}: {decision_count:,}")


@app.command("restore")
def restore_backup(
    backup: Annotated[Path, typer.Argument(metavar="FILE", help="A file from `pdscore backup`.")],
    store: StoreOption = DEFAULT_STORE,
    ledger: LedgerOption = None,
    json: JsonOption = False,
) -> None:
    """Replace a SQLite ledger with a backup, keeping the old file. Stop the service first."""
    from pdscore.model_store import Store
    from pdscore.service.ledger import locate
    from pdscore.service.ledger.backup import restore_ledger

    location = locate(ledger, store)
    result = restore_ledger(location, backup, Store(store))
    decision_count, replaced_path = result.decision_count, result.replaced_path
    if json:
        print_json(
            {"ledger": str(location), "decisions": decision_count, "replaced": replaced_path}
        )
        return
    print_message(f"Decisions restored to {location}: {decision_count:,}")
    if replaced_path:
        print_message(
            f"The previous files, with anything stored after the backup, are at {replaced_path}*."
        )
    print_message("Repeat any purge that ran after the backup.")


@app.command("migrate")
def migrate_ledger(
    store: StoreOption = DEFAULT_STORE, ledger: LedgerOption = None, json: JsonOption = False
) -> None:
    """Upgrade a ledger's tables for this release, as `serve` does when it starts."""
    with open_ledger(ledger, store) as connection:
        connection.connect()
    if json:
        print_json({"ledger": str(connection.location)})
    else:
        print_message(f"The ledger {connection.location} is up to date.")
