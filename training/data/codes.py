"""Detect numbers that are not amounts: category codes, and special codes among amounts.

A curve over industry codes would interpolate 4711 between 4520 and 4730, and tell an applicant that
their industry is too high. Counts and scores are also integers, and must stay numeric.
"""

import re

import numpy as np
import scipy  # Loads `special` lazily; batch scoring never uses it.

from pdscore.scoring.fields import MAX_SPECIAL_CODES, normalize_level
from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.training.io.names import split_name

BY_NAME = "the name"
BY_FREQUENCIES = "uneven frequencies"
BY_DEFAULT_RATES = "a zigzag default rate"

_QUANTITY_PATTERN = re.compile(
    r"\b((num|number|nb|no|nr|n)(?= )|count|cnt|qty|times|total|sum|avg|mean|max|min|amount|amt"
    r"|balance|bal|income|inc|salary|revenue|turnover|sales|assets|debt|limit|value|price|cents"
    r"|ratio|rate|pct|percent|score|fico|rating|grade|band|bucket|decile|rank|tier|level|age"
    r"|days?|weeks?|months?|mths?|years?|yrs?|term|tenure|duration|length|size|pay|paid|payments?"
    r"|late|delinq\w*|arrears|dpd|overdue|inq\w*|enq\w*|depend[ae]nts|children|kids"
    r"|derog\w*|bankruptc\w+|liens|acc|accts|accounts|cards|loans|lines|trades"
    r"|median|population|gdp|distance|unemployment)\b"
)
_MEASURE_PATTERN = re.compile(
    r"^(num|number|nb|no|n|count|days|months|mths|years|yrs|time|tenure) "
    r"|\b(in|at|with|to|per|by|since|from) "
)
"""Matches quantities such as `num_products` and `years_in_industry`, whatever the last token."""
_CODE_PATTERN = re.compile(
    r"^(code|type|kind|category|purpose) of |(code|\b(cd|cat|type|kind|category|purpose|industry"
    r"|sector|sic|naics|nace|mcc|occupation|profession|branch|store|dealer|merchant|agent|broker"
    r"|supplier|manufacturer|region|state|province|county|district|city|country|channel|product"
    r"|method|reason|zip|postal|plz|employer|territory|zone|municipality|msa|cbsa|fips|make|brand"
    r"|currency|segment|legal form))( ?(id|no|nr|num|number|key|group|grp|class|digits?|d|l))?$"
)
_EXPLICIT_CODE_PATTERN = re.compile(r"(code|\b(cd|type|no|nr|num|number|key))$")
_LOW_CARDINALITY_CODE_PATTERN = re.compile(
    r"\b(status|class|occupancy|group|source|job|employment|education|housing|home|ownership"
    r"|property|residence|marriage|marital|sex|gender|race|ethnicity|religion)$"
)
_SENTINEL_PATTERN = re.compile(r"-?9+[6-9]")
_LOW_CARDINALITY = 12
_MAX_TESTED_VALUES = 300
_MAX_CODES_PER_TAIL = 10
_MIN_CORE_VALUES = 5
_MIN_CODE_COUNT = 5
_MIN_CODE_FRACTION = 0.005
_NEAR_GAP, _FAR_GAP = 1 / 3, 6
"""Distances from a column's other values, as multiples of their range."""


def normalize_name(name: str) -> str:
    """Return `name` as lower-case tokens: `loanAmount_2` becomes "loan amount"."""
    return " ".join(split_name(name))


def is_quantity_name(name: str) -> bool:
    normalized = normalize_name(name)
    return bool(_QUANTITY_PATTERN.search(normalized) or _MEASURE_PATTERN.search(normalized))


def is_code_name(name: str) -> bool:
    normalized = normalize_name(name)
    return bool(_CODE_PATTERN.search(normalized)) and not _MEASURE_PATTERN.search(normalized)


