"""Generate notes on inferred column properties that the modeller should confirm."""

from collections.abc import Iterator

import numpy as np

from pdscore.scoring.fields import CategoryField, NumberField, normalize_level
from pdscore.scoring.stats.ranking import compute_auc
from pdscore.training.data import codes
from pdscore.training.data.dataset import Dataset
from pdscore.training.io.names import filter_matching_names, format_list, normalize_column_name
from pdscore.training.io.numbers import MISSING, is_numeric_text
from pdscore.training.io.texts import normalize_label_loosely
from pdscore.training.settings import Settings


def iter_field_notes(training: Dataset, settings: Settings) -> Iterator[str]:
    """Yield notes on the units and special codes of the numeric fields in `training`."""
    percentages: list[str] = []
    assumed: list[str] = []
    suspected: list[str] = []
    declared = filter_matching_names(
        [field.name for field in training.fields],
        [
            name
            for name, field_settings in settings.fields.items()
            if "special" in field_settings.model_fields_set
        ],
    )
    for field, values in zip(training.fields, training.coded, strict=True):
        if not isinstance(field, NumberField):
            continue
        if field.unit == "%":
            percentages.append(field.name)
        if field.name in declared:
            continue
        if field_codes := field.special or codes.find_suspected_codes(values):
            description = f"{field.name} ({', '.join(map(normalize_level, field_codes))})"
            (assumed if field.special else suspected).append(description)
    if percentages:
        yield f"In {format_list(percentages)}, a cell such as 12.5% is read, and is sent, as 12.5."
    if assumed:
        yield (
            "These values are read as special codes, each with an effect of its own: "
            f"{format_list(assumed)}. If they are amounts, set special = [] for the field in the "
            "config."
        )
    if suspected:
        yield (
            "These values look like special codes, but are read as amounts: "
            f"{format_list(suspected)}. "
            "If they encode states, list them under the field's `special` in the config."
        )


def iter_direction_notes(candidates: Dataset) -> Iterator[str]:
    """Yield a note for each `direction` that the data contradict, which could drop the field."""
    for field, values in zip(candidates.fields, candidates.coded, strict=True):
        if not isinstance(field, NumberField) or not field.direction:
            continue
        is_amount = np.isfinite(values) & ~np.isin(values, field.special)
        defaults = candidates.outcomes.defaults[is_amount]
        if not (minority_count := np.bincount(defaults, minlength=2).min()):
            continue
        excess_auc = compute_auc(values[is_amount], defaults, None) - 0.5
        opposing_auc = -excess_auc if field.direction == "increasing" else excess_auc
        if opposing_auc > max(0.05, 1 / np.sqrt(minority_count)):  # About three standard errors.
            yield (
                f"{field.name} is declared {field.direction}, but its default rate clearly goes "
                "the other way. `direction` says how PD moves as the number rises."
            )


def iter_unseen_rank_notes(training: Dataset, settings: Settings) -> Iterator[str]:
    """Yield a note for levels in `order` that are absent from `training`, and so have no effect."""
    if settings.unknown != "average":
        return
    orders = {
        normalize_column_name(name): field_settings.order
        for name, field_settings in settings.fields.items()
    }
    for field in training.fields:
        if isinstance(field, CategoryField):
            seen = set(map(normalize_level, field.levels))
            declared = orders.get(normalize_column_name(field.name), ())
            if unseen := [level for level in declared if normalize_level(level) not in seen]:
                yield (
                    f"No training row has {format_list(unseen)} in {field.name}. Such a level is "
                    "scored at the field’s average, whatever its position in the order."
                )


def iter_level_notes(name: str, levels: list[str], is_declared: bool) -> Iterator[str]:
    """Yield notes on `levels` that may be amounts, missing values or misspellings."""
    # Two terms such as "36 months" are levels; a hundred are likely amounts with a unit.
    is_high_cardinality = len(levels) > 20
    numeric_count = sum(
        is_numeric_text(x) or (is_high_cardinality and x[0].isdigit()) for x in levels
    )
    if not is_declared and 2 * numeric_count > len(levels):
        yield (
            f"{name} is a category, though most of its levels start with a number. If it is an "
            'amount, set type = "number" for it in the config, and take words out of its cells.'
        )
    seen: dict[str, str] = {}
    similar_pairs = []
    for level in levels:
        if level.lower() in MISSING and level.lower() != "none":
            yield f'"{level}" is a level of {name}. If it means missing, give --missing "{level}".'
        if (other := seen.setdefault(normalize_label_loosely(level), level)) != level:
            similar_pairs.append(f'"{other}" and "{level}"')
    if similar_pairs:
        pairs = format_list(similar_pairs)
        yield f"In {name}, these are separate levels: {pairs}. If they are one, merge them."
