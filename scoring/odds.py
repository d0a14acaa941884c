"""Conversions between probabilities and log-odds."""

import math

import numpy as np
from numpy.typing import ArrayLike

from pdscore.scoring.values import Floats


def sigmoid(log_odds: ArrayLike) -> Floats:
    # exp overflows past 709. Clipping at -700 also keeps every PD above zero.
    result: Floats = 1.0 / (1.0 + np.exp(np.negative(np.maximum(log_odds, -700.0))))
    return result


def logit(pd: ArrayLike) -> Floats:
    """Return the log-odds of `pd`, which are infinite at 0 and 1."""
    with np.errstate(divide="ignore"):
        result: Floats = np.log(pd) - np.log1p(np.negative(pd))
    return result


def compute_base_rate_shift(sample_rate: float, rate: float) -> float:
    """Return the log-odds offset from an outcome-stratified `sample_rate` to `rate`."""
    return math.log(rate * (1 - sample_rate) / ((1 - rate) * sample_rate))
