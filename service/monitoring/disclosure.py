"""Quantize published means, so that differencing two cannot reveal an individual's PD."""

import math

PD_SUM_STEP = 0.1
"""The resolution of a published sum of PDs, in expected defaults."""


def quantize_mean_pd(pd_sum: float, count: float) -> float:
    """Return `pd_sum / count`, with `pd_sum` moved to the midpoint of its step. It is never 0."""
    step_index = math.floor(min(pd_sum, count - PD_SUM_STEP / 2) / PD_SUM_STEP)
    return (step_index + 0.5) * PD_SUM_STEP / count


def quantize_pd_change(pd_change: float, count: int) -> float:
    """Round a change in the mean of `count` PDs, so that their sum changes by whole steps."""
    return round(pd_change * count / PD_SUM_STEP) * PD_SUM_STEP / count
