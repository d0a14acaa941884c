"""A model's provenance: its data, settings, split and training row hashes."""

from typing import Literal

from pydantic import JsonValue

from pdscore.scoring.values import Frozen


class Split(Frozen):
    method: Literal["stratified", "date", "group", "date and group", "none"]
    training_rows: int
    training_defaults: int
    held_out_rows: int
    held_out_defaults: int
    fit_only_rows: int = 0
    """Further rows of the fit, with inferred outcomes. The other counts are of observed loans."""


class Vintage(Frozen):
    """The loans of one month, quarter or year, training and held-out alike."""

    period: str
    loans: int
    defaults: int
    default_rate: float
    """Weighted, if the rows are."""
    held_out: int
    unresolved: int = 0
    """Loans of this period that were excluded because they have no outcome."""
    immature: bool = False
    """The period is among those that failed the maturity check."""


class Recalibration(Frozen):
    """How a version was made from its parent: log-odds = slope × the parent's + intercept."""

    parent: int
    parent_sha256: str
    source: Literal["file", "ledger"]
    slope: float
    intercept: float


FieldRole = Literal["field", "unused", "constant", "blank"]
"""A field of the model, a candidate that was not selected, or a column that never varied."""


class FieldCoverage(Frozen):
    """The unlabelled rows whose value in one column is outside that column's training range."""

    field: str
    role: FieldRole
    training_values: str
    outside_rows: int
    is_significant: bool
    """Whether they are more than a sample of the training population would have."""


class Coverage(Frozen):
    """How many unlabelled applicants lie outside the range of the training rows."""

    rows: int
    outside_rows: int
    """Outside on any of `fields`, other than those that were blank in training."""
    differing_rows: int
    """Outside on a field where that is significant."""
    fields: tuple[FieldCoverage, ...]


class Provenance(Frozen):
    trained_at: str
    data_name: str | None
    """The file's name without its directory; null for a frame."""
    data_sha256: str
    settings: dict[str, JsonValue]
    seed: int
    libraries: dict[str, str]
    default_definition: str
    horizon_months: int | None
    id_column: str | None
    split: Split
    components: int
    kept_out: dict[str, str]
    """Why each column that was never considered as a field was left out."""
    constants: dict[str, str | None] = {}
    """The value of each constant column in `kept_out`, and null for each empty one."""
    unlabelled: Coverage | None = None
    """Of the training table's rows with no outcome, if it had any."""
    notes: tuple[str, ...]
    vintages: tuple[Vintage, ...] = ()
    """Oldest first. Empty if the loans had no dates."""
    recalibration: Recalibration | None = None
    recalibrated_with_weights: bool = False
    """Whether the loans of `recalibration` had unequal weights."""


class RowHashes(Frozen):
    """A short hash of each row's fields, together with its values in some further columns."""

    columns: tuple[str, ...]
    modulus: int
    lookalike_share: float
    """The fraction of rows with a hash collision: about the false match rate of a new row."""
    packed: str


class RowRecord(Frozen):
    """Hashes that identify the rows of one fit, in any table with the model's fields."""

    salt: int
    hashes: tuple[RowHashes, ...]
    """Of the fields alone, and then with columns that distinguish more rows."""


class TrainedRows(Frozen):
    records: tuple[RowRecord, ...] = ()
    """One for training, and one for each recalibration since. Empty if the rows are unknown."""
