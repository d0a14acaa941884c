"""Drift of a set of applications from the training population, or from an earlier set.

The measure is the population stability index (PSI), in the bins that were fixed at training.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from pdscore.scoring.fields import UNSEEN, CategoryField, Field, NumberField
from pdscore.scoring.odds import logit, sigmoid
from pdscore.scoring.reference import Histogram, Reference
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.values import Floats, Ints

PSI_LIMIT = 0.1
MIN_APPLICATIONS = 100
"""The minimum sample size at which a shift can be flagged."""

NULLS, OTHER_LEVELS = "missing", "a rare or new level"

_LOG_ODDS = np.linspace(-15, 15, 601)

Movement = Literal["higher", "lower", "mix"]


@dataclass(frozen=True)
class Shift:
    """How one field, or the PD, differs from a baseline such as the training population."""

    field: str | None
    """None for the PD."""
    psi: float
    noise_floor: float
    """The 95th percentile of the PSI under sampling noise alone."""
    p_value: float
    shifted: bool
    """Whether the PSI is above its limit, and significant among all that were compared."""
    movement: Movement
    """`mix` if the change is in a level, a special code or nulls."""
    values: str
    """The values whose fraction changed most, such as "above 52,000", "rent" or "missing"."""
    share: float
    baseline_share: float
    pd_change: float
    """The change in the mean PD that is due to the change in this field's contribution."""

    @property
    def effect(self) -> str:
        """`pd_change` as a sentence."""
        points = f"{abs(100 * self.pd_change):.2f} percentage points"
        if self.pd_change > 0:
            return f"That adds about {points} to the mean PD"
        return f"That takes about {points} off the mean PD"

    def describe(self, baseline: str = "training") -> str:
        """Describe the shift's direction, size and effect on the mean PD."""
        moved = "has shifted since" if self.movement == "mix" else f"is {self.movement} than at"
        direction = "up" if self.share >= self.baseline_share else "down"
        return (
            f"{self.field or 'The PD'} {moved} {baseline} (PSI {self.psi:.2f}): it is "
            f"{self.values} in {self.share:.0%} of applications, {direction} from "
            f"{self.baseline_share:.0%}. {self.effect}"
        )


@dataclass(frozen=True)
class Profile:
    """A fixed-size summary of a set of applications."""

    applications: int
    pd: Histogram
    fields: dict[str, Histogram]
    unknown: dict[str, float]
    """For each field, the applications with a level or a special code that training never saw."""
    contributions: Floats
    """For each field, the sum of its contributions to the log-odds."""
    log_odds: Floats
    """Applications by their log-odds, in steps of 0.05."""

    @classmethod
    def from_applications(
        cls,
        scorer: Scorer,
        reference: Reference,
        coded: Floats,
        pd: Floats,
        weights: Floats | None = None,
        groups: Ints | None = None,
        explained: int = 100_000,
    ) -> "Profile":
        """Summarise scored applications, sampling up to `explained` rows for contributions."""
        row_weights = np.ones(len(pd)) if weights is None else weights / weights.mean()
        columns = list(zip(scorer.model.fields, coded, strict=True))
        sample_rows = np.random.default_rng(0).permutation(len(pd))[:explained]
        contributions = scorer.score(coded.take(sample_rows, axis=1), explain=True).contributions
        assert contributions is not None
        steps = np.interp(logit(pd), _LOG_ODDS, np.arange(len(_LOG_ODDS))).round().astype(np.intp)
        return cls(
            len(pd),
            reference.pd.recount(pd, weights, groups),
            {f.name: reference.fields[f.name].recount(x, weights, groups) for f, x in columns},
            {
                f.name: float(row_weights[np.isin(x, _get_unseen_codes(f))].sum())
                for f, x in columns
            },
            len(pd) * np.average(contributions, axis=1, weights=row_weights[sample_rows]),
            np.bincount(steps, row_weights, len(_LOG_ODDS)).astype(np.float64),
        )

    @classmethod
    def from_training(cls, scorer: Scorer, reference: Reference) -> "Profile":
        """Return the training baseline, whose contributions average zero by construction."""
        fields = {name: reference.fields[name] for name in scorer.names}
        return cls(
            round(sum(reference.pd.counts)),
            reference.pd,
            fields,
            {name: histogram.seen_once for name, histogram in fields.items()},
            np.zeros(len(fields)),
            np.zeros(len(_LOG_ODDS)),
        )

    def __add__(self, other: "Profile") -> "Profile":
        return Profile(
            self.applications + other.applications,
            self.pd.add(other.pd),
            {name: value.add(other.fields[name]) for name, value in self.fields.items()},
            {name: value + other.unknown[name] for name, value in self.unknown.items()},
            self.contributions + other.contributions,
            self.log_odds + other.log_odds,
        )


