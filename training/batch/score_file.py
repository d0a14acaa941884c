"""Scores a file or a Parquet directory in bounded memory, and aggregates the results."""

import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import polars as pl

from pdscore.model_store import Version
from pdscore.model_store.outputs import OutputKind, open_output_path
from pdscore.scoring.errors import SettingsError
from pdscore.scoring.model import Model
from pdscore.scoring.results import DecisionEngine
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.values import Bools
from pdscore.training.batch.results import map_in_threads, to_polars
from pdscore.training.io.coding import encode_table, iter_chunks, select_columns
from pdscore.training.io.months import TableMonths
from pdscore.training.io.names import filter_matching_names, normalize_column_name
from pdscore.training.io.options import ReadOptions
from pdscore.training.io.parquet import SUFFIXES, list_parquet_files
from pdscore.training.io.pricing import TablePricing
from pdscore.training.io.reading import read_batches
from pdscore.training.io.table import ColumnSelection, Table
from pdscore.training.io.texts import parse_text
from pdscore.training.io.writing import TABLE_SUFFIXES, write_frames

_DEFAULT_ID_COLUMNS = ("application_id", "loan_id", "id")
_ID_SUFFIX = "(id|uuid|guid|no|nr|nbr|num|number|key|ref|reference)"
_ID_PATTERNS = (
    rf"(agreement|app|application|case|contract|deal|facility|loan|record|row){_ID_SUFFIX}|[ug]uid",
    rf"(account|acct|applicant|borrower|client|cust|customer|member|user){_ID_SUFFIX}",
)
"""An allowlist of id column names. Unique values alone may be names or phone numbers."""
_MAX_REPORTED_ERRORS = 5
_SCORED_FILE = OutputKind(
    "a file of scores",
    TABLE_SUFFIXES,
    rb"(?s)\A[^\n]*\bpd[,\t]log_odds[,\t]points[,\t]grade[,\t][^\n]*error\r?\n"
    rb"|\APAR1.*log_odds.{,80}points.{,80}grade.*warnings.{,80}error",
)
_SCORED_DIRECTORY = OutputKind("a directory of scores", is_directory=True)


@dataclass(frozen=True)
class FileScorer:
    """The model and options that a process needs to score any partition."""

    model: Model
    options: ReadOptions
    ids: tuple[str, ...] = ()
    """Candidate id columns. The first that the table has is copied to the output."""
    keep: tuple[str, ...] = ()
    """Required columns that are copied to the output."""
    pricing: TablePricing | None = None
    explain: bool = False
    months: TableMonths | None = None

    @classmethod
    def from_version(
        cls,
        version: Version,
        options: ReadOptions,
        id_column: str | None,
        keep: Sequence[str],
        pricing: Mapping[str, float | str],
        explain: bool,
        months: Sequence[int] | None = None,
        months_on_book: str | None = None,
    ) -> Self:
        """Apply training's read options, and its id column unless `id_column` is set."""
        if table_pricing := TablePricing(pricing) if pricing else None:
            table_pricing.validate(version.model)
        has_months = months is not None or months_on_book is not None
        return cls(
            version.model,
            options.merge_training_options(version.provenance.settings),
            ids=() if id_column else _list_id_candidates(version),
            keep=(id_column, *keep) if id_column else tuple(keep),
            pricing=table_pricing,
            explain=explain,
            months=TableMonths(version.model, months, months_on_book) if has_months else None,
        )


@dataclass
class Totals:
    """Counts and sums over scored rows."""

    counts: Counter[str] = field(default_factory=Counter)
    sums: dict[str, float] = field(default_factory=dict)
    first_errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, other: "Totals") -> None:
        self.counts.update(other.counts)
        self.sums |= {name: self.sums.get(name, 0.0) + x for name, x in other.sums.items()}
        self.first_errors = (self.first_errors + other.first_errors)[:_MAX_REPORTED_ERRORS]
        self.notes += other.notes

    def to_dict(self) -> dict[str, Any]:
        sums, scored = dict(self.sums), self.counts["scored"]
        pd_sums = {"pd": 0.0} | {name: sums.pop(name) for name in self.sums if _is_pd_column(name)}
        means = {f"mean_{name}": x / scored if scored else None for name, x in pd_sums.items()}
        lists = {"first_errors": self.first_errors, "notes": self.notes}
        return {**self.counts, **means, **sums, **lists}


def _is_pd_column(name: str) -> bool:
    return bool(re.fullmatch(r"pd(_\d+)?|lifetime_pd", name))


def _compute_totals(table: Table, results: pl.DataFrame) -> Totals:
    errors = results["error"]
    counts = Counter(
        rows=len(results),
        scored=errors.null_count(),
        refused=errors.count(),
        with_warnings=results["warnings"].count(),
    )
    sums = {
        column.name: float(column.sum())
        for column in results
        if _is_pd_column(column.name) and column.count()
    }
    if "first_extrapolated_month" in results:
        counts.update(extrapolated=results["first_extrapolated_month"].count())
    if "action" in results:
        approved, declined = (results["action"] == action for action in ("approve", "decline"))
        counts.update(approved=int(approved.sum()), declined=int(declined.sum()))
        if "expected_cost_approve" in results:
            sums["expected_cost"] = float(
                results["expected_cost_approve"].filter(approved).sum()
            ) + float(results["expected_cost_decline"].filter(declined).sum())
        for name in ("exposure", "expected_loss") if "exposure" in results else ():
            sums[name] = float(results[name].sum())
            sums[f"approved_{name}"] = float(results[name].filter(approved).sum())
    error_rows = errors.is_not_null().arg_true().head(_MAX_REPORTED_ERRORS)
    first_errors = [f"{table.describe_row(row)}: {errors[row]}" for row in error_rows]
    return Totals(counts, sums, first_errors, list(table.notes))