def find_category_evidence(name: str, values: Floats, defaults: Bools) -> str | None:
    """Return the evidence that `values` are category codes, or None if they resemble amounts."""
    has_code_name, is_finite = is_code_name(name), np.isfinite(values)
    if (is_quantity_name(name) and not has_code_name) or not _are_nonnegative_integers(
        values := values[is_finite]
    ):
        return None
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 3:  # With two values, a number and a category give the same model.
        return None
    # `sales_region` has small codes, where `avg_income_region` is an amount.
    if (
        is_quantity_name(name)
        and distinct[-1] > 100
        and not _EXPLICIT_CODE_PATTERN.search(normalize_name(name))
    ):
        return None
    if has_code_name or (
        _LOW_CARDINALITY_CODE_PATTERN.search(normalize_name(name))
        and len(distinct) <= _LOW_CARDINALITY
    ):
        return BY_NAME
    if _is_small_range(distinct) and _has_uneven_frequencies(distinct, counts):
        return BY_FREQUENCIES
    if len(distinct) <= _MAX_TESTED_VALUES and not _has_decaying_counts(distinct, counts):
        default_counts = np.bincount(
            distinct.searchsorted(values[defaults[is_finite]]), minlength=len(distinct)
        )
        return BY_DEFAULT_RATES if _has_irregular_rates(counts, default_counts) else None
    return None


def could_be_codes(name: str, values: Floats) -> bool:
    """Return whether `values` span a small integer range and `name` denotes no quantity."""
    if is_quantity_name(name) or not _are_nonnegative_integers(
        values := values[np.isfinite(values)]
    ):
        return False
    return _is_small_range(np.unique(values))


