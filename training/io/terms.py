"""Parse loan terms that are written as text."""

import re

import polars as pl

from pdscore.scoring.values import Floats
from pdscore.training.io.table import Table
from pdscore.training.io.texts import parse_text

_TERM_TEXT = re.compile(r"(\d+)(?:[.,]0+)?[ -]*(?:(y|yrs?|years?)|m[^\W\d]*)?\.?", re.IGNORECASE)


def parse_term(text: str) -> int:
    """Return the months in a term such as `36`, `36 months` or `3 years`; 0 if it is not one."""
    match = _TERM_TEXT.fullmatch(text.strip())
    return int(match[1]) * (12 if match[2] else 1) if match else 0


def parse_terms(table: Table, name: str) -> Floats:
    """Return `parse_term` of each cell in the column `name`."""
    text = parse_text(table, name).fill_null("")
    months = {term: parse_term(term) for term in text.unique()}
    return text.replace_strict(months, return_dtype=pl.Float64).to_numpy()