def compare_with_training(
    scorer: Scorer,
    reference: Reference,
    coded: Floats,
    weights: Floats | None = None,
    groups: Ints | None = None,
    *,
    psi_limit: float = PSI_LIMIT,
    significance: float = 0.02,
) -> list[Shift]:
    """Return the shifts of the PD and each field, over the scorable rows of `coded`."""
    pd = scorer.score(coded).pd
    scored = ~np.isnan(pd)
    if not scored.any():
        return []
    if not scored.all():
        coded, pd = coded.compress(scored, axis=1), pd[scored]
        weights = None if weights is None else weights[scored]
        groups = None if groups is None else groups[scored]
    profile = Profile.from_applications(scorer, reference, coded, pd, weights, groups)
    training = Profile.from_training(scorer, reference)
    return compare(scorer.model.fields, profile, training, psi_limit, significance)


def compare(
    fields: tuple[Field, ...],
    profile: Profile,
    baseline: Profile,
    psi_limit: float,
    significance: float,
) -> list[Shift]:
    """Return the shifts of the PD and each field. `significance` is Bonferroni-corrected."""
    changes = profile.contributions / profile.applications
    changes -= baseline.contributions / baseline.applications
    counterfactuals = _LOG_ODDS - np.r_[0, changes.sum(), changes][:, None]
    mean_pd, *counterfactual_pds = np.average(
        sigmoid(counterfactuals), axis=1, weights=profile.log_odds
    ).tolist()
    has_min_rows = min(profile.applications, baseline.applications) >= MIN_APPLICATIONS
    shifts = []
    for field, pd in zip((None, *fields), counterfactual_pds, strict=True):
        current, previous = (
            side.fields[field.name] if field else side.pd for side in (profile, baseline)
        )
        psi, noise_floor, p_value = _test_psi(current, previous)
        shifted = (
            has_min_rows and psi > psi_limit and p_value < significance / len(counterfactual_pds)
        )
        change = _find_largest_change(field, current, previous)
        shifts.append(
            Shift(
                field.name if field else None,
                psi,
                noise_floor,
                p_value,
                shifted,
                *change,
                mean_pd - pd,
            )
        )
    return shifts


def compute_psi(expected: ArrayLike, actual: ArrayLike) -> float:
    """Return Σ (a − e) ln(a/e) over the fractions of `expected` and `actual`, each not all zero.

    An empty bin counts as half a loan, but never as a larger fraction than the other side's: a
    small sample must not seem to have more of a rare value than the reference does.
    """
    counts = np.array([expected, actual], np.float64)
    counts = counts[:, counts.any(axis=0)]
    totals = counts.sum(axis=1, keepdims=True)
    fractions = counts / totals
    e, a = np.where(counts > 0, fractions, np.minimum(0.5 / totals, fractions[::-1]))
    return float(((a - e) * np.log(a / e)).sum())


