"""The fitted steps behind a model, kept so that a validator can review and recompute it.

Values that equal their defaults are not stored, so changing a default changes the format.
"""

from typing import Literal

from pdscore.scoring.model import Curve
from pdscore.scoring.values import Frozen

Cause = Literal[
    "selected", "forced", "redundant", "adds nothing", "over max_fields", "screened out"
]


class Column(Frozen):
    """One encoded column: the product of its factors, standardized as (x − mean) / scale."""

    name: str
    factors: tuple[Curve] | tuple[Curve, Curve]
    mean: float
    scale: float


class Calibrator(Frozen):
    """Calibrated log-odds = slope × raw log-odds + intercept + base_rate_shift."""

    slope: float
    intercept: float
    base_rate_shift: float = 0.0


class Trial(Frozen):
    """One candidate of the search, with its validation log-loss."""

    components: int
    penalty: float
    log_loss: float


class FieldChoice(Frozen):
    """Why one column of the table is, or is not, a field of the model."""

    name: str
    cause: Cause
    why: str
    """The cause as a sentence, with its evidence."""
    redundant_with: str | None = None

    @property
    def is_selected(self) -> bool:
        return self.cause in ("selected", "forced")


class FieldsTrial(Frozen):
    """The validation log-loss of the top-ranked fields, before the search for pairs."""

    fields: int
    log_loss: float


class Selection(Frozen):
    """The result of field selection, and whether pairs may violate shape constraints."""

    fields: tuple[FieldChoice, ...] = ()
    """The selected fields, strongest first, and then the rest. Empty if no selection was made."""
    losses: tuple[FieldsTrial, ...] = ()
    """In increasing order of field count."""
    free_pairs: bool = False
    """Unconstrained pairs were allowed because they reduce the validation log-loss."""
    free_pairs_gain: float | None = None
    """The relative reduction in validation log-loss from unconstrained pairs, if tried."""


class ConstraintCost(Frozen):
    """The out-of-fold AUC lost, and the log-loss added, by one field's constraints."""

    field: str
    auc: float
    log_loss: float


class Pipeline(Frozen):
    """Raw log-odds = intercept + weights · (loadings × standardized columns)."""

    columns: tuple[Column, ...]
    eigenvalues: tuple[float, ...]
    """Of all components, retained or not, largest first."""
    loadings: list[list[float]]
    """Retained components × columns."""
    weights: tuple[float, ...]
    intercept: float
    penalty: float
    calibrator: Calibrator
    search: tuple[Trial, ...] = ()
    selection: Selection = Selection()
    offsets: tuple[Curve, ...] = ()
    """The effects of fixed points, which are added after calibration."""
    constraint_costs: tuple[ConstraintCost, ...] = ()
