"""`pdscore replay`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from pdscore.cli.ledger import (
    DEFAULT_LIST_LIMIT,
    LedgerOption,
    SinceOption,
    open_ledger,
    print_omitted_count,
)
from pdscore.cli.options import DEFAULT_STORE, JsonOption, StoreOption
from pdscore.cli.output import print_json, print_message

if TYPE_CHECKING:
    from pdscore.service.ledger.replay import Audit, Challenge

app = typer.Typer()


@app.command()
def replay(
    store: StoreOption = DEFAULT_STORE,
    ledger: LedgerOption = None,
    version: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Show what this version would have done.")
    ] = None,
    since: SinceOption = None,
    limit: Annotated[
        int, typer.Option(min=0, help="How many decisions to list.")
    ] = DEFAULT_LIST_LIMIT,
    json: JsonOption = False,
) -> None:
    """Recompute stored decisions, and exit with 1 if any differs.

    With --version, try a challenger on them, and exit with 1 if it can be tried on none.
    """
    from pdscore.model_store import Store
    from pdscore.service.ledger.replay import replay_decisions, replay_with_version

    start = since.date() if since else None
    with open_ledger(ledger, store) as connection:
        if version:
            comparison = replay_with_version(
                connection, Store(store), version, since=start, listed=limit
            )
            print_json(comparison) if json else _print_challenge(comparison)
            raise typer.Exit(int(not comparison.compared))
        result = replay_decisions(connection, Store(store), since=start, listed=limit)
    print_json(result) if json else _print_audit(result)
    raise typer.Exit(int(result.same < result.decisions))


def _print_audit(result: "Audit") -> None:
    print_message(
        f"Of {result.decisions:,} decisions: {result.same:,} the same, {result.different:,} differ"
    )
    for decision in result.differences:
        changed = ", ".join(decision["parts"])
        print_message(f"  {_format_ids(decision)}  version {decision['version']}: {changed}")
    print_omitted_count(result.different - len(result.differences))
    for cause, count in result.not_replayed.items():
        print_message(f"Not replayed: {count:,}. {cause}")


def _print_challenge(result: "Challenge") -> None:
    print_message(
        f"Version {result.version} on {result.compared:,} of {result.decisions:,} decisions"
    )
    for cause, count in result.not_compared.most_common():
        print_message(f"  Not compared: {count:,}, as {cause}")
    for caller, count in result.lacking_fields.most_common():
        print_message(f"  Requests from {caller} that lack its fields: {count:,}")
    if result.lacking_fields:
        print_message(
            f"  `pdscore canary {result.version} --share 0` lets callers start sending them."
        )
    if not result.compared:
        print_message("Nothing could be compared.")
        return
    rows = {"Approved": ("approved", ",d"), "Approval rate": ("approval_rate", ".2%")}
    if result.priced:
        rows["Expected cost, by the recorded PDs"] = ("expected_cost_by_recorded_pd", ",.0f")
        rows["Expected cost, by its own PDs"] = ("expected_cost_by_challenger_pd", ",.0f")
    print_message(f"\n{'':36}{'Recorded':>21} {f'Version {result.version}':>21}")
    for title, (name, format_spec) in rows.items():
        cells = (
            f"{getattr(totals, name):>21{format_spec}}"
            for totals in (result.recorded, result.challenger)
        )
        print_message(f"{title:36}{' '.join(cells)}")
    if unpriced_count := result.compared - result.priced:
        print_message(f"Made at a bare threshold, and so without a cost: {unpriced_count:,}.")
    print_message(
        f"\nNewly approved: {result.newly_approved:,}. Newly declined: {result.newly_declined:,}."
    )
    for decision in result.changes:
        pds = f"PD {decision['recorded_pd']:.2%} to {decision['challenger_pd']:.2%}"
        print_message(f"  {_format_ids(decision)}  {decision['action']}  {pds}")
    print_omitted_count(result.newly_approved + result.newly_declined - len(result.changes))


def _format_ids(decision: dict[str, Any]) -> str:
    return f"{decision['id']}  {decision['application_id'] or '-'}"
