"""The `launch_counts` table: histograms of each version's launch, retained after a purge."""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import reduce
from operator import add
from uuid import uuid4

import numpy as np

from pdscore.scoring.reference import Histogram
from pdscore.scoring.stats.drift import Profile
from pdscore.scoring.values import Frozen
from pdscore.service.ledger import Ledger

VersionKey = tuple[int, str]
"""A version's number and SHA-256."""


class _SerializedProfile(Frozen):
    applications: int
    pd: Histogram
    fields: dict[str, Histogram]
    unknown: dict[str, float]
    contributions: list[float]
    log_odds: list[float]


@dataclass(frozen=True)
class LaunchScope:
    """The set of decisions from which a launch is counted."""

    version_key: VersionKey
    callers: frozenset[str]
    all_callers: bool
    """Whether `callers` were all of the version's callers when the launch was stored."""
    first_decided_at: int


def insert_launch(ledger: Ledger, scope: LaunchScope, profile: Profile) -> None:
    """Store `profile` as the launch of `scope`."""
    arrays = {
        "contributions": profile.contributions.tolist(),
        "log_odds": profile.log_odds.tolist(),
    }
    counts = _SerializedProfile.model_validate(vars(profile) | arrays).model_dump_json()
    number, sha256 = scope.version_key
    callers = json.dumps(sorted(scope.callers))
    row = (sha256, number, callers, int(scope.all_callers), scope.first_decided_at, counts)
    with ledger.transaction() as database:
        database.insert("launch_counts", [(uuid4().hex, *row)])


def read_launches(ledger: Ledger) -> dict[LaunchScope, Profile]:
    """Return every stored launch, the earliest first."""
    with ledger.transaction("read") as database:
        if not database.has_table("launch_counts"):
            return {}
        rows = database.execute(
            """SELECT version, sha256, callers, all_callers, first_decided_at, counts
            FROM launch_counts ORDER BY first_decided_at, version"""
        )
    launches = {}
    for number, sha256, callers, all_callers, first_decided_at, counts in rows:
        names = frozenset(json.loads(callers))
        scope = LaunchScope((number, sha256), names, bool(all_callers), first_decided_at)
        stored = _SerializedProfile.model_validate_json(counts)
        launches[scope] = Profile(
            stored.applications,
            stored.pd,
            stored.fields,
            stored.unknown,
            np.array(stored.contributions),
            np.array(stored.log_odds),
        )
    return launches


def select_launches(
    launches: dict[LaunchScope, Profile], callers: frozenset[str] | None
) -> dict[VersionKey, Profile]:
    """Return each version's joint launch if `callers` covers it, else its per-caller sum."""
    joint, separate = {}, defaultdict(list)
    for scope, profile in launches.items():
        if callers is None or scope.callers <= callers:
            separate[scope.version_key].append(profile)
            if scope.all_callers:
                joint[scope.version_key] = profile
    return {key: joint.get(key) or reduce(add, profiles) for key, profiles in separate.items()}
