"""Hashes that identify a version's training file, and its training rows in any table.

A row is hashed by the values of the model's fields, so row order, file format and other columns do
not matter. Hashes are truncated: long enough to match a row, too short to recover its values.
"""

import base64
import hashlib
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from pdscore.model_store.provenance import RowHashes, RowRecord, TrainedRows
from pdscore.scoring.values import Bools, Floats
from pdscore.training.data.dataset import create_generator
from pdscore.training.io.names import find_matching_column
from pdscore.training.io.numbers import convert_to_numbers
from pdscore.training.io.parquet import list_parquet_files
from pdscore.training.io.table import Table
from pdscore.training.io.texts import is_text, parse_text

Hashes = NDArray[np.uint64]

_FALSE_MATCH_ODDS = 2**20
"""The inverse probability that a row with new values matches a training row."""
_MAX_COLLISION_RATE = 0.5
"""Above this fraction of rows with identical values, a match does not identify a row."""
_PERMUTATION_COUNT = 4


def hash_files(path: Path) -> str:
    """Return the SHA-256 of the file `path`, or of a directory's Parquet files in order."""
    digest = hashlib.sha256()
    for file_path in list_parquet_files(path) if path.is_dir() else [path]:
        with file_path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def hash_frame(frame: pl.DataFrame) -> str:
    """Return a SHA-256 of the names and values in `frame`, stable across libraries and releases."""
    digest = hashlib.sha256()
    for cells in frame:
        digest.update(f"{cells.name}\0".encode())
        if cells.dtype.is_numeric():
            numbers = cells.cast(pl.Float64).to_numpy()
            digest.update(np.where(np.isnan(numbers), np.nan, numbers).astype("<f8").data)
        elif cells.dtype in (pl.Date, pl.Datetime):
            digest.update(cells.dt.epoch("us").fill_null(0).to_numpy().astype("<i8").data)
        elif is_text(cells) or cells.dtype == pl.Boolean:
            digest.update(cells.cast(pl.String).fill_null("").str.join("\0").item().encode())
    return digest.hexdigest()


def hash_rows(columns: Iterable[Floats], start: Hashes) -> Hashes:
    """Mix columns of numbers into one 64-bit hash for each row, with SplitMix64's finalizer."""
    hashes = start.copy()
    for values in columns:
        hashes += np.where(np.isnan(values), np.nan, values + 0.0).view(np.uint64)
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            hashes ^= hashes >> shift
            hashes *= np.uint64(multiplier)
        hashes ^= hashes >> 31
    return hashes


def build_row_record(
    coded: Floats, table: Table | None = None, tiebreakers: Sequence[Sequence[str]] = ()
) -> RowRecord:
    """Return a record of the training rows in `coded`, of shape (fields, rows).

    With few or coarse fields, different loans collide. Each of `tiebreakers` lists columns of
    `table`, such as the loan id, that are then hashed too to distinguish them.
    """
    salt = int.from_bytes(hashlib.sha256(np.ascontiguousarray(coded).data).digest()[:6])
    field_hashes = _hash_fields(coded, salt)
    levels = [_pack_hashes(field_hashes, ())]
    if table is not None and levels[0].lookalike_share:
        finer = [
            _pack_hashes(hash_columns(field_hashes, table, names), names) for names in tiebreakers
        ]
        improved = [level for level in finer if level.lookalike_share < levels[0].lookalike_share]
        levels += sorted(improved, key=lambda level: -level.lookalike_share)
    return RowRecord(salt=salt, hashes=tuple(levels))


def recognise_rows(trained: TrainedRows, coded: Floats, table: Table | None = None) -> Bools | None:
    """Return a mask of the rows that match `trained`, or None if that cannot be determined.

    `coded` has shape (the version's fields, rows of `table`). A row that collides with a training
    row counts as one. The result is None for a format 1 version, or if most loans collide and
    `table` has no tiebreaker columns.
    """
    is_training_row = np.zeros(coded.shape[1], bool)
    for record in trained.records:
        matches, collision_rate = _match_record(record, coded, table)
        if collision_rate > _MAX_COLLISION_RATE and matches.any():
            return None
        is_training_row |= matches
    return is_training_row if trained.records else None


def exceeds_collision_rate(
    seen: Bools, trained: TrainedRows, coded: Floats, table: Table | None = None
) -> bool:
    """Return whether significantly more rows are `seen` than collisions alone would explain."""
    collision_rate = sum(_match_record(record, coded, table)[1] for record in trained.records)
    expected_count = collision_rate * len(seen)
    margin = 0.01 * len(seen) + max(0.3 * expected_count, 4 * expected_count**0.5)
    return bool(seen.sum() > expected_count + margin)


