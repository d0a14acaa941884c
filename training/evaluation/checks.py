"""The checks that a version must pass to become champion, and non-blocking warnings."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pdscore.model_store.evidence import Check, Performance
from pdscore.scoring.fields import NumberField
from pdscore.scoring.model import Model
from pdscore.scoring.scorer import Scorer, group_interactions
from pdscore.scoring.shapes import MAX_REVERSAL_FRACTION, infer_shapes
from pdscore.scoring.stats.estimate import Estimate
from pdscore.scoring.stats.histogram import ScoreHistogram
from pdscore.scoring.status import Status
from pdscore.scoring.values import Floats
from pdscore.training.settings import PassLevels

_MIN_ROWS_PER_OUTCOME = 30
"""With fewer loans of either outcome, the slope's standard error is itself unreliable."""
SIGNIFICANCE = 0.05
"""The level of the two-sided tests behind cautions and comparisons, to match 95% intervals."""
ELDERLY_AGE = 62.0
_POOLING_SIGNIFICANCE = 0.001
_TOLERANCE = 1e-7

NOT_INDEPENDENT = Check(
    name="calibration",
    passed=True,
    detail="not independently tested: no rows were held out from the calibrator",
)


@dataclass(frozen=True)
class AgeCheck:
    """Whether applicants of 62 and over fare no worse on their age than any who are younger."""

    field: str
    scored: bool
    """Whether it is a field of the model. If not, it affects no PD."""
    passed: bool
    worst: dict[str, float] | None
    """The `age` and `younger_age` with the highest `odds_ratio`. None if it cannot be checked."""

    @property
    def caution(self) -> str | None:
        if self.passed:
            return None
        if not self.worst:
            return f"{self.field} is not a number of years, so the age-62 check cannot be run."
        return (
            "Applicants of 62 and over can fare worse on their age than younger ones: "
            f"{self.field} = {self.worst['age']:.4g} can have {self.worst['odds_ratio']:.2f} "
            f"times the odds of default of {self.worst['younger_age']:.4g}."
        )


def apply_variance_floor(
    auc: Estimate, histogram: ScoreHistogram, *, out_of_fold: bool = False
) -> Estimate:
    """Floor the variance of `auc` at that of a random ranking, for samples with few defaults.

    Out of fold, each of two loans affects the other's score, which doubles that variance.
    """
    goods, defaults = histogram.typical_weights
    null_variance = (goods / histogram.goods.sum() + defaults / histogram.defaults.sum()) / 12
    return Estimate(auc.value, max(auc.variance, float(null_variance) * (2 if out_of_fold else 1)))


def check_ranking(auc: Estimate, levels: PassLevels, out_of_fold: Estimate | None = None) -> Check:
    """Check that `auc`, after `apply_variance_floor`, is significantly above `levels.min_auc`.

    If `auc` is too imprecise, it is pooled with `out_of_fold`, unless it is significantly lower.
    """
    subject = f"AUC {auc.value:.3f}"
    if auc.compute_p_above(levels.min_auc) > levels.ranking_significance and out_of_fold:
        gap = Estimate(auc.value - out_of_fold.value, auc.variance + out_of_fold.variance)
        if gap.compute_p_below(0.0) > _POOLING_SIGNIFICANCE:
            pooling_weight = auc.variance / gap.variance
            auc = Estimate(
                auc.value - pooling_weight * gap.value, pooling_weight * out_of_fold.variance
            )
            subject += f", or {auc.value:.3f} with the out-of-fold rows,"
    p = auc.compute_p_above(levels.min_auc)
    passed = p <= levels.ranking_significance
    claim = "is above" if passed else "is not clearly above"
    detail = f"{subject} {claim} {levels.min_auc:g} ({describe_p(p)})"
    return Check(name="ranking", passed=passed, detail=detail)


def check_calibration(performance: Performance, levels: PassLevels) -> Check:
    """Fail if the level or slope is significantly outside its tolerance in `levels`."""
    detail = (
        f"mean PD {performance.mean_pd:.2%} against an observed {performance.observed_rate:.2%}"
    )
    p_values = {
        "PDs are too low": performance.overall.compute_p_too_low(levels.level_tolerance),
        "PDs are too high": performance.overall.compute_p_too_high(levels.level_tolerance),
    }
    if performance.slope and _has_min_outcome_counts(performance):
        detail += f", slope {performance.slope.value:.2f}"
        p_values["PDs are too extreme"] = performance.slope.compute_p_below(
            1 / levels.slope_tolerance
        )
        p_values["PDs are too alike"] = performance.slope.compute_p_above(levels.slope_tolerance)
    problems = [problem for problem, p in p_values.items() if p <= levels.calibration_significance]
    detail = f"{' and '.join(problems)}: {detail}" if problems else detail
    return Check(name="calibration", passed=not problems, detail=detail)