def compute_psi_noise_floor(
    bins: float, expected: float, actual: float, significance: float = 0.05
) -> float:
    """Return the critical PSI at `significance` for sample sizes `expected` and `actual`."""
    from scipy.special import chdtri

    return float(chdtri(bins - 1 if bins > 1 else 1, significance)) * (1 / expected + 1 / actual)


def _test_psi(current: Histogram, previous: Histogram) -> tuple[float, float, float]:
    """Return the PSI, its noise floor and p-value, with the second-order Rao–Scott correction."""
    from scipy.special import chdtrc, xlogy

    sizes = np.array([previous.effective_rows, current.effective_rows])
    counts = np.array([previous.fractions, current.fractions]) * sizes[:, None]
    counts = counts[:, counts.any(axis=0)]
    psi = compute_psi(*counts)
    variation = np.average([previous.design_variation, current.design_variation], weights=1 / sizes)
    correction = 1 + float(variation) ** 2
    degrees = max(counts.shape[1] - 1, 1) / correction
    # A nearly empty bin gives the PSI a heavier tail than χ², so the likelihood ratio must agree.
    ratio = 2 * xlogy(counts, counts / np.outer(sizes, counts.sum(axis=0) / sizes.sum())).sum()
    statistic = max(min(psi / (1 / sizes).sum(), ratio), 0)
    noise_floor = compute_psi_noise_floor(degrees + 1, *(sizes / correction).tolist())
    return psi, noise_floor, float(chdtrc(degrees, statistic / correction))


def _find_largest_change(
    field: Field | None, current: Histogram, previous: Histogram
) -> tuple[Movement, str, float, float]:
    """Find the level, code, null or range whose fraction changed most, with both fractions.

    An increase is preferred. A decrease is reported if the other values absorb it evenly, as
    when a field no longer has nulls.
    """
    fractions, states = np.array([current.fractions, previous.fractions]), np.array(current.states)
    candidates: list[tuple[Movement, str, Floats]] = [("mix", NULLS, fractions[:, 0])]
    growth = 1.0
    if isinstance(field, CategoryField):
        names = [field.levels[int(code)] if code >= 0 else "a new level" for code in states]
        names.append(OTHER_LEVELS)
        candidates += [("mix", name, fractions[:, bin]) for bin, name in enumerate(names, 1)]
    else:
        special = field.special if field else ()
        candidates += [
            ("mix", f"{code:g}", fractions[:, 1 + current.states.index(code)]) for code in special
        ]
        # The highest value of each bin, or NaN for an unordered bin.
        upper_edges = np.r_[
            np.nan, np.where(np.isin(states, special), np.nan, states), current.edges, np.inf
        ]
        # Fewer nulls or codes increase every range's fraction without shifting the numbers.
        ordinary, ordinary_before = fractions @ ~np.isnan(upper_edges)
        growth = max(ordinary / (ordinary_before or 1.0), 1.0)
        for edge in current.edges:
            text = _format_edge(field, edge)
            candidates.append(("higher", f"above {text}", fractions @ (upper_edges > edge)))
            candidates.append(("lower", f"at most {text}", fractions @ (upper_edges <= edge)))
            if edge in current.states:
                is_below = upper_edges <= edge
                is_below[1 + current.states.index(edge)] = False
                candidates.append(("lower", f"below {text}", fractions @ is_below))

    def compute_change(candidate: tuple[Movement, str, Floats]) -> float:
        movement, _, (fraction, previous_fraction) = candidate
        if movement == "mix":
            return float(max(fraction - previous_fraction, (previous_fraction - fraction) / 2))
        return float(fraction - previous_fraction * growth)

    movement, values, (fraction, previous_fraction) = max(candidates, key=compute_change)
    return movement, values, float(fraction), float(previous_fraction)


def _format_edge(field: NumberField | None, value: float) -> str:
    if field is None:
        return f"{value:.2%}"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e15 else f"{value:.4g}"


def _get_unseen_codes(field: Field) -> tuple[float, ...]:
    return (UNSEEN,) if isinstance(field, CategoryField) else field.unseen_special