def _list_id_candidates(version: Version) -> tuple[str, ...]:
    """Return the candidate id columns of `version`, in order of preference."""
    provenance = version.provenance
    declared = [provenance.id_column] if provenance.id_column else []
    inferred = [
        name
        for pattern in _ID_PATTERNS
        for name in provenance.kept_out
        if re.fullmatch(pattern, normalize_column_name(name))
    ]
    return (*declared, *_DEFAULT_ID_COLUMNS, *inferred)


def score_file(
    scorer: FileScorer,
    data: Path,
    output: Path,
    cluster: str | None = None,
    progress: Callable[[int], None] = lambda rows: None,
) -> Totals:
    """Score `data` into `output`, and return the totals.

    If `data` is a directory and `output` has no suffix, write one Parquet file per input file.
    """
    if cluster and not data.is_dir() and data.suffix.lower() not in SUFFIXES:
        raise SettingsError(f"--cluster scores Parquet files or directories only; got {data}.")
    is_directory_output = data.is_dir() and not output.suffix
    with open_output_path(
        output, _SCORED_DIRECTORY if is_directory_output else _SCORED_FILE, [data]
    ) as temporary_path:
        if is_directory_output:
            return _score_partitions(scorer, data, temporary_path, cluster, progress)
        if not cluster:
            return _score_rows(scorer, data, None, temporary_path, output.suffix, progress)
        partition_directory = temporary_path.with_suffix(".parts")
        try:
            partition_directory.mkdir(0o700)
            totals = _score_partitions(scorer, data, partition_directory, cluster, progress)
            batches = read_batches(partition_directory, ReadOptions(decimal="."), ColumnSelection())
            write_frames((batch.frame for batch in batches), temporary_path, output.suffix)
        finally:
            shutil.rmtree(partition_directory, ignore_errors=True)
        return totals


def _score_rows(
    scorer: FileScorer,
    data: Path,
    root: Path | None,
    output: Path,
    suffix: str,
    progress: Callable[[int], None] = lambda rows: None,
) -> Totals:
    engine, fields, totals = DecisionEngine(Scorer(scorer.model)), scorer.model.fields, Totals()
    pricing, months = scorer.pricing, scorer.months
    number_columns = (*(pricing.columns if pricing else ()), *(months.columns if months else ()))
    unused = [column.name for column in scorer.model.unused]
    selection = select_columns(fields, number_columns, scorer.ids + scorer.keep, unused)

    def score_chunk(table: Table) -> tuple[pl.DataFrame, Totals]:
        prices = pricing.price(table) if pricing else None
        errors: dict[str, Bools] = {}
        coded = encode_table(table, fields, errors)
        month_selection = months.select(table, errors) if months else None
        columns = engine.build_table(coded, prices, scorer.explain, errors, month_selection)
        scored = to_polars(columns)
        passthrough = _iter_passthrough_columns(scorer, table, scored.columns)
        return pl.DataFrame([*passthrough, *scored]), _compute_totals(table, scored)

    def iter_frames() -> Iterator[pl.DataFrame]:
        column_count = len(fields) + (len(months.months) if months else 0)
        tables = iter_chunks(read_batches(data, scorer.options, selection, root), column_count)
        for frame, chunk_totals in map_in_threads(score_chunk, tables):
            totals.add(chunk_totals)
            progress(totals.counts["rows"])
            yield frame

    write_frames(iter_frames(), output, suffix)
    return totals


def _iter_passthrough_columns(
    scorer: FileScorer, table: Table, result_names: list[str]
) -> Iterator[pl.Series]:
    id_columns = [
        name for candidate in scorer.ids for name in filter_matching_names(table.names, [candidate])
    ]
    for name in dict.fromkeys([*id_columns[:1], *map(table.find, scorer.keep)]):
        cells = table.get_cells(name)
        if cells.dtype == pl.String or table.from_workbook:
            cells = parse_text(table, name)
        yield cells.alias(f"input_{name}" if filter_matching_names(result_names, [name]) else name)


def _score_partitions(
    scorer: FileScorer,
    data: Path,
    output_directory: Path,
    cluster: str | None,
    progress: Callable[[int], None],
) -> Totals:
    """Score each Parquet file of `data` into a separate file in the empty `output_directory`."""
    data = data.resolve()
    paths, root = (list_parquet_files(data), data) if data.is_dir() else ([data], None)
    tasks = [
        (path, root, output_directory / f"part-{n:06}.parquet") for n, path in enumerate(paths)
    ]
    totals = Totals()
    results: Iterable[Totals] = map(partial(_score_partition, scorer), tasks)
    if cluster:
        from pdscore.training.batch.cluster import map_on_cluster  # Slow import (joblib).

        results = map_on_cluster(cluster, _score_partition, scorer, tasks)
    for partition_totals in results:
        totals.add(partition_totals)
        progress(totals.counts["rows"])
    for orphan in output_directory.glob(".*"):
        orphan.unlink()
    return totals


def _score_partition(scorer: FileScorer, task: tuple[Path, Path | None, Path]) -> Totals:
    """Score one Parquet file. Idempotent, because Dask retries tasks after worker loss."""
    path, root, output = task
    if not (path.exists() and output.parent.exists()):
        raise SettingsError(
            f"A worker cannot access {path} or {output.parent.parent}. "
            "Both paths must exist on every worker."
        )
    with open_output_path(output, _SCORED_FILE) as temporary_path:
        return _score_rows(scorer, path, root, temporary_path, output.suffix)
