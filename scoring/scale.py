"""Conversion of a PD to points and to a grade."""

import math
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
from pydantic import PositiveFloat, model_validator

from pdscore.scoring.values import Floats, Frozen, Ints


class Grade(Frozen):
    name: str
    max_pd: float
    """The highest PD of the grade: a PD on a boundary takes the better grade."""


MASTER_SCALE = tuple(
    Grade(name=name, max_pd=min(0.0025 * 2**step, 1.0)) for step, name in enumerate("ABCDEFGHIJ")
)


class Scale(Frozen):
    base_points: float = 600.0
    base_odds: PositiveFloat = 50.0
    points_to_double: PositiveFloat = 20.0
    grades: tuple[Grade, ...] = MASTER_SCALE

    @model_validator(mode="after")
    def _check_grades(self) -> Self:
        bounds = [0.0, *(grade.max_pd for grade in self.grades)]
        if bounds[-1] != 1 or any(low >= high for low, high in pairwise(bounds)):
            raise ValueError(
                f"grades' max_pd must increase from above 0 and end at 1: {bounds[1:]}"
            )
        names = [grade.name for grade in self.grades]
        if len(set(names)) < len(names):
            raise ValueError(f"grade names must be unique: {names}")
        return self

    @cached_property
    def _bounds(self) -> Floats:
        return np.array([grade.max_pd for grade in self.grades[:-1]])

    @property
    def points_per_log_odds(self) -> float:
        """The points lost as the log-odds of default rise by 1."""
        return self.points_to_double / math.log(2)

    def compute_points(self, log_odds: Floats) -> Floats:
        factor = self.points_per_log_odds
        return (self.base_points - factor * math.log(self.base_odds)) - factor * log_odds

    def find_grade_indices(self, pd: Floats) -> Ints:
        return self._bounds.searchsorted(pd)