@np.errstate(over="ignore")
def find_suspected_codes(values: Floats) -> list[float]:
    """Return the repeated integers in `values` that are outliers, such as -9 or 999."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    is_repeated = (distinct % 1 == 0) & (counts > 1)
    is_code = np.zeros(len(distinct), bool)
    for has_sign in (distinct < 0, distinct > 0):
        if has_sign.sum() <= min(5, (~has_sign).sum() / 2) and is_repeated[has_sign].all():
            is_code |= has_sign
    is_sentinel = is_repeated.copy()
    is_sentinel[is_sentinel] = [
        bool(_SENTINEL_PATTERN.fullmatch(normalize_level(x))) for x in distinct[is_sentinel]
    ]
    if len(amounts := distinct[~is_sentinel & ~is_code]):
        is_outlier = (distinct > max(1.5 * amounts.max(), 0)) | (
            distinct < min(1.5 * amounts.min(), 0)
        )
        is_spike = counts > max(20 * np.median(counts), 0.005 * counts.sum())
        is_code |= is_sentinel & (is_outlier | (is_spike & (distinct > amounts.max())))
    indices = np.flatnonzero(~is_code)
    if len(indices) > _LOW_CARDINALITY:
        for end, others in ((indices[0], indices[1:]), (indices[-1], indices[:-1])):
            gap = np.abs(distinct[others] - distinct[end]).min()
            is_common = is_repeated[end] and counts[end] > 0.005 * counts.sum()
            is_code[end] = is_common and gap > np.ptp(distinct[others]) / 2
    suspects: list[float] = distinct[is_code | _find_isolated_codes(distinct, counts)].tolist()
    return suspects


def find_evident_codes(values: Floats) -> tuple[float, ...]:
    """Return the suspected codes that cannot be amounts: -9 among scores, or 999 among ages."""
    # A code is an extreme that is an integer or is repeated. This avoids sorting most columns.
    ends = (np.fmin.reduce(values), np.fmax.reduce(values))
    if not any(end == np.rint(end) or np.sum(values == end) >= _MIN_CODE_COUNT for end in ends):
        return ()
    if not (suspects := find_suspected_codes(values)):
        return ()
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    evident = set(distinct[_find_isolated_codes(distinct, counts)].tolist())
    amounts = distinct[~np.isin(distinct, suspects)]
    # A count of months late, or a change in a count, can validly include -1 and -2.
    if len(amounts) > _LOW_CARDINALITY and not {-1, -2} <= set(suspects):
        low, high = amounts[0], amounts[-1]
        evident.update(
            code
            for code in suspects
            if code < 0 <= low
            or high <= 0 < code
            or (
                _SENTINEL_PATTERN.fullmatch(normalize_level(code))
                and max(code - high, low - code) > high - low
            )
        )
    return tuple(sorted(evident)[:MAX_SPECIAL_CODES])


@np.errstate(over="ignore", invalid="ignore")
def _find_isolated_codes(distinct: Floats, counts: Ints) -> Bools:
    """Mask the repeated values in the sorted array `distinct` that lie far outside the rest.

    The range of the rest contains a cap, since values run up to it. A round value may be a
    product's amount or term, so it must be farther out, and is never a code among amounts.
    """
    if len(distinct) <= _MIN_CORE_VALUES or len(core := _find_core(distinct)) < _MIN_CORE_VALUES:
        return np.zeros(len(distinct), bool)
    gaps = np.maximum(distinct - core[-1], core[0] - distinct) / np.ptp(core)
    is_round = (distinct % 10 == 0) | ((distinct % 12 == 0) & (np.abs(distinct) <= 480))
    is_integer = distinct % 1 == 0
    is_common = counts >= _MIN_CODE_FRACTION * counts.sum()
    is_far = (gaps > _FAR_GAP) & (is_integer | is_common)
    is_near = (
        (gaps > _NEAR_GAP) & is_integer & is_common & ~is_round & (len(core) > _LOW_CARDINALITY)
    )
    has_step = any(np.mean(core % step == 0) > 0.8 for step in (3, 5))
    may_be_amount = is_round & (has_step or np.abs(core).max() >= 1_000)
    is_code: Bools = (is_far | is_near) & ~may_be_amount & (counts >= _MIN_CODE_COUNT)
    return is_code


def _find_core(distinct: Floats) -> Floats:
    """Return the middle of the sorted array `distinct`, extended each way up to a wide gap."""
    start = min(_MAX_CODES_PER_TAIL, len(distinct) // 4)
    end = len(distinct) - 1 - start
    while True:
        max_gap = max(
            _NEAR_GAP * (distinct[end] - distinct[start]), distinct[start + 1] - distinct[start]
        )
        if start > 0 and distinct[start] - distinct[start - 1] <= max_gap:
            start -= 1
        elif end + 1 < len(distinct) and distinct[end + 1] - distinct[end] <= max_gap:
            end += 1
        else:
            return distinct[start : end + 1]


def _are_nonnegative_integers(values: Floats) -> bool:
    """Check the first 100 `values` first, which rejects most amounts early."""
    return all(
        np.all((subset == np.rint(subset)) & (subset >= 0)) for subset in (values[:100], values)
    )


def _is_small_range(distinct: Floats) -> bool:
    return 2 < len(distinct) <= _LOW_CARDINALITY and bool(np.ptp(distinct) <= _LOW_CARDINALITY)


def _has_uneven_frequencies(distinct: Floats, counts: Ints) -> bool:
    """Return whether a value is significantly rarer than both a smaller and a larger value.

    A count's frequencies are unimodal, unless the mode is 0 and the last value is a cap.
    """
    if distinct[0] == 0 and counts.argmax() == 0:
        return False
    envelope = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    is_significant = envelope - counts > 4 * np.sqrt(envelope + counts)
    return bool(np.any(is_significant & (envelope > 1.5 * counts)))


def _has_decaying_counts(distinct: Floats, counts: Ints) -> bool:
    """Return whether values are small with a decaying tail, like counts of enquiries."""
    return bool(distinct[-1] <= 2 * _LOW_CARDINALITY and counts[-1] < counts.max() / 2)


def _has_irregular_rates(counts: Ints, default_counts: Ints) -> bool:
    """Return whether default rates differ significantly, with no correlation between neighbours."""
    rate = default_counts.sum() / counts.sum()
    is_large = counts * min(rate, 1 - rate) >= 2
    counts, rates = counts[is_large], default_counts[is_large] / counts[is_large]
    if len(counts) < 4 or not 0 < rate < 1:
        return False
    variances = rate * (1 - rate) / counts
    deviations = (rates - rate) ** 2 / variances
    steps = np.diff(rates) / np.sqrt(variances[1:] + variances[:-1])
    reversal_count = np.count_nonzero(np.diff(np.sign(steps[np.abs(steps) > 2.5])))
    # One outlier among many amounts, such as a cap or an undeclared code, causes two large steps.
    squares = np.sort(steps**2)[: -2 if len(counts) > 8 else None]
    # Neighbouring steps share a value, which raises the variance of their sum by half.
    is_significant = scipy.special.chdtrc(len(squares) / 1.5, squares.sum() / 1.5) < 1e-5
    return bool(
        reversal_count >= 2
        and is_significant
        and np.mean(steps**2) - 1 > 0.5 * (deviations.mean() - 1)
    )
