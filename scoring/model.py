"""The collapsed model: log_odds = baseline + Σ curve(x) + Σ pair(x_a, x_b).

Every term averages zero over the training population.
"""

from collections.abc import Container, Iterator
from itertools import count
from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from pdscore.scoring.fields import CategoryField, Field, UnusedInput, normalize_level
from pdscore.scoring.scale import Scale
from pdscore.scoring.values import Floats, Frozen

MAX_TERM_MONTHS = 600

Unknown = Literal["refuse", "average"]


class Curve(Frozen):
    """A function of one field."""

    field: str
    knots: tuple[float, ...] = ()
    values: tuple[float, ...] = ()
    """A number's values at the knots: linear between them, and constant beyond the ends."""
    slope: float = 0.0
    """Adds slope × (x − first knot) everywhere. Only a linear effect has one."""
    flat_side: Literal["below", "above"] | None = None
    """The side of a single knot on which `slope` does not apply: that of a floor or a cap."""
    named: dict[str, float] = {}
    """Values of levels, or of special codes."""
    other: float = 0.0
    """The value of every level or special code that is not named."""
    missing: float = 0.0

    @property
    def outer_slopes(self) -> tuple[float, float]:
        """The slopes below the first knot and above the last."""
        return self.slope * (self.flat_side != "below"), self.slope * (self.flat_side != "above")

    def evaluate(self, field: Field, coded: Floats) -> Floats:
        """Evaluate the curve at the `coded` values of `field`."""
        if isinstance(field, CategoryField):
            # The negative codes wrap round to the two entries after the levels.
            table = [self.named.get(level, self.other) for level in field.levels] + [self.other] * 2
            result = np.array(table)[np.nan_to_num(coded).astype(np.intp)]
        else:
            knots = self.knots or (0.0,)
            result = np.interp(coded, knots, self.values or (0.0,))
            if self.slope:
                result += np.where(coded < knots[0], *self.outer_slopes) * (coded - knots[0])
            for code in field.special:
                result[coded == code] = self.named.get(normalize_level(code), self.other)
        result[np.isnan(coded)] = self.missing
        return result


class Pair(Frozen):
    """weight × left(x_a) × right(x_b) − offset, or 0 if either field is scored at its average."""

    left: Curve
    right: Curve
    weight: float
    offset: float


class Band(Frozen):
    """The mean log-odds and contributions of training applicants with similar scores."""

    log_odds: float
    contributions: tuple[float, ...]


class TermField(Frozen):
    """The field that holds a loan's term in months."""

    name: str
    median: int
    training_range: tuple[int, int]
    common_terms: tuple[int, ...] = ()
    """The most frequent terms in training, at which a reason that cites the term is tested."""
    level_months: tuple[int, ...] = ()
    """For a category, the months that each of its levels stands for."""


class Hazard(Frozen):
    """The log-odds of an event in one month of a loan, as a sum of these terms."""

    age_log_odds: tuple[float, ...]
    """The values at `TermStructure.age_knots`: linear in ln(age) between them, and flat beyond."""
    default_score: tuple[float, float]
    """The weights of the default score, and of that score × ln(age)."""
    prepayment_score: tuple[float, float]
    term_weights: tuple[float, ...] = ()
    """The weights of `build_term_covariates`, if the model has a term field."""


class TermStructure(Frozen):
    """The monthly hazards of default and prepayment. `TermScorer` evaluates them."""

    age_knots: tuple[int, ...]
    default: Hazard
    prepayment: Hazard | None
    """Among loans that do not default in the month. None if training saw no prepayments."""
    score_scale: float
    """The default score is this × (log-odds − baseline)."""
    prepayment_curves: tuple[Curve, ...] = ()
    """One for each field, if any. Their sum is the prepayment score."""
    term: TermField | None = None
    observed_months: int
    """The last month that enough training loans reached. Later months are extrapolated."""


class Model(Frozen):
    fields: tuple[Field, ...]
    baseline: float
    curves: tuple[Curve, ...]
    """One for each field, in the same order."""
    pairs: tuple[Pair, ...] = ()
    bands: tuple[Band, ...] = ()
    unknown: Unknown = "refuse"
    scale: Scale = Scale()
    unused: tuple[UnusedInput, ...] = ()
    inherited_codes: dict[str, str] = {}
    """Reason codes assigned by a store, for consistency with its earlier versions."""
    horizon_months: int | None = None
    """The months within which the log-odds count a default, if training was told."""
    term_structure: TermStructure | None = None
    reason_rules: Literal[1, 2] = 2
    """The artifact format whose reason rules apply. Stored decisions must replay unchanged,
    so format 1 keeps one sentence for each field, and cites every shortfall separately."""

    @property
    def reason_codes(self) -> dict[str, str]:
        """Each field's code: the lender's, else the store's, else R01, R02… in order of name."""
        if self.reason_rules == 1:
            default_codes = {
                field.name: f"R{number:02}" for number, field in enumerate(self.fields, 1)
            }
        else:
            names = sorted(field.name for field in (*self.fields, *self.unused))
            declared_codes = {field.reason_code for field in self.fields}
            default_codes = dict(zip(names, iter_unused_codes(declared_codes), strict=False))
        default_codes |= self.inherited_codes
        return {field.name: field.reason_code or default_codes[field.name] for field in self.fields}

    @property
    def point_offsets(self) -> dict[str, float]:
        """For each field with fixed points, what to add to its centred points to show them."""
        offsets = {}
        for field, curve in zip(self.fields, self.curves, strict=True):
            for coded, points in field.coded_points[:1]:
                effect = float(curve.evaluate(field, np.array([coded]))[0])
                offsets[field.name] = points + effect * self.scale.points_per_log_odds
        return offsets

    @property
    def base_points(self) -> float:
        """The score to which a scorecard adds the points of fields and pairs."""
        average = float(self.scale.compute_points(np.array(self.baseline)))
        return average - sum(self.point_offsets.values())

    @model_validator(mode="after")
    def _check_term_fields(self) -> Self:
        names = [field.name for field in self.fields]
        paired_names = {side.field for pair in self.pairs for side in (pair.left, pair.right)}
        if (curve_names := [curve.field for curve in self.curves]) != names:
            raise ValueError(f"curves reference {curve_names}; expected {names}")
        if unknown_names := sorted(paired_names - set(names)):
            raise ValueError(f"pairs reference unknown fields {unknown_names}")
        return self


def iter_unused_codes(used_codes: Container[str | None]) -> Iterator[str]:
    """Yield R01, R02 and so on, skipping `used_codes`."""
    return (code for number in count(1) if (code := f"R{number:02}") not in used_codes)
