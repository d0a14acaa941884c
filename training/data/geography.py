"""Detect fields that say where an applicant lives, which can be proxies for protected groups."""

from collections.abc import Iterator, Sequence

from pdscore.scoring.fields import CategoryField, Field
from pdscore.training.io.names import format_list
from pdscore.training.io.vocabulary import Vocabulary

_MIN_REGION_LEVELS, _MIN_REGION_FRACTION = 4, 0.75
"""Fewer matches could be coincidence: many abbreviations are also the codes of states."""
_MAX_STATUS_LEVELS = 10


def is_geographic(field: Field, vocabulary: Vocabulary) -> bool:
    """Return whether the name or the levels of `field` denote a location."""
    name, levels = field.name, field.levels if isinstance(field, CategoryField) else ()
    if not vocabulary.has_term("not_geography", name):
        name_words = vocabulary.remove_terms("not_protected", name)
        if vocabulary.has_term("geography", name_words) or (
            vocabulary.has_term("postcode", name_words)
            and not vocabulary.has_term("not_postcode", name)
        ):
            return True
    may_be_state = vocabulary.has_term("state_or_status", name)
    if may_be_state and len(levels) > _MAX_STATUS_LEVELS:
        return True
    match_count = sum(
        not any(map(str.isdigit, level)) and vocabulary.is_term("region_values", level)
        for level in levels
    )
    min_count = 2 if may_be_state else _MIN_REGION_LEVELS
    return match_count >= max(min_count, _MIN_REGION_FRACTION * len(levels))


def iter_geography_cautions(fields: Sequence[Field], vocabulary: Vocabulary) -> Iterator[str]:
    """Yield one caution that names the geographic fields among `fields`, if any."""
    if names := [field.name for field in fields if is_geographic(field, vocabulary)]:
        yield (
            f"It uses geography: {format_list(names)}. A location can be a proxy for race or "
            "national origin, and will be given to applicants as a reason for a decline. Check "
            "that this is lawful, or leave it out with --exclude."
        )
