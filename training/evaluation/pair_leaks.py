"""Find pairs of number fields whose ratio or difference separates defaults from good loans."""

from dataclasses import dataclass

import numpy as np

from pdscore.scoring.values import Bools, Floats

_OPERATORS = {"/": np.divide, "−": np.subtract}
_MAX_ROW_PAIRS = 200
_MAX_CANDIDATES = 50
_MIN_CONCORDANCE = 0.7
"""Somers' D, or 2 × AUC − 1, on the sampled rows."""


@dataclass(frozen=True)
class FieldPair:
    """Two fields, by index, and the operator that combines them."""

    first_index: int
    second_index: int
    operator: str

    @np.errstate(all="ignore")
    def compute_values(self, coded: Floats) -> Floats:
        """Return the combined value for each loan in `coded`, which is fields × loans."""
        combine = _OPERATORS[self.operator]
        values: Floats = combine(coded[self.first_index], coded[self.second_index])
        return values


@np.errstate(all="ignore")
def find_candidate_pairs(coded: Floats, defaults: Bools) -> list[FieldPair]:
    """Return the pairs that rank a sample of the loans best, strongest first.

    Each sampled default is compared with one good loan, which estimates an AUC without a sort.
    `coded` is fields × loans, with the loans in random order.
    """
    default_rows, good_rows = np.flatnonzero(defaults), np.flatnonzero(~defaults)
    default_values = coded.take(np.resize(default_rows, _MAX_ROW_PAIRS), axis=1)
    good_values = coded.take(np.resize(good_rows, _MAX_ROW_PAIRS), axis=1)
    candidates = []
    for operator, combine in _OPERATORS.items():
        for index in range(1, len(coded)):
            of_defaults = combine(default_values[index], default_values[:index])
            of_goods = combine(good_values[index], good_values[:index])
            balance = (of_defaults > of_goods).sum(axis=1) - (of_defaults < of_goods).sum(axis=1)
            concordance = np.abs(balance) / _MAX_ROW_PAIRS
            if concordance[best := int(concordance.argmax())] >= _MIN_CONCORDANCE:
                candidates.append((concordance[best], FieldPair(index, best, operator)))
    candidates.sort(key=lambda candidate: -candidate[0])
    return [pair for _, pair in candidates[:_MAX_CANDIDATES]]