def check_directions(model: Model) -> Check:
    """Check that each declared direction holds for the field's total effect, including pairs."""
    declared = {field.name: field.direction for field in model.fields if field.direction}
    shapes = infer_shapes(model) if declared else {}
    violated = [
        name
        for name, direction in declared.items()
        if shapes[name].turns
        or shapes[name].reversed_by
        or shapes[name].direction not in (None, direction)
    ]
    if violated:
        detail = f"PD can move against the declared direction of {', '.join(violated)}"
    else:
        detail = f"{len(declared)} declared, and all hold" if declared else "none declared"
    return Check(name="directions", passed=not violated, detail=detail)


def check_age(model: Model, name: str) -> AgeCheck:
    """Find the maximum log-odds increase of an age of 62 or over against any younger age.

    Every term is linear between its knots, so the maximum is at a knot.
    """
    scorer = Scorer(model)
    if name not in scorer.names:
        return AgeCheck(name, scored=False, passed=True, worst=None)
    index = scorer.names.index(name)
    field = model.fields[index]
    if not isinstance(field, NumberField):
        return AgeCheck(name, scored=True, passed=False, worst=None)
    valid_values = {
        slots.field.name: slots.starts[slots.status == Status.OK] for slots in scorer.slots
    }
    ages = np.unique(np.r_[valid_values[name], ELDERLY_AGE - 1, ELDERLY_AGE])
    ages = ages[np.isfinite(ages) & ~np.isin(ages, field.special)]
    older, younger = ages >= ELDERLY_AGE, ages < ELDERLY_AGE

    def compute_differences(effects: Floats) -> Floats:
        differences: Floats = effects[older][:, None] - effects[younger]
        return differences

    excess = compute_differences(model.curves[index].evaluate(field, ages))
    for partner, interaction in group_interactions(model)[name].items():
        excess += compute_differences(
            interaction.evaluate(ages[:, None], valid_values[partner])
        ).max(axis=2)
    older_index, younger_index = np.unravel_index(excess.argmax(), excess.shape)
    worst = {
        "age": float(ages[older][older_index]),
        "younger_age": float(ages[younger][younger_index]),
        "odds_ratio": float(np.exp(min(excess.max(), 700))),
    }
    return AgeCheck(name, scored=True, passed=bool(excess.max() <= _TOLERANCE), worst=worst)


def iter_calibration_warnings(performance: Performance, levels: PassLevels) -> Iterator[str]:
    """Yield warnings for miscalibration that may be too small or uncertain to fail the check."""
    overall, slope = performance.overall, performance.slope
    for verb, p in (
        ("understates", overall.compute_p_too_low()),
        ("overstates", overall.compute_p_too_high()),
    ):
        if p < SIGNIFICANCE / 2:
            yield (
                f"It {verb} the risk by more than chance explains: {overall.rate:.2%} of the loans "
                f"defaulted, against a mean PD of {overall.mean_pd:.2%} ({describe_p(2 * p)})."
            )
    if slope:
        # Warn beyond the tolerance, or beyond its square root if the slope significantly differs
        # from 1.
        is_significant = slope.compute_p_two_sided(1.0) < SIGNIFICANCE and _has_min_outcome_counts(
            performance
        )
        limit = levels.slope_tolerance ** (0.5 if is_significant else 1)
        if not 1 / limit <= slope.value <= limit:
            low, high = slope.compute_interval()
            yield (
                f"Its calibration slope is {slope.value:.2f} (95% interval {low:.2f} to "
                f"{high:.2f}), where 1 is right: its PDs "
                f"{'are' if is_significant else 'may be'} too "
                f"{'extreme' if slope.value < 1 else 'alike'}."
            )
    if not _has_min_outcome_counts(performance):
        defaults = f"{performance.defaults:,} default{'s' * (performance.defaults != 1)}"
        yield f"With {defaults} among {performance.rows:,} judged rows, the figures are rough."


def iter_shape_warnings(model: Model) -> Iterator[str]:
    """Yield warnings for fields that have no single direction, or oppose their default rates."""
    reversible = [
        f"{field.name} ({field.reversal_fraction:.0%})"
        for field in sorted(model.fields, key=lambda field: -(field.reversal_fraction or 0))
        if (field.reversal_fraction or 0) > MAX_REVERSAL_FRACTION
    ]
    if reversible:
        yield (
            "Pairs reverse the effect of these fields for more than a twentieth of the loans, so "
            f"no direction is stated for them: {', '.join(reversible)}. A declared `direction` "
            "always holds, and --pairs 0 allows no reversal."
        )
    if opposing := [field.name for field in model.fields if field.opposes_trend]:
        yield (
            f"Given the other fields, the effect of {', '.join(opposing)} runs against the default "
            "rates, so a reason calls it neither too high nor too low. Declare a `direction` to "
            "forbid this."
        )


def describe_p(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def _has_min_outcome_counts(performance: Performance) -> bool:
    return (
        min(performance.defaults, performance.rows - performance.defaults) >= _MIN_ROWS_PER_OUTCOME
    )
