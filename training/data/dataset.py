"""Array representations of loans, used by every training step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pdscore.scoring.fields import Field
from pdscore.scoring.target import Target
from pdscore.scoring.values import Bools, Floats, Ints

RARE = 10
"""A level with fewer loans than this is pooled."""


def create_generator(purpose: str, *seeds: int) -> np.random.Generator:
    """Return a random generator seeded by both `purpose` and `seeds`.

    `seeds` alone could reproduce the sequence that generated or shuffled the table.
    """
    return np.random.default_rng([*purpose.encode(), *seeds])


@dataclass(frozen=True, init=False)
class Outcomes:
    """The target, weight, date and group of each loan."""

    target: Target
    weights: Floats | None = None
    dates: Floats | None = None
    """Numbers in any unit that order the loans chronologically."""
    has_calendar_dates: bool = False
    """Whether `dates` are days since 1970."""
    groups: Ints | None = None
    """The zero-based borrower index of each loan."""
    fit_only: Bools | None = None
    """A mask of the rows with inferred outcomes, which no validation fold may contain."""

    def __init__(
        self,
        target: Target | Bools,
        weights: Floats | None = None,
        dates: Floats | None = None,
        groups: Ints | None = None,
        has_calendar_dates: bool = False,
        fit_only: Bools | None = None,
    ) -> None:
        """Accept a boolean `target` as the default flags of loans without durations."""
        target = target if isinstance(target, Target) else Target.from_defaults(target)
        vars(self).update(
            target=target,
            weights=weights,
            dates=dates,
            groups=groups,
            has_calendar_dates=has_calendar_dates,
            fit_only=fit_only,
        )

    @cached_property
    def defaults(self) -> Bools:
        return self.target.defaults

    @property
    def loan_weights(self) -> Floats:
        return np.ones(len(self.defaults)) if self.weights is None else self.weights

    @property
    def rate(self) -> float:
        return float(np.average(self.defaults, weights=self.weights))

    def to_horizon(self, months: int | None) -> tuple[Ints, "Outcomes"]:
        """Return the rows whose outcome within `months` is known, and those outcomes.

        Each is weighted by the inverse of its probability of being known, so that together they
        represent the censored loans too.
        """
        target = self.target
        if target.duration is None or months is None:
            return np.arange(len(target)), self
        rows = np.flatnonzero(target.is_known_at(months))
        weights = self.weights
        if len(rows) < len(target):
            uncensored = target.estimate_uncensored(self.loan_weights)
            weights = self.loan_weights / uncensored[np.minimum(target.duration, months)]
        outcomes = Outcomes(target.censor(months).defaults, weights, self.dates, self.groups)
        return rows, outcomes.take(rows)

    def take(self, rows: Ints) -> "Outcomes":
        return Outcomes(
            self.target.take(rows),
            None if self.weights is None else self.weights[rows],
            None if self.dates is None else self.dates[rows],
            None if self.groups is None else self.groups[rows],
            self.has_calendar_dates,
            None if self.fit_only is None else self.fit_only[rows],
        )


@dataclass(frozen=True)
class Dataset:
    """Encoded field values and outcomes for the same loans."""

    fields: tuple[Field, ...]
    """Names, kinds, levels and declared settings. Fitting sets the other attributes."""
    coded: Floats
    """Fields × loans, coded as `pdscore.scoring.fields` describes."""
    outcomes: Outcomes

    def __len__(self) -> int:
        return len(self.outcomes.defaults)

    def take(self, rows: Ints) -> "Dataset":
        return Dataset(self.fields, self.coded.take(rows, axis=1), self.outcomes.take(rows))

    def select(self, fields: Sequence[Field]) -> "Dataset":
        """Return the dataset restricted to `fields`, in that order."""
        index_by_name = {field.name: index for index, field in enumerate(self.fields)}
        indices = [index_by_name[field.name] for field in fields]
        if indices == list(range(len(self.fields))):
            return self
        return Dataset(tuple(self.fields[i] for i in indices), self.coded[indices], self.outcomes)

    def drop_rows(self, rows: Ints) -> "Dataset":
        return self.take(np.delete(np.arange(len(self)), rows)) if len(rows) else self

    def drop_fit_only(self) -> "Dataset":
        """Return the loans whose outcomes were observed."""
        fit_only = self.outcomes.fit_only
        return self if fit_only is None else self.take(np.flatnonzero(~fit_only))

    def sample(self, count: int) -> "Dataset":
        """Return a deterministic uniform sample of at most `count` loans."""
        if len(self) <= count:
            return self
        return self.take(
            np.sort(create_generator("sample").choice(len(self), count, replace=False))
        )

    def replace_weights(self, weights: Floats) -> "Dataset":
        return replace(self, outcomes=replace(self.outcomes, weights=weights))
