"""Assign loans to the held-out set and to validation folds."""

from typing import Literal

import numpy as np

from pdscore.scoring.errors import DataError
from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.training.data.dataset import Outcomes, create_generator

FOLDS, _FEWER_FOLDS = 5, 3
_MIN_ROWS_FOR_FEWER_FOLDS, _MIN_MINORITY_FOR_FEWER_FOLDS = 2_000, 200
"""From this size, two thirds of the rows choose as well as four fifths, in half the time."""
_MIN_VALIDATION_COUNT = 2_000
"""No more folds are run once the folds so far have this many rows of each outcome."""

Method = Literal["stratified", "date", "group", "date and group", "none"]
HELD_OUT: dict[Method, str] = {
    "stratified": "drawn at random within each outcome",
    "date": "the latest",
    "group": "whole groups, drawn at random",
    "date and group": "the groups that start latest",
}


def get_split_method(outcomes: Outcomes, fraction: float) -> Method:
    if not fraction:
        return "none"
    if outcomes.dates is None or outcomes.target.duration is not None:
        return "stratified" if outcomes.groups is None else "group"
    return "date" if outcomes.groups is None else "date and group"


def hold_out(outcomes: Outcomes, fraction: float, seed: int) -> Bools:
    """Return a mask that holds out about `fraction` of the loans."""
    if not fraction:
        return np.zeros(len(outcomes.defaults), bool)
    # The latest loans are the youngest, so with durations they hold no evidence at the horizon.
    if outcomes.dates is None or outcomes.target.duration is not None:
        return _draw_positions(outcomes, create_generator("holdout", seed)) < fraction
    dates = outcomes.dates
    if outcomes.groups is not None:
        # A group's last date depends on its outcome, and its first does not.
        first_dates = np.full(outcomes.groups.max() + 1, np.inf)
        np.minimum.at(first_dates, outcomes.groups, dates)
        dates = first_dates[outcomes.groups]
    distinct, counts = np.unique(dates, return_counts=True)
    if len(distinct) < 2:
        subject = (
            "loan has the same date" if outcomes.groups is None else "group starts on one date"
        )
        raise DataError(f"Every {subject}, so the latest cannot be held out. Leave out --date.")
    tail_fractions = 1 - np.cumsum(counts)[:-1] / len(dates)
    held_out: Bools = dates >= distinct[1 + np.abs(tail_fractions - fraction).argmin()]
    return held_out


def assign_folds(outcomes: Outcomes, seed: int, fold_count: int = FOLDS) -> Ints:
    """Return the fold index of each loan, which is -1 for a fit-only row."""
    folds = np.full(len(outcomes.defaults), -1)
    rows = np.arange(len(folds))
    if outcomes.fit_only is not None:
        rows = rows[~outcomes.fit_only]
        outcomes = outcomes.take(rows)
    folds[rows] = _draw_positions(outcomes, create_generator("folds", seed)) * fold_count
    return folds


def build_validation_folds(outcomes: Outcomes, seed: int) -> list[Ints]:
    """Return the row indices of each fold, up to `_MIN_VALIDATION_COUNT` of each outcome."""
    minority_count = np.bincount(outcomes.defaults, minlength=2).min()
    is_small = (
        len(outcomes.defaults) < _MIN_ROWS_FOR_FEWER_FOLDS
        or minority_count < _MIN_MINORITY_FOR_FEWER_FOLDS
    )
    needs_one_fold = minority_count >= FOLDS * _MIN_VALIDATION_COUNT
    fold_count = FOLDS if is_small or needs_one_fold else _FEWER_FOLDS
    fold_indices = assign_folds(outcomes, seed, fold_count)
    folds: list[Ints] = []
    class_counts = np.zeros(2, np.intp)
    while len(folds) < fold_count and class_counts.min() < _MIN_VALIDATION_COUNT:
        folds.append(np.flatnonzero(fold_indices == len(folds)))
        class_counts += np.bincount(outcomes.defaults[folds[-1]], minlength=2)
    return [rows for rows in folds if len(rows)]


def _draw_positions(outcomes: Outcomes, rng: np.random.Generator) -> Floats:
    """Return a position in [0, 1) for each loan: equal in a group, and uniform in each outcome."""
    groups = np.arange(len(outcomes.defaults)) if outcomes.groups is None else outcomes.groups
    sizes = np.bincount(groups)
    defaulted = np.bincount(groups, outcomes.defaults) > 0
    order = rng.permutation(len(sizes))
    positions = np.zeros(len(sizes))
    for members in (order[defaulted[order]], order[~defaulted[order]]):
        member_sizes = sizes[members]
        positions[members] = (np.cumsum(member_sizes) - member_sizes / 2) / max(
            member_sizes.sum(), 1
        )
    return positions[groups]
