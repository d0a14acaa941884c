"""Find the reason to exclude a column from the model, unless the settings allow it.

Identifiers, dates and free text do not generalise to new applicants, and how long a loan lasted
is unknown at application. `protected` detects the attributes that lending law commonly protects.
"""

import re

import numpy as np
import polars as pl

from pdscore.scoring.model import MAX_TERM_MONTHS
from pdscore.scoring.target import Target
from pdscore.scoring.values import Floats
from pdscore.training.data import protected
from pdscore.training.data.codes import is_code_name, is_quantity_name, normalize_name
from pdscore.training.data.vintages import parse_numeric_dates
from pdscore.training.io.dates import SERIAL_DAYS, is_date_like
from pdscore.training.io.vocabulary import BUILT_IN_VOCABULARY, Vocabulary

MAX_LEVELS = 10_000

EMPTY = "empty"
CONSTANT = "constant"
IDENTIFIER = "an identifier"
DATE = "a date"
FREE_TEXT = "free text"
UNNAMED = "has no name"
DURATION = "reveals how long the loan lasted"
AGE = "its name says age"
BIRTH = "its name says date of birth"

_ENTITY_NAMES = (
    "account|acct|app|applicant|application|borrower|client|contract|cust|customer|loan|member"
    "|person|record|row|user"
)
_ID_NAME_PATTERN = re.compile(
    rf"(({_ENTITY_NAMES}) ?)?(id|uuid|guid)|({_ENTITY_NAMES}) (no|nr|number|key|ref)"
)
_ID_TOKEN_PATTERN = re.compile(
    r"^id\b|\b(id|no|nr|nbr|num|number|key|ref|reference|index)$"
    rf"|\b({_ENTITY_NAMES}) (id|no|nr|nbr|num|number|key|ref)\b"
)
_ENTITY_PATTERN = re.compile(rf"(\w+ )?({_ENTITY_NAMES}|agreement|case|deal|facility)")
_ID_SUFFIX_PATTERN = re.compile(r"((?<!pa)(?<!val)(?<!liqu)id|no|nr|nbr|num|number|key|ref|code)$")
_MONEY_PATTERN = re.compile(
    r"\b(principal|exposure|ead|collateral|mortgage|savings|deposits?|equity|capital|cash|profit"
    r"|ebitda?|costs?|expenses?|liabilities|wages?)\b"
)
_DATE_NAME_PATTERN = re.compile(r"\b(date|dt|timestamp)\b|\b(on|at|d)$")
_MIN_DISTINCT_VALUES = 20
"""With fewer distinct values, uniqueness is no evidence of an identifier."""
_FIRST_MONTHS = np.arange(1, 19)


def find_reason_by_name(name: str, vocabulary: Vocabulary = BUILT_IN_VOCABULARY) -> str | None:
    if attribute := protected.find_attribute_by_name(name, vocabulary):
        return f"its name says {attribute}"
    if normalize_name(name) in ("unnamed", "unnamed column"):
        return UNNAMED
    if any(has_name_in(key, name, vocabulary) for key in ("duration", "loan_age", "end_date")):
        return DURATION
    return IDENTIFIER if is_identifier_name(name) else None


def has_name_in(key: str, name: str, vocabulary: Vocabulary) -> bool:
    """Return whether `name` has a term of the list `key`, and is about the row's own loan."""
    return vocabulary.has_term(key, name) and not vocabulary.has_term("not_this_loan", name)


def is_elapsed_time(name: str, values: Floats, vocabulary: Vocabulary) -> bool:
    """Return whether a column with a name such as `duration` holds observed months, not terms.

    Loans end in every month from the first, whereas most terms are multiples of 3.
    """
    if not vocabulary.has_term("duration_or_term", name):
        return False
    months = np.ceil(values[np.isfinite(values)])
    return bool(
        np.isin(_FIRST_MONTHS, months).mean() > 0.85
        and np.mean(months % 3 != 0) > 0.25
        and np.median(months) <= MAX_TERM_MONTHS
    )


def is_duration_copy(values: Floats, target: Target) -> bool:
    """Return whether `values` give the month of each default, in any unit or direction."""
    if target.duration is None:
        return False
    rows = target.defaults & np.isfinite(values)
    if rows.sum() < _MIN_DISTINCT_VALUES:
        return False
    with np.errstate(all="ignore"):  # A constant has no correlation.
        return bool(abs(np.corrcoef(values[rows], target.duration[rows])[0, 1]) > 0.95)


def is_identifier_name(name: str) -> bool:
    """Return whether `name` alone marks a column as an identifier, as `customer_no` does."""
    return bool(_ID_NAME_PATTERN.fullmatch(normalize_name(name)))


