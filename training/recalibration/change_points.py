"""Finds the period since which the ratio of observed to expected events has been stable."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, xlogy

from pdscore.scoring.values import Floats, Ints

MIN_CHANGE_RATIO = 1.1
_MIN_LATER_DEFAULTS = 50
_SIGNIFICANCE = 0.01


class EventSeries(NamedTuple):
    """Observed and expected events of loans or loan-months, and the periods to compare them by."""

    vintages: Ints
    periods: Ints
    observed: Floats
    expected: Floats


def find_last_change_point(series: Sequence[EventSeries]) -> int:
    """Return the first vintage from which no element of `series` has a change point.

    Loans from before a change point would bias the new PDs towards the old ones. Change points are
    found by binary segmentation, with a Poisson likelihood-ratio test at each period. The first
    element of `series` must be the defaults.
    """
    labels = np.unique(np.concatenate([np.r_[x.vintages, x.periods] for x in series]))
    # Series × (observed, expected) × vintages × periods.
    totals = np.zeros((len(series), 2, len(labels), len(labels)))
    for tables, events in zip(totals, series, strict=True):
        cells = labels.searchsorted(events.vintages), labels.searchsorted(events.periods)
        np.add.at(tables[0], cells, events.observed)
        np.add.at(tables[1], cells, events.expected)
    later_defaults = totals[0, 0].sum(axis=1)[::-1].cumsum()[::-1]
    start = 0
    while (split_count := len(labels) - start - 1) > 0:
        cumulative = totals[:, :, start:, start:].sum(axis=2).cumsum(axis=2).swapaxes(0, 1)
        before, total = cumulative[..., :-1], cumulative[..., -1:]
        after = total - before
        gain = 2 * (
            _compute_log_likelihood(before)
            + _compute_log_likelihood(after)
            - _compute_log_likelihood(total)
        )
        products = before * after[::-1]
        gain *= products.max(axis=0) >= MIN_CHANGE_RATIO * products.min(axis=0)
        gain *= later_defaults[start + 1 :] >= _MIN_LATER_DEFAULTS
        if chdtrc(1, max(gain.max(), 0)) > _SIGNIFICANCE / gain.size:
            break
        start += int(gain.argmax()) % split_count + 1
    return int(labels[start])


def _compute_log_likelihood(totals: Floats) -> Floats:
    """Return the Poisson log-likelihood of (observed, expected) `totals`, up to a constant."""
    observed, expected = totals
    result: Floats = xlogy(observed, observed / np.maximum(expected, 1e-300))
    return result
