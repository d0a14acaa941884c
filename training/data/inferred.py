"""Rows whose outcomes come from reject inference. They are fitted, and never evaluated."""

from collections.abc import Iterator

import numpy as np

from pdscore.scoring.errors import DataError
from pdscore.scoring.fields import CategoryField
from pdscore.scoring.target import Target
from pdscore.scoring.values import Bools
from pdscore.training.data.dataset import Dataset, Outcomes, create_generator
from pdscore.training.io.names import filter_matching_names, format_count, format_list
from pdscore.training.io.numbers import MISSING
from pdscore.training.io.table import Table
from pdscore.training.io.texts import is_opaque, parse_labels
from pdscore.training.settings import TIMING_ROLES, Settings

_TRUE_LABELS = ("1", "true", "t", "yes", "y")
_FALSE_LABELS = ("0", "false", "f", "no", "n", *MISSING)
_MIN_MARKED_FRACTION = 0.9


def read_fit_only_mask(table: Table, settings: Settings) -> Bools:
    """Return a mask of the rows that the column `settings.fit_only` marks, if it is set."""
    if not settings.fit_only:
        return np.zeros(len(table), bool)
    name = table.find(settings.fit_only, "--fit-only")
    if name == table.find(settings.target):
        raise DataError(f"--fit-only needs a column of its own, and {name} is the target.")
    labels = parse_labels(table, name).fill_null("")
    table.reject_cells(
        name,
        ~labels.is_in([*_TRUE_LABELS, *_FALSE_LABELS]).to_numpy(),
        "is not a flag",
        "--fit-only takes 1, true or yes for an inferred row, and 0, false, no or a blank for an "
        "observed one.",
    )
    return labels.is_in(_TRUE_LABELS).to_numpy()


def has_event_times(table: Table, settings: Settings) -> bool:
    """Return whether any row of `table` has a duration, an end date or a default date."""
    return any(
        not parse_labels(table, name).fill_null("").is_in(MISSING).all()
        for name in filter_matching_names(table.names, settings.get_columns(*TIMING_ROLES))
    )


def draw_event_times(defaults: Bools, observed: Outcomes, settings: Settings) -> Target:
    """Give each of `defaults` the event and month of a random `observed` loan with its outcome.

    Outcomes are those within the horizon, and no duration exceeds it.
    """
    horizon = settings.horizon_months or 0
    known_rows, known = observed.to_horizon(horizon)
    generator, donors = create_generator("event times", settings.seed), np.zeros(len(defaults), int)
    for is_default in np.unique(defaults):
        weights = known.loan_weights * (known.defaults == is_default)
        if not weights.any():
            raise DataError(
                f"The rows that {settings.fit_only} marks have no durations, and no observed loan "
                f"{'defaulted within' if is_default else 'survived'} {horizon} months to take "
                "them from. Give them durations, or change --horizon-months."
            )
        rows = defaults == is_default
        donors[rows] = generator.choice(known_rows, rows.sum(), p=weights / weights.sum())
    return observed.target.take(donors).censor(horizon)


def find_first_copies(table: Table, settings: Settings) -> Bools:
    """Return a mask with one row of each applicant, who may be entered once with each outcome."""
    outcome_columns = settings.get_columns("target", "weight", "id", *TIMING_ROLES)
    inputs = table.frame.drop(filter_matching_names(table.names, outcome_columns))
    comparable = [cells.name for cells in inputs if not is_opaque(cells)]
    return inputs[comparable].hash_rows().is_first_distinct().to_numpy()


def iter_fit_only_notes(training: Dataset, settings: Settings) -> Iterator[str]:
    """Yield a note on how the fit-only rows of `training` were used."""
    if not settings.fit_only:
        return
    outcomes = training.outcomes
    if outcomes.fit_only is None:
        yield f"{settings.fit_only} marks no row of the fit as for fitting only."
        return
    inferred = outcomes.take(np.flatnonzero(outcomes.fit_only))
    fraction = inferred.loan_weights.sum() / outcomes.loan_weights.sum()
    yield (
        f"{settings.fit_only} marks {format_count(len(inferred.defaults), 'row')} as for fitting "
        f"only: {fraction:.0%} of the training weight, with an inferred default rate of "
        f"{inferred.rate:.1%}. They are in every fit, and in the calibrator, which would otherwise "
        "undo the inference. Validation, checks and metrics use observed loans alone, so none "
        "tests the inference, and a field that matters only among the inferred needs --include."
    )


def iter_fit_only_cautions(training: Dataset) -> Iterator[str]:
    """Yield a caution for fields with a null or level that identifies the fit-only rows."""
    if (fit_only := training.outcomes.fit_only) is None:
        return
    names = []
    for field, coded in zip(training.fields, training.coded, strict=True):
        is_category = isinstance(field, CategoryField)
        states = np.nan_to_num(coded, nan=np.inf) if is_category else np.isnan(coded)
        if np.mean(~np.isin(states[fit_only], states[~fit_only])) >= _MIN_MARKED_FRACTION:
            names.append(field.name)
    if names:
        yield (
            f"In {format_list(names)}, the fit-only rows have a blank or a level that no observed "
            "loan has, which can absorb the whole inference. If a new application would not have "
            "that value, exclude the field."
        )
