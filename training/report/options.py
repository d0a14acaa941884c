"""Checks the options of `validate` against the data that they apply to."""

from collections.abc import Mapping, Sequence

import numpy as np

from pdscore.scoring.errors import DataError, SettingsError
from pdscore.training.data.labels import read_labels
from pdscore.training.evaluation.sample import Sample
from pdscore.training.io.names import find_column, find_matching_column
from pdscore.training.settings import Settings


def filter_set_options(**options: object) -> dict[str, object]:
    return {name: value for name, value in options.items() if value}


def format_flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def validate_options(
    sample: Sample, settings: Settings, label_options: list[str], comparisons: list[str]
) -> None:
    """Raise if `label_options` or `comparisons` cannot be applied to `sample`."""
    loans = sample.loans
    if not loans.labelled and (options := [*label_options, *comparisons]):
        loans.table.find(settings.target, f"the outcome, which {format_flag(options[0])} needs")
        raise DataError(f"The target {settings.target} is blank in every row.")
    if comparisons and sample.is_training_data and not len(sample.rows):
        raise DataError(
            f"{format_flag(comparisons[0])} needs loans that the version was not trained on, "
            "and none of its training data is known to be held out."
        )
    # A recalibration's file is read with the caller's options; a training file with training's.
    if label_options and sample.is_training_data and not sample.version.provenance.recalibration:
        parsed_labels = read_labels(loans.table, settings, all_must_occur=False)
        expected_defaults = loans.outcomes.defaults
        if loans.outcomes.target.duration is not None:  # Durations may censor a labelled default.
            expected_defaults = read_labels(
                loans.table, sample.settings, all_must_occur=False
            ).defaults
        is_same = parsed_labels.resolved.all() and np.array_equal(
            parsed_labels.defaults, expected_defaults
        )
        training_settings, current_settings = (
            sample.version.provenance.settings,
            settings.model_dump(mode="json"),
        )
        date_options = set(label_options) - {"target", "bad", "good"}
        if not is_same or any(
            current_settings[name] != training_settings.get(name) for name in date_options
        ):
            raise SettingsError(
                "This is the training data, which is evaluated on the outcome that training used. "
                f"Omit {', '.join(map(format_flag, label_options))}, or give other loans."
            )


def validate_column_options(
    sample: Sample, weight: str | None, columns: Mapping[str, object]
) -> None:
    """Raise if `weight` or one of `columns` is missing, or `weight` would be ignored."""
    table, provenance = sample.loans.table, sample.version.provenance
    for option, column in columns.items():
        table.find(str(column), format_flag(option))
    if not weight:
        return
    name, training_weight = table.find(weight, "--weight"), provenance.settings.get("weight")
    is_training_weight = (
        bool(training_weight) and find_matching_column(table.names, str(training_weight)) == name
    )
    if sample.loans.sha256 == provenance.data_sha256 and not (
        provenance.recalibration or is_training_weight
    ):
        raise SettingsError(
            "This is the training data, which is evaluated with the weights that training used. "
            "Omit --weight, or give other loans."
        )


def select_audit_columns(
    sample: Sample | None,
    configured: Sequence[str],
    requested: Sequence[str],
    reference: Mapping[str, str | float | bool],
    notes: list[str],
) -> dict[str, str | None]:
    """Map the `configured` and `requested` columns to their groups in `reference`, or to None.

    Absent `configured` columns are named in `notes`.
    """
    has_rows = sample is not None and len(sample.rows) > 0
    if (requested or reference) and not has_rows:
        raise DataError("--audit needs loans that the version was not trained on.")
    columns = sample.loans.table.names if sample and has_rows else []
    if absent := [name for name in configured if not find_matching_column(columns, name)]:
        notes.append(f"The audit by {', '.join(absent)} needs new rows with those columns.")
    selected = (
        name for name in (*configured, *requested) if name in requested or name not in absent
    )
    references: dict[str, str | None] = dict.fromkeys(
        find_column(columns, name, "--audit") for name in selected
    )
    for name, value in reference.items():
        if (column := find_column(columns, name, "--reference")) not in references:
            raise SettingsError(
                f"--reference names {column}, which is not audited. Add --audit {column}."
            )
        references[column] = str(value)
    return references