def find_reason_by_numbers(name: str, values: Floats, vocabulary: Vocabulary) -> str | None:
    values = values[np.isfinite(values)]
    unit = re.search(r"\b(?:(months?|mths)|days?)\b", normalize_name(name))
    if protected.is_age_in_years(
        name, values / (12 if unit[1] else 365) if unit else values, vocabulary
    ):
        return AGE
    if is_elapsed_time(name, values, vocabulary):
        return DURATION
    if (
        len(values) < _MIN_DISTINCT_VALUES
        or np.any(values[:100] % 1)
        or np.any(values != np.rint(values))
    ):
        return None
    if _are_dates(name, values):
        return DATE
    return IDENTIFIER if _are_identifiers(name, values) else None


def find_reason_by_levels(cells: pl.Series, vocabulary: Vocabulary) -> str | None:
    if cells.dtype in (pl.Date, pl.Datetime, pl.Time):
        return DATE
    counts = cells.cast(pl.String).drop_nulls().rename("level").value_counts()
    levels, row_counts = counts["level"], counts["count"]
    sample = levels.bottom_k(1_000)
    if is_date_like(sample):
        return DATE
    if len(levels) <= _MIN_DISTINCT_VALUES:
        attribute = protected.find_attribute_by_levels(cells.name, levels.to_list(), vocabulary)
        return f"its values say {attribute}" if attribute else None
    singleton_fraction = int((row_counts == 1).sum()) / cells.count()
    has_spaces = sample.str.strip_chars().str.contains(" ").sum() > len(sample) / 4
    is_long = sample.str.len_chars().sum() > 60 * len(sample)
    if (
        len(levels) > MAX_LEVELS
        or singleton_fraction > (0.3 if has_spaces else 0.5)
        or (has_spaces and is_long)
    ):
        return FREE_TEXT if has_spaces else IDENTIFIER
    return None


def is_protected(reason: str) -> bool:
    return reason.startswith(("its name says", "its values say"))


def may_be_sent(reason: str) -> bool:
    """Return whether a request may include a protected column that was excluded for `reason`.

    Applications often include age. Sex, race, religion, nationality and marital status are rejected
    under their common names, so that they are not accidentally stored with decisions.
    """
    attribute = reason.removeprefix("its name says ")
    return is_protected(reason) and attribute not in protected.NEVER_ACCEPTED


def _are_dates(name: str, values: Floats) -> bool:
    low, high = values.min(), values.max()
    if low >= 1900_01 and parse_numeric_dates(values) is not None:
        return True
    is_serial = SERIAL_DAYS[0] / 2 <= low and high <= SERIAL_DAYS[1]
    is_seconds = low > 3e8  # Seconds since 1970 passed that in 1979.
    return bool(_DATE_NAME_PATTERN.search(normalize_name(name)) and (is_serial or is_seconds))


def _are_identifiers(name: str, values: Floats) -> bool:
    """Return whether the integers `values` are identifiers rather than distinct amounts."""
    row_count, low, high = len(values), float(values.min()), float(values.max())
    if low < 0 or (high - low < row_count / 2 and low < 1_000):
        return False
    distinct_count, normalized = len(np.unique(values)), normalize_name(name)
    is_quantity = is_quantity_name(name) or bool(_MONEY_PATTERN.search(normalized))
    repeat_count = row_count - distinct_count
    if _ID_TOKEN_PATTERN.search(normalized) or (
        _ID_SUFFIX_PATTERN.search(normalized) and not is_quantity
    ):
        # A loan's number repeats where the table has a row for each month. So does a count, such
        # as `employee_number`, but most counts lie far below the largest.
        is_skewed = high - low > 10 * (np.median(values) - low) and low < 100
        is_count = (
            is_quantity or normalized.endswith("index") or (is_skewed and "id" not in normalized)
        )
        return repeat_count <= 0.2 * row_count or (
            distinct_count > 100 and not (is_count or is_code_name(name))
        )
    if row_count <= 2 * _MIN_DISTINCT_VALUES or repeat_count > 0.02 * row_count:
        return False
    if is_quantity:
        return not repeat_count and high - low < 4 * row_count
    # The expected repeats of a uniform distribution, which is the minimum for this range.
    expected_repeats = row_count**2 / (2 * (high - low + 1))
    avoids_repeats = expected_repeats > 8 and repeat_count < expected_repeats / 10
    is_sorted = np.all(np.diff(values) > 0) or np.all(np.diff(values) < 0)
    has_fixed_width = low >= 1e6 and len(f"{low:.0f}") == len(f"{high:.0f}")
    deciles = np.linspace(0, 1, 11)
    max_deviation = np.abs((np.quantile(values, deciles) - low) / (high - low) - deciles).max()
    is_uniform = max_deviation < 0.1 and (
        high >= 1e7 or (not repeat_count and _ENTITY_PATTERN.fullmatch(normalized))
    )
    return bool(avoids_repeats or is_sorted or has_fixed_width or is_uniform)
