"""Purge a ledger, after storing as counts the launches that monitoring still needs."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date, timedelta
from functools import partial

from pdscore.model_store import Store
from pdscore.scoring.errors import SettingsError
from pdscore.scoring.stats.drift import MIN_APPLICATIONS
from pdscore.service.ledger import Ledger
from pdscore.service.ledger.ledger import to_epoch_milliseconds
from pdscore.service.ledger.purge import (
    PurgeResult,
    purge_applications,
    purge_before,
    purge_decisions,
)
from pdscore.service.ledger.reading import Callers
from pdscore.service.monitoring.cohorts import LAUNCH_APPLICATIONS
from pdscore.service.monitoring.findings import Query
from pdscore.service.monitoring.launch_counts import (
    LaunchScope,
    VersionKey,
    insert_launch,
    read_launches,
)
from pdscore.service.monitoring.launches import compute_launch, count_cohorts


def purge_ledger(
    ledger: Ledger,
    store: Store,
    *,
    older_than_days: int | None = None,
    before: date | None = None,
    application_ids: Sequence[str] = (),
    decision_ids: Sequence[str] = (),
    callers: Callers = None,
    allow_recent: bool = False,
    dry_run: bool = False,
) -> PurgeResult:
    """Delete decisions of `callers`, with their overrides and outcomes.

    Exactly one of `older_than_days`, `before`, `application_ids` and `decision_ids` selects them.
    `allow_recent` accepts a cut-off within the last year. `dry_run` only counts.
    """
    if sum(map(bool, (older_than_days is not None, before, application_ids, decision_ids))) != 1:
        raise SettingsError(
            "Give exactly one of --older-than, --before, --application-id and --decision-id."
        )
    hook = partial(_preserve_launches, ledger, store)
    if ids := application_ids or decision_ids:
        purge_ids = purge_applications if application_ids else purge_decisions
        return purge_ids(ledger, ids, callers, dry_run=dry_run, before_delete=hook)
    cutoff = before or ledger.get_current_date() - timedelta(older_than_days or 0)
    return purge_before(
        ledger, cutoff, callers, dry_run=dry_run, allow_recent=allow_recent, before_delete=hook
    )


def _preserve_launches(ledger: Ledger, store: Store, cutoff: date | None) -> None:
    """Store each launch that is complete or began before `cutoff`, unless it is stored already."""
    stored = read_launches(ledger)
    joint_keys = {scope.version_key for scope in stored if scope.all_callers}
    stored_scopes = {(scope.version_key, scope.callers) for scope in stored}
    decision_counts = _count_decisions(ledger)
    # Stored launches are read first, so every launch that precedes a stored one is stored too.
    start_times = [
        scope.first_decided_at
        for scope, count in decision_counts.items()
        if count >= LAUNCH_APPLICATIONS
    ]
    latest_start = max([to_epoch_milliseconds(cutoff or date.min) - 1, *start_times])
    pending: dict[frozenset[str] | None, dict[VersionKey, LaunchScope]] = defaultdict(dict)
    for scope, count in decision_counts.items():
        key = scope.version_key
        is_stored = (key, scope.callers) in stored_scopes or (
            scope.all_callers and key in joint_keys
        )
        if not is_stored and count >= MIN_APPLICATIONS and scope.first_decided_at <= latest_start:
            pending[None if scope.all_callers else scope.callers][key] = scope
            stored_scopes.add((key, scope.callers))
    for callers, scopes in pending.items():
        query = Query(callers=callers)
        for cohorts in count_cohorts(ledger, store, query)[0]:
            key = cohorts.version.number, cohorts.version.sha256
            if key in scopes and (launch := compute_launch(cohorts, query.limits)):
                insert_launch(ledger, scopes[key], launch)


def _count_decisions(ledger: Ledger) -> dict[LaunchScope, int]:
    """Count each version's decisions: first of all its callers together, then of each caller."""
    rows = ledger.query(
        """SELECT version, sha256, caller, min(decided_at), count(*) FROM decisions
        GROUP BY version, sha256, caller"""
    )
    by_version = defaultdict(list)
    for number, sha256, *caller_row in rows:
        by_version[number, sha256].append(caller_row)
    decision_counts = {}
    for key, caller_rows in by_version.items():
        callers, start_times, counts = zip(*caller_rows, strict=True)
        decision_counts[LaunchScope(key, frozenset(callers), True, min(start_times))] = sum(counts)
        for caller, start_time, count in caller_rows:
            decision_counts[LaunchScope(key, frozenset([caller]), False, start_time)] = count
    return decision_counts
