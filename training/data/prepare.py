"""Split loans into training and held-out rows, then screen the columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pdscore.model_store.provenance import RowRecord
from pdscore.scoring.errors import DataError
from pdscore.scoring.fields import Field
from pdscore.scoring.values import Bools
from pdscore.training.data import kept_out
from pdscore.training.data.duplicates import group_duplicates
from pdscore.training.data.fingerprints import Hashes, build_row_record, hash_rows
from pdscore.training.data.inferred import find_first_copies
from pdscore.training.data.loans import Loans, read_loans
from pdscore.training.data.screening import ScreenedFields, screen_columns
from pdscore.training.data.split import hold_out
from pdscore.training.io.names import format_count
from pdscore.training.io.reading import Source
from pdscore.training.settings import Settings

_MIN_CLASS_ROWS = 10
"""The minimum number of training rows of each outcome: two for each fold."""
_MAX_TIEBREAKERS = 20
_DUPLICATES_HINT = (
    "to rebalance, give --resample instead of copying rows. If they are all different loans, set "
    "allow_leak = true in the config"
)


@dataclass(frozen=True)
class PreparedData:
    loans: Loans
    held_out_rows: Bools
    """A mask over `loans`, whose outcomes were all observed."""
    screened: ScreenedFields
    """Its training rows end with those of `loans.inferred`."""
    is_distinct: Bools
    """A mask of those training rows, without the copies of inferred applicants."""

    @property
    def tiebreakers(self) -> list[list[str]]:
        """The column sets that distinguish loans with equal field values: an id, and inputs."""
        reasons = self.screened.kept_out
        ids = [self.loans.id_column] if self.loans.id_column else []
        ids += [name for name, reason in reasons.items() if reason == kept_out.IDENTIFIER]
        inputs = [field.name for field in self.screened.training.fields][:_MAX_TIEBREAKERS]
        return [names for names in (ids[:1], inputs) if names]

    def drop_table(self) -> "PreparedData":
        """Return a copy with only the table's tiebreaker columns, to free memory."""
        names = list(dict.fromkeys(name for columns in self.tiebreakers for name in columns))

        def narrow_table(loans: Loans) -> Loans:
            table = replace(loans.table, frame=loans.table.frame[names])
            inferred = loans.inferred and narrow_table(loans.inferred)
            return replace(loans, table=table, inferred=inferred)

        return replace(self, loans=narrow_table(self.loans))

    def record_training_rows(self, fields: Sequence[Field]) -> RowRecord:
        """Return the hashes by which a model of `fields` recognises its training rows."""
        coded, inferred = self.screened.training.select(fields).coded, self.loans.inferred
        table = self.loans.table.filter(~self.held_out_rows)
        if inferred:
            table = table.append(inferred.table).filter(self.is_distinct)
            coded = coded.compress(self.is_distinct, axis=1)
        return build_row_record(coded, table, self.tiebreakers)


def split_and_screen(loans: Loans, settings: Settings) -> PreparedData:
    """Split and screen `loans`. If training rows have duplicates, split again by group."""
    prepared = _prepare_partitions(loans, settings)
    if settings.allow_leak or loans.from_counts:
        return prepared
    row_hashes = _hash_candidates(prepared)
    grouped = group_duplicates(loans, row_hashes, ~prepared.held_out_rows, _DUPLICATES_HINT)
    if grouped is None:
        return prepared
    del prepared  # Its coded values are as large as the table.
    return _prepare_partitions(grouped, settings)


def prepare(data: Source, settings: Settings) -> PreparedData:
    """Return the split that training makes of `data` under `settings`."""
    return split_and_screen(read_loans(data, settings), settings)


def _hash_candidates(prepared: PreparedData) -> Hashes:
    held_out, screened = prepared.held_out_rows, prepared.screened
    row_hashes = np.zeros(len(held_out), np.uint64)
    training = screened.training.drop_fit_only()
    for dataset, rows in ((training, ~held_out), (screened.held_out, held_out)):
        row_hashes[rows] = hash_rows(dataset.coded, row_hashes[rows])
    return row_hashes


def _prepare_partitions(loans: Loans, settings: Settings) -> PreparedData:
    defaults = loans.outcomes.defaults
    held_out = hold_out(loans.outcomes, settings.holdout, settings.seed)
    good_count, default_count = np.bincount(defaults[~held_out], minlength=2)
    if min(good_count, default_count) < _MIN_CLASS_ROWS:
        raise DataError(
            f"Too few loans to train on: the table has {defaults.sum():,} defaults in "
            f"{len(defaults):,} rows, which leaves {default_count:,} defaults and {good_count:,} "
            f"good loans for training. At least {_MIN_CLASS_ROWS} of each are needed."
        )
    loans = _drop_inferred_in_held_out_groups(loans, held_out, settings)
    is_distinct = np.ones(len(held_out), bool)
    if loans.inferred:
        is_distinct = np.r_[is_distinct, find_first_copies(loans.inferred.table, settings)]
    is_held_out = np.pad(held_out, (0, len(is_distinct) - len(held_out)))
    screened = screen_columns(
        loans.append_inferred(settings), is_held_out, settings, is_distinct=is_distinct
    )
    return PreparedData(loans, held_out, screened, is_distinct[~is_held_out])


def _drop_inferred_in_held_out_groups(loans: Loans, held_out: Bools, settings: Settings) -> Loans:
    """Drop the inferred rows of held-out borrowers, which would put them on both sides."""
    if not (loans.inferred and settings.group):
        return loans
    groups = loans.append_inferred(settings).outcomes.groups
    assert groups is not None
    observed_groups, inferred_groups = np.split(groups, [len(held_out)])
    rows = np.flatnonzero(~np.isin(inferred_groups, observed_groups[held_out]))
    if dropped_count := len(inferred_groups) - len(rows):
        note = f"Left out {format_count(dropped_count, 'fit-only row')} whose group is held out."
        inferred = loans.inferred.take(rows) if len(rows) else None
        return replace(loans.add_notes(note), inferred=inferred)
    return loans
