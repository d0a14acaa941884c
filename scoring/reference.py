"""Histograms of the training population: the baseline for drift."""

from collections.abc import Callable, Sequence

import numpy as np

from pdscore.scoring.fields import CategoryField, Field
from pdscore.scoring.values import Floats, Frozen, Ints

BIN_COUNT = 10
_RELATIVE_TOLERANCE = 1e-10


class Histogram(Frozen):
    """Counts of nulls, then of each of `states`, then of the intervals that `edges` separate."""

    states: tuple[float, ...] = ()
    """Coded values with a dedicated bin: special codes and point masses, or the top levels."""
    edges: tuple[float, ...] = ()
    counts: tuple[float, ...] = ()
    """Weighted rows, scaled to add up to the number of rows."""
    seen_once: float = 0
    """Rows with a singleton level. Their rate estimates that of new levels (Good–Turing)."""
    design_effect: float = 1.0
    """The mean factor by which weights and groups inflate the variance of the bin fractions."""
    design_variation: float = 0.0
    """The coefficient of variation of that factor, which differs from bin to bin."""

    @property
    def fractions(self) -> Floats:
        fractions: Floats = np.divide(self.counts, sum(self.counts))
        return fractions

    @property
    def effective_rows(self) -> float:
        """The number of independent, unweighted rows that give equally precise fractions."""
        return sum(self.counts) / self.design_effect

    def assign_bins(self, coded: Floats) -> Ints:
        bins = 1 + len(self.states) + np.searchsorted(self.edges, coded)
        for index, state in enumerate(self.states, 1):
            bins[coded == state] = index
        bins[np.isnan(coded)] = 0
        return bins

    def count(self, coded: Floats) -> Ints:
        return np.bincount(
            self.assign_bins(coded), minlength=2 + len(self.states) + len(self.edges)
        )

    def recount(
        self, coded: Floats, weights: Floats | None = None, groups: Ints | None = None
    ) -> "Histogram":
        """Return the histogram of `coded` in these bins. `groups` are borrower indexes from 0."""
        if weights is None and groups is None:
            return Histogram(
                states=self.states, edges=self.edges, counts=self.count(coded).tolist()
            )
        weights = np.ones(len(coded)) if weights is None else weights / weights.mean()
        bins = self.assign_bins(coded)
        effect, variation = _compute_design_effect(bins, weights, groups)
        return Histogram(
            states=self.states,
            edges=self.edges,
            counts=np.bincount(bins, weights, 2 + len(self.states) + len(self.edges)).tolist(),
            design_effect=effect,
            design_variation=variation,
        )

    def add(self, other: "Histogram") -> "Histogram":
        """Return the sum of two unweighted histograms with the same bins."""
        return self.model_copy(update={"counts": tuple(np.add(self.counts, other.counts).tolist())})

    def transform(self, function: Callable[[Floats], Floats]) -> "Histogram":
        """Return the histogram after applying an increasing, positive `function` to the values.

        A point mass becomes a narrow interval, to allow for floating-point rounding.
        """
        states, edges = np.array(self.states), np.array(self.edges)
        upper_edges = np.r_[
            function(states) * (1 - _RELATIVE_TOLERANCE),
            function(edges) * (1 + _RELATIVE_TOLERANCE),
        ]
        transformed = Histogram(edges=np.unique(upper_edges).tolist())
        # Each old bin's count goes to the new bin of a representative value.
        edge_factors = np.where(np.isin(edges, states), 1 - 2 * _RELATIVE_TOLERANCE, 1)
        representatives = np.r_[np.nan, function(states), function(edges) * edge_factors, np.inf]
        counts = np.bincount(
            transformed.assign_bins(representatives), self.counts, 2 + len(transformed.edges)
        )
        changes = {"states": (), "edges": transformed.edges, "counts": tuple(counts.tolist())}
        return self.model_copy(update=changes)


class Reference(Frozen):
    pd: Histogram
    fields: dict[str, Histogram]


def describe_population(
    fields: Sequence[Field],
    coded: Floats,
    pd: Floats,
    weights: Floats | None = None,
    groups: Ints | None = None,
) -> Reference:
    """Bin a sample of applicants. `weights` are sampling weights."""
    row_weights = np.ones(len(pd)) if weights is None else weights / weights.mean()

    def build_histogram(field: Field, values: Floats) -> Histogram:
        is_present = ~np.isnan(values)
        if not isinstance(field, CategoryField):
            is_ordinary = is_present & ~np.isin(values, field.special)
            bins = _build_decile_bins(values[is_ordinary], row_weights[is_ordinary], field.special)
            return bins.recount(values, weights, groups)
        levels, level_indexes, row_counts = np.unique(
            values[is_present], return_inverse=True, return_counts=True
        )
        sizes = np.bincount(level_indexes, row_weights[is_present])
        top_levels = levels[np.argsort(-sizes, kind="stable")[: 2 * BIN_COUNT]]
        histogram = Histogram(states=top_levels.tolist()).recount(values, weights, groups)
        return histogram.model_copy(update={"seen_once": float(sizes[row_counts == 1].sum())})

    return Reference(
        pd=_build_decile_bins(pd, row_weights).recount(pd, weights, groups),
        fields={
            f.name: build_histogram(f, values) for f, values in zip(fields, coded, strict=True)
        },
    )


def _build_decile_bins(
    numbers: Floats, weights: Floats, special: tuple[float, ...] = ()
) -> Histogram:
    """Build decile bins. A point mass gets a dedicated bin, or it would mask lower values."""
    if not len(numbers):
        return Histogram(states=special)
    order = np.argsort(numbers)
    cumulative = np.cumsum(weights[order])
    deciles = numbers[
        order[
            cumulative.searchsorted(np.arange(1, BIN_COUNT) * cumulative[-1] / BIN_COUNT, "right")
        ]
    ]
    edges, repeats = np.unique(deciles, return_counts=True)
    return Histogram(states=special + tuple(edges[repeats > 1].tolist()), edges=edges.tolist())


def _compute_design_effect(bins: Ints, weights: Floats, groups: Ints | None) -> tuple[float, float]:
    """Return the mean and coefficient of variation of Rao–Scott generalised design effects.

    They are the eigenvalues of the fractions' linearised covariance relative to simple sampling.
    """
    from scipy.sparse import csr_array

    _, bins = np.unique(bins, return_inverse=True)
    fractions = np.bincount(bins, weights) / len(bins)
    if len(fractions) < 2:
        return max(1.0, float(np.mean(weights**2))), 0.0
    by_group = csr_array((weights, (np.arange(len(bins)) if groups is None else groups, bins)))
    centring = (np.eye(len(fractions)) - fractions[:, None]) / np.sqrt(fractions)[:, None]
    relative = centring @ (by_group.T @ by_group).toarray() @ centring.T / len(bins)
    effects = np.linalg.eigvalsh(relative)[1:]  # The smallest is 0: the fractions sum to 1.
    mean = max(1.0, float(effects.mean()))
    return mean, float(effects.std() / mean)