def _match_record(record: RowRecord, coded: Floats, table: Table | None) -> tuple[Bools, float]:
    """Return the rows that match the finest reliable hashes in `record`, and the collision rate."""
    field_hashes = _hash_fields(coded, record.salt)
    best, *finer = record.hashes
    matches = same_fields = _contains_hashes(best, field_hashes)
    if table is None or not matches.any():
        return matches, best.lookalike_share
    for candidate in finer:
        names = [
            name
            for column in candidate.columns
            if (name := find_matching_column(table.names, column))
        ]
        if len(names) < len(candidate.columns):
            continue
        columns = [_encode_for_hashing(table, name) for name in names]
        confirmed = same_fields & _contains_hashes(candidate, hash_rows(columns, field_hashes))
        if len(columns) == 1 and _is_renumbered(candidate, field_hashes, columns[0], confirmed):
            continue
        # Far more collisions than expected mean that a column has changed, as row numbers do.
        expected_count = best.lookalike_share * np.sum(~confirmed)
        if np.sum(matches & ~confirmed) <= 1.5 * expected_count + 4 * np.sqrt(expected_count):
            best, matches = candidate, confirmed
        else:
            matches = matches | confirmed
    return matches, best.lookalike_share


def _is_renumbered(stored: RowHashes, field_hashes: Hashes, ids: Floats, confirmed: Bools) -> bool:
    """Return whether `ids` match no more training rows than random permutations of them do.

    Row numbers that restart in each extract occasionally match a colliding row.
    """
    shuffled = (
        create_generator("ids", trial).permutation(ids) for trial in range(_PERMUTATION_COUNT)
    )
    expected_count = np.mean(
        [
            _contains_hashes(stored, hash_rows([permuted], field_hashes)).sum()
            for permuted in shuffled
        ]
    )
    false_matches = 1 + 3 * len(ids) / _FALSE_MATCH_ODDS
    return bool(
        expected_count >= false_matches
        and confirmed.sum() < expected_count + 5 * np.sqrt(expected_count)
    )


def _hash_fields(coded: Floats, salt: int) -> Hashes:
    return hash_rows(map(_round_to_float32, coded), np.full(coded.shape[1], salt, np.uint64))


def hash_columns(hashes: Hashes, table: Table, names: Sequence[str]) -> Hashes:
    """Mix the columns `names` of `table`, of any type, into `hashes`."""
    return hash_rows((_encode_for_hashing(table, name) for name in names), hashes)


def _round_to_float32(values: Floats) -> Floats:
    """Round `values` so that a float32 or spreadsheet copy has the same hash."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32).astype(np.float64)


def _encode_for_hashing(table: Table, name: str) -> Floats:
    """Return the column `name` as floats: text as CRC-32, and integers exact for adjacent ids."""
    values = convert_to_numbers(table, name).values
    values = np.where(values == np.rint(values), values, _round_to_float32(values))
    if len(text_rows := np.flatnonzero(np.isinf(values))):
        texts = parse_text(table, name).gather(text_rows).fill_null("").str.to_lowercase()
        values[text_rows] = [zlib.crc32(text.encode()) for text in texts]
    return values


def _pack_hashes(hashes: Hashes, columns: Sequence[str]) -> RowHashes:
    """Sort, delta-encode and compress `hashes` to about 3 bytes each. Sorting hides row order."""
    distinct, counts = np.unique(hashes, return_counts=True)
    modulus = max(len(distinct), 1) * _FALSE_MATCH_ODDS
    gaps = np.diff(np.sort(distinct % modulus), prepend=np.uint64(0)).astype("<u4")
    transposed_bytes = gaps.view(np.uint8).reshape(-1, 4).T.tobytes()
    return RowHashes(
        columns=tuple(columns),
        modulus=modulus,
        lookalike_share=float(counts[counts > 1].sum() / max(len(hashes), 1)),
        packed=base64.b64encode(zlib.compress(transposed_bytes, 1)).decode(),
    )


def _contains_hashes(stored: RowHashes, hashes: Hashes) -> Bools:
    transposed_bytes = np.frombuffer(zlib.decompress(base64.b64decode(stored.packed)), np.uint8)
    gaps = transposed_bytes.reshape(4, -1).T.copy().view("<u4")
    known = pl.Series(np.cumsum(gaps, dtype=np.uint64))
    return pl.Series(hashes % stored.modulus).is_in(known.implode()).to_numpy()
