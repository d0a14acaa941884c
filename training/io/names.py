"""Match column names, ignoring case, spaces and underscores."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Literal

from pdscore.scoring.errors import DataError

MAX_COLUMNS = 20_000
_MAX_LISTED_ITEMS = 12
_MAX_NORMALIZED_LENGTH = 500


@lru_cache(maxsize=MAX_COLUMNS)
def normalize_column_name(name: str) -> str:
    """Return the key by which `name` is compared with other names."""
    return re.sub(r"[\s_]+", "", normalize_unicode("NFKC", name).casefold())


def normalize_unicode(form: Literal["NFC", "NFKC"], text: str) -> str:
    """Normalize `text` unless it is long, because normalization can take quadratic time."""
    return unicodedata.normalize(form, text) if len(text) <= _MAX_NORMALIZED_LENGTH else text


def split_name(name: str) -> list[str]:
    """Split `name` into lower-case tokens: `maritalStatus2` gives marital and status."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def filter_matching_names(names: Sequence[str], requested: Iterable[str]) -> list[str]:
    """Return the `names` that match any of `requested`."""
    keys = set(map(normalize_column_name, requested))
    return [name for name in names if normalize_column_name(name) in keys]


def find_matching_column(names: Sequence[str], requested: str) -> str | None:
    if requested in names:
        return requested
    matches = filter_matching_names(names, [requested])
    if len(matches) > 1:
        raise DataError(
            f"{requested} could be any of the columns {format_list(matches)}. Rename one."
        )
    return matches[0] if matches else None


def find_column(names: Sequence[str], requested: str, role: str = "") -> str:
    """Return the match for `requested` in `names`. `role`, such as `--target`, is for the error."""
    column = find_matching_column(names, requested)
    if column is None:
        hint = (
            format_suggestion(requested, list(names)) or f" The columns are {format_list(names)}."
        )
        if "," in requested and filter_matching_names(names, requested.split(",")):
            hint = " Name each column separately, as in --exclude a --exclude b."
        raise DataError(f"There is no column {requested}{f' ({role})' if role else ''}.{hint}")
    return column


def build_column_names(header: Iterable[object]) -> list[str]:
    names = [
        normalize_unicode("NFC", "" if cell is None else str(cell).strip())
        or f"unnamed column {number}"
        for number, cell in enumerate(header, 1)
    ]
    if len(names) > MAX_COLUMNS:
        raise DataError(f"A table may have {MAX_COLUMNS:,} columns, and this has {len(names):,}.")
    if len(set(names)) < len(names):
        duplicates = [name for name, count in Counter(names).items() if count > 1]
        raise DataError(
            f"More than one column is named {format_list(duplicates)}. Rename them or, if the "
            "names are on another row, give --header-row."
        )
    if patterns := [name for name in names if name.startswith("^") and name.endswith("$")]:
        raise DataError(f"Rename {format_list(patterns)}: polars treats ^...$ as a regex.")
    return names


def format_suggestion(word: str, choices: list[str]) -> str:
    """Return a sentence that suggests the closest of `choices` to `word`, or "" if none is."""
    by_key = {choice.casefold(): choice for choice in choices if choice != word}
    matches = difflib.get_close_matches(word.casefold(), by_key, n=1)
    return f" Did you mean {by_key[matches[0]]}?" if matches else ""


def format_list(items: Sequence[str]) -> str:
    suffix = (
        f" and {len(items) - _MAX_LISTED_ITEMS:,} more" if len(items) > _MAX_LISTED_ITEMS else ""
    )
    return (
        ", ".join(
            item if len(item) <= 80 else f"{item[:77]}..." for item in items[:_MAX_LISTED_ITEMS]
        )
        + suffix
    )


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
