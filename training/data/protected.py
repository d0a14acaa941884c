"""Detect attributes that lending law commonly protects, from a column's name or values."""

import re
from collections.abc import Collection

import numpy as np

from pdscore.scoring.values import Floats
from pdscore.training.io.vocabulary import BUILT_IN_VOCABULARY, Vocabulary, normalize_text

AGE = "age"
NEVER_ACCEPTED = ("sex", "race", "religion", "nationality", "marital status")
"""Attributes that a request may not carry under their usual names."""

_NAME_LISTS = {
    attribute: attribute.replace(" ", "_")
    for attribute in (
        *NEVER_ACCEPTED,
        "place of birth",
        "date of birth",
        "ethnicity",
        "sexual orientation",
        "disability",
        "pregnancy",
        "public assistance",
        "postcode",
    )
} | {"a protected attribute": "other_protected"}
_LEVEL_LISTS = {
    "sex": ("male_values", "female_values"),
    "race": ("race_values", "other_race_values"),
    "religion": ("religion_values", "religion_values"),
    "marital status": ("married_values", "unmarried_values"),
}
_LEVEL_SEPARATOR = re.compile(r"[/:;,()]| or ")


def find_attribute_by_name(name: str, vocabulary: Vocabulary) -> str | None:
    """Return the protected attribute that the column name `name` denotes, if any."""
    normalized = vocabulary.remove_terms("not_protected", name)
    for attribute, key in _NAME_LISTS.items():
        if vocabulary.has_term(key, normalized) and not (
            key == "postcode" and vocabulary.has_term("not_postcode", normalized)
        ):
            return attribute
    if not vocabulary.has_term("age", normalized):
        return None
    for key in ("age", "person", "age_qualifiers"):
        normalized = vocabulary.remove_terms(key, normalized)
    return None if normalized else AGE


def find_attribute_by_levels(
    name: str, levels: Collection[str], vocabulary: Vocabulary
) -> str | None:
    """Return the protected attribute of which `levels` are values, if any."""
    if _are_sex_codes(levels, vocabulary) and not vocabulary.has_term("not_sex_codes", name):
        return "sex"
    for attribute, keys in _LEVEL_LISTS.items():
        # Marital statuses are often phrases. "Men's clothing" must not count as a sex.
        matches = vocabulary.has_term if attribute == "marital status" else vocabulary.is_term
        first_levels, second_levels = (
            {
                normalize_text(level)
                for level in levels
                if any(matches(key, token) for token in _LEVEL_SEPARATOR.split(level))
            }
            for key in keys
        )
        if first_levels and second_levels and len(first_levels | second_levels) > 1:
            return attribute
    return None


def is_age_in_years(
    name: str, values: Floats, vocabulary: Vocabulary = BUILT_IN_VOCABULARY
) -> bool:
    """Return whether `name` denotes a person's age and `values` are adults' ages in years."""
    normalized = vocabulary.remove_terms("not_protected", name)
    if not vocabulary.has_term("age", normalized) or not len(values := values[np.isfinite(values)]):
        return False
    age, person = (vocabulary.get_pattern(key).pattern for key in ("age", "person"))
    if vocabulary.has_term("age_subjects", normalized) and not re.search(
        f"{person} {age}", normalized
    ):
        return False
    low, median, high = np.quantile(values, [0.05, 0.5, 0.95])
    if find_attribute_by_name(name, vocabulary) == AGE:  # Codes such as 0 or 999 may be frequent.
        return bool(16 <= median <= 100)
    return bool(low >= 16 and 20 <= median <= 75 and high <= 100)


def _are_sex_codes(levels: Collection[str], vocabulary: Vocabulary) -> bool:
    codes = {
        level.strip().casefold()
        for level in levels
        if normalize_text(level) and not vocabulary.is_term("unknown_values", level)
    }
    if len(codes) != 2 or any(character.isdigit() for character in "".join(codes)):
        return False
    return any(
        vocabulary.is_term("sex_codes", " ".join(sorted(codes, reverse=reverse)))
        for reverse in (False, True)
    )
