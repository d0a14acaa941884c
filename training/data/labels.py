"""Classify loans as defaulted, repaid or unresolved from the target column."""

from collections.abc import Collection
from dataclasses import dataclass

from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.values import Bools
from pdscore.training.io.names import (
    find_matching_column,
    format_count,
    format_list,
    format_suggestion,
)
from pdscore.training.io.numbers import MISSING
from pdscore.training.io.table import Table
from pdscore.training.io.texts import (
    normalize_label,
    normalize_label_loosely,
    parse_labels,
    parse_text,
)
from pdscore.training.io.vocabulary import (
    Vocabulary,
    is_closed_label,
    is_open_label,
    is_unbooked_label,
)
from pdscore.training.settings import Settings

_MAX_LABELS = 30


@dataclass(frozen=True)
class Labels:
    defaults: Bools
    resolved: Bools
    """The loans that either defaulted or were repaid."""
    notes: tuple[str, ...]
    is_open: Bools | None = None
    """The unresolved rows that may be running loans, as opposed to declined applications."""
    has_open_label: Bools | None = None
    """Those of them whose label says that the loan is running."""

    @property
    def is_unlabelled(self) -> Bools:
        """The unresolved rows that may be applications for which no loan was made."""
        if self.has_open_label is None:
            return ~self.resolved
        return ~(self.resolved | self.has_open_label)


class _TargetColumn:
    """The target column's normalized labels, with their counts in descending order."""

    def __init__(self, table: Table, name: str, declared_labels: set[str]) -> None:
        self.name, self._keys = name, parse_labels(table, name)
        key_counts = self._keys.drop_nulls().rename("").value_counts().rows()
        self.counts: dict[str, int] = {
            key: count
            for key, count in sorted(key_counts, key=lambda pair: (-pair[1], pair[0]))
            if key not in MISSING or key in declared_labels
        }
        first_rows = self._keys.arg_unique()
        first_labels = parse_text(table, name).gather(first_rows)
        self.display_labels = dict(zip(self._keys.gather(first_rows), first_labels, strict=True))

    def get_mask(self, keys: Collection[str]) -> Bools:
        return self._keys.is_in(list(keys)).fill_null(False).to_numpy()

    def format_counts(self, keys: Collection[str]) -> str:
        return format_list(
            [f"{self.display_labels[key]} ({n:,})" for key, n in self.counts.items() if key in keys]
        )

    def __str__(self) -> str:
        return f"The labels in {self.name} are {self.format_counts(self.counts)}."


def has_labels(table: Table, settings: Settings) -> bool:
    """Return whether `table` has the target column with at least one label."""
    name = find_matching_column(table.names, settings.target)
    declared_labels = {normalize_label(label) for label in (*settings.bad, *settings.good)}
    return name is not None and bool(_TargetColumn(table, name, declared_labels).counts)


def read_labels(table: Table, settings: Settings, *, all_must_occur: bool) -> Labels:
    """Classify each row of `table`. With `all_must_occur`, an absent declared label is an error."""
    bad, good = (
        {normalize_label(label) for label in labels} for labels in (settings.bad, settings.good)
    )
    prepaid = set(map(normalize_label, settings.prepaid))
    for flag, labels in (("--good", good), ("--prepaid", prepaid)):
        if overlap := bad & labels:
            raise SettingsError(f"{format_list(sorted(overlap))} cannot be both --bad and {flag}.")
    good, vocabulary = good and good | prepaid, Vocabulary(settings.vocabulary)
    target = _TargetColumn(table, table.find(settings.target, "--target"), bad | good | prepaid)
    counts = target.counts
    if not counts:
        raise DataError(f"The target {target.name} is blank in every row.")
    declared_labels = (*settings.bad, *settings.good, *settings.prepaid)
    absent = [label for label in declared_labels if normalize_label(label) not in counts]
    if absent and (all_must_occur or (bad and bad.isdisjoint(counts) and len(counts) > 1)):
        hint = format_suggestion(absent[0], [target.display_labels[key] for key in counts])
        raise DataError(f"No loan has the label {absent[0]}.{hint} {target}")
    bad = bad or _infer_bad_labels(target, good)
    others, notes = counts.keys() - bad - good, []
    for flag, labels in (("--bad", bad), ("--prepaid", prepaid), ("--good", good)):
        loose_labels = set(map(normalize_label_loosely, labels))
        typos = [key for key in others - prepaid if normalize_label_loosely(key) in loose_labels]
        hint = f"Correct it, or add it to {flag}."
        table.reject_cells(target.name, target.get_mask(typos), f"is nearly a {flag} label", hint)
    if good and others:
        count_text = format_count(sum(counts[key] for key in others), "unresolved loan")
        notes.append(f"Left out {count_text}: {target.format_counts(others)}.")
    elif not good:
        good = others
        # With durations, a running loan is censored rather than counted as repaid.
        are_all_known = settings.has_durations and all(
            is_open_label(key, vocabulary) or is_closed_label(key, vocabulary)
            for key in good - prepaid
        )
        if len(good - prepaid) > 1 and not are_all_known:
            raise DataError(
                f"{target} Several are not --bad, and a loan that is still running must not count "
                "as repaid. Give --good with each label that means repaid: loans with any other "
                "label are then left out."
            )
    if blank_count := len(table) - sum(counts.values()):
        notes.append(f"Left out {format_count(blank_count, 'loan')} with no label.")
    defaults, resolved = target.get_mask(bad), target.get_mask(bad | good)
    if not (settings.bad or settings.good) and 2 * defaults.sum() > resolved.sum():
        notes.append(
            f"Most loans are counted as defaults: {target.format_counts(bad)}. If that label means "
            "repaid, every PD is upside down: give --bad with the other label."
        )
    omitted = counts.keys() - bad - good
    is_open = target.get_mask([key for key in omitted if not is_unbooked_label(key, vocabulary)])
    # If no good label can mean that a loan is running, running loans have a blank label.
    if good and all(is_closed_label(key, vocabulary) for key in good):
        is_open = is_open | ~target.get_mask(counts)
    has_open_label = target.get_mask([key for key in omitted if is_open_label(key, vocabulary)])
    return Labels(defaults, resolved, tuple(notes), is_open, has_open_label)


def _infer_bad_labels(target: _TargetColumn, good: set[str]) -> set[str]:
    others = target.counts.keys() - good
    if good and len(others) == 1:
        return others
    for repaid, defaulted in (("0", "1"), ("false", "true")):
        if not good and others <= {repaid, defaulted}:
            return {defaulted}
    if len(others) > _MAX_LABELS:
        raise DataError(
            f"{target.name} has {len(target.counts):,} distinct values, too many for a "
            f"target. Check --target, or give --bad with each label that means default. {target}"
        )
    raise DataError(f"Give --bad with each label that means default. {target}")
