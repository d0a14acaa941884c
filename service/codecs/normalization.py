"""Normalizes equivalent serializations of a decision request to the same JSON."""

import json
from collections.abc import Collection
from typing import Any

from pdscore.scoring.pricing import PRICING_KEYS
from pdscore.service.codecs.applications import MAX_COLONS
from pdscore.service.limits import MAX_SINGLE_BYTES

_FLAGS = ("explain", "term_structure")


def normalize_application(text: bytes, optional_inputs: Collection[str]) -> bytes:
    """Return `text` without differences of whitespace, key order, escapes and number format.

    Optional keys that have their default value are removed. Text that is not JSON, or is too large
    to parse quickly, is returned unchanged.

    Args:
        text: The JSON of one application, which may be invalid.
        optional_inputs: The keys of `features` for which null is the same as absent.
    """
    if len(text) > MAX_SINGLE_BYTES or text.count(b":") > MAX_COLONS:
        return text
    try:
        application = json.loads(text, parse_float=_parse_number)
        if isinstance(application, dict):
            for flag in _FLAGS:
                if application.get(flag) is False:
                    del application[flag]
            _remove_nulls(application, ("application_id", *_FLAGS))
            _remove_nulls(application.get("pricing"), PRICING_KEYS)
            _remove_nulls(application.get("features"), optional_inputs)
        return json.dumps(application, sort_keys=True).encode()
    except (ValueError, RecursionError):
        return text


def _parse_number(literal: str) -> float | int:
    number = float(literal)
    return int(number) if number.is_integer() else number


def _remove_nulls(document: Any, keys: Collection[str]) -> None:
    if isinstance(document, dict):
        for key in [key for key, value in document.items() if value is None and key in keys]:
            del document[key]
