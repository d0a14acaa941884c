"""Partitions a field's values into slots, in which status is constant and curves are linear.

Slot 0 holds nulls. A number's other slots are intervals, with one for each special code.
A category's are `NOT_A_LEVEL`, `UNSEEN` and then its levels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pdscore.scoring.fields import NOT_A_LEVEL, CategoryField, Field, NumberField
from pdscore.scoring.model import Curve, Unknown
from pdscore.scoring.status import Status
from pdscore.scoring.values import Floats, Ints

MAX_MAGNITUDE = 1e150
"""Numbers are clipped to this size, so that no sum of terms overflows."""


@dataclass(frozen=True)
class Slots:
    field: Field
    starts: Floats
    """The lowest coded value of each slot."""
    status: Ints

    @property
    def origins(self) -> Floats:
        """The value in each slot from which `compute_lines` measures."""
        origins = np.nan_to_num(self.starts).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        if isinstance(self.field, NumberField):
            # The slot that is open below is measured from its top, to keep its precision.
            origins[2] = min(np.nextafter(self.starts[3], -math.inf), MAX_MAGNITUDE)
        return origins

    def compute_lines(self, curve: Curve) -> tuple[Floats, Floats]:
        """Return the value of `curve` at each slot's origin, and its slope within the slot."""
        origins = self.origins
        origins[0] = math.nan
        slopes = np.zeros(len(origins))
        if isinstance(self.field, NumberField) and curve.knots:
            segment_slopes = np.diff(curve.values) / np.diff(curve.knots)
            segment_indexes = np.searchsorted(curve.knots, origins[1:], side="right")
            slopes[1:] = np.pad(segment_slopes, 1)[segment_indexes]
            slopes[1:] += np.where(segment_indexes == 0, *curve.outer_slopes)
            slopes[np.isin(origins, self.field.special)] = 0.0
        return curve.evaluate(self.field, origins), slopes


def build_slots(field: Field, curves: Sequence[Curve], unknown: Unknown) -> Slots:
    average = unknown == "average"
    if isinstance(field, CategoryField):
        starts, status = _build_level_slots(field, average)
    else:
        starts, status = _build_number_slots(field, curves, average)
    null = Status.AVERAGED_NULL if average else Status.UNSEEN_NULL
    return Slots(field, np.r_[math.nan, starts], np.r_[0 if field.nullable else null, status])


def _build_level_slots(field: CategoryField, average: bool) -> tuple[Floats, Ints]:
    starts = np.arange(NOT_A_LEVEL, len(field.levels), dtype=np.float64)
    unseen = Status.AVERAGED_LEVEL if average else Status.UNSEEN_LEVEL
    status = np.zeros(len(starts), np.intp)
    status[:2] = Status.NOT_A_LEVEL, Status.POOLED_LEVEL if field.pooled else unseen
    return starts, status


def _build_number_slots(
    field: NumberField, curves: Sequence[Curve], average: bool
) -> tuple[Floats, Ints]:
    lowest = -np.finfo(np.float64).max
    training_range = field.training_range or (None, None)
    floor, cap = field.constraints.floor, field.constraints.cap
    lower_bounds = [0.0, training_range[0], field.minimum, cap, *field.special]
    upper_bounds = [training_range[1], field.maximum, floor, *field.special]
    edges = set(
        [-math.inf, lowest, math.inf]
        + [knot for curve in curves for knot in curve.knots]
        + [x for x in lower_bounds if x is not None]
        + [math.nextafter(x, math.inf) for x in upper_bounds if x is not None]
    )
    starts = np.array(sorted(edges))
    status = np.zeros(len(starts), np.intp)
    if field.training_range is None and not any(curve.values or curve.slope for curve in curves):
        status[:] = Status.OUTSIDE_TRAINING_RANGE  # Training saw only codes and nulls.
    limits = (
        (training_range, Status.OUTSIDE_TRAINING_RANGE),
        ((field.minimum, field.maximum), Status.OUT_OF_RANGE),
    )
    for (low, high), limit_status in limits:
        if low is not None:
            status[starts < low] = limit_status
        if high is not None:
            status[starts > high] = limit_status
    is_clipped = (starts <= (-math.inf if floor is None else floor)) | (
        starts >= (math.inf if cap is None else cap)
    )
    status[is_clipped & (status == Status.OUTSIDE_TRAINING_RANGE)] = Status.OK
    status[np.isin(starts, field.special)] = Status.OK
    unseen = Status.AVERAGED_CODE if average else Status.UNSEEN_CODE
    status[np.isin(starts, field.unseen_special)] = unseen
    status[[0, -1]] = Status.NOT_A_NUMBER
    return starts, status
