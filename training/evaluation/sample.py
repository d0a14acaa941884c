"""A user's table as scored by one version, and which of its rows are out of sample."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from pdscore.model_store import Version
from pdscore.model_store.provenance import Coverage, TrainedRows
from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.odds import logit
from pdscore.scoring.scorer import Scores
from pdscore.scoring.stats.censoring import can_estimate_at
from pdscore.scoring.status import REJECTED, Status, build_field_message
from pdscore.scoring.term_structure import TermScorer
from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.training.data.coverage import list_constant_ranges, list_model_ranges, measure_coverage
from pdscore.training.data.dataset import Dataset, Outcomes
from pdscore.training.data.fingerprints import exceeds_collision_rate, hash_files, recognise_rows
from pdscore.training.data.loans import Loans, find_count_column, read_evaluation_loans
from pdscore.training.data.prepare import prepare
from pdscore.training.evaluation.assess import EvaluationRows, build_averaging_scorer
from pdscore.training.evaluation.figures import ReportData
from pdscore.training.evaluation.leakage import find_weight_column
from pdscore.training.evaluation.maturity import check_maturity
from pdscore.training.evaluation.metrics import ScoredLoans
from pdscore.training.evaluation.strategy import Portfolio
from pdscore.training.io.coding import encode_table
from pdscore.training.io.names import filter_matching_names, find_matching_column
from pdscore.training.io.reading import Source
from pdscore.training.settings import Settings, load_evaluation_settings

_MAX_EXAMPLE_ROWS = 3
_AUC_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Sample:
    """A user's table, scored by one version."""

    source: Source
    settings: Settings
    """The settings with which another version reads the same outcomes."""
    version: Version
    loans: Loans
    dataset: Dataset
    scores: Scores
    trained_on: Bools | None
    """The rows that the version was fitted to, or None if that cannot be known."""
    is_training_data: bool
    """Whether it is the table that the version was made from, or a copy with the same loans."""
    rows: Ints
    """The indices of evaluated rows: they have a PD, and are not known to be training rows."""
    history: "Sample | None" = None
    """After `to_horizon`, the sample as it was read, with its durations and its young loans."""

    @property
    def base_rate_shift(self) -> float:
        """Only the training data is known to be a sample at another rate than the base rate."""
        return self.version.evidence.performance.base_rate_shift * self.is_training_data

    @cached_property
    def scored(self) -> ScoredLoans:
        """The evaluated rows, weighted to represent the population."""
        is_evaluated = np.isin(np.arange(len(self.dataset)), self.rows)
        return ScoredLoans.from_scores(
            self.scores, self.dataset.outcomes, is_evaluated
        ).adjust_to_base_rate(self.base_rate_shift)

    @cached_property
    def coded(self) -> Floats:
        return self.dataset.coded.take(self.rows, axis=1)

    @cached_property
    def is_missing_sample_weights(self) -> bool:
        """Whether it holds a weighted sample that the version was fitted to, and no weights.

        Such a sample takes most of the defaults, so the loans that remain have too few.
        """
        loans, version = self.loans, self.version
        if loans.is_weighted:
            return False
        records = version.trained_rows.records
        weighted = records[:1] if version.provenance.settings.get("weight") else ()
        if version.provenance.recalibrated_with_weights:
            if self.is_training_data:
                return True
            weighted += records[-1:]
        rows = (TrainedRows(records=weighted), self.dataset.coded, loans.table)
        seen = recognise_rows(*rows)
        return seen is not None and exceeds_collision_rate(seen[loans.outcomes.defaults], *rows)

    @cached_property
    def likely_weight(self) -> str | None:
        """A column that looks like counts of loans or sampling weights, if no weight was read."""
        loans, version = self.loans, self.version
        if self.is_training_data or loans.is_weighted or not loans.labelled:
            return None
        settings, names = self.settings, loans.table.names
        roles = (settings.target, settings.date, settings.default_date, settings.duration)
        unused = (column.name for column in version.model.unused)
        known = (*version.scorer.names, *unused, *version.provenance.kept_out, *filter(None, roles))
        known_columns = set(filter_matching_names(names, known))
        return find_count_column(loans, settings) or find_weight_column(
            loans, (name for name in names if name not in known_columns), settings.seed
        )

    @cached_property
    def coverage(self) -> Coverage | None:
        """Of the rows with no outcome. The version records that of its own training table."""
        loans, version = self.loans, self.version
        table = loans.unlabelled if loans.labelled else loans.table
        if table is None or self.is_training_data:
            return None
        ranges = list_model_ranges(version.model.fields, version.reference)
        ranges += list_constant_ranges(
            version.provenance.constants, round(ranges[0].row_count), self.settings.reading.missing
        )
        return measure_coverage(table, ranges)

    def rescore(self, other: Version) -> "Sample":
        """Read and score the same table, with the same labels, under the version `other`."""
        return _score_table(self.source, other, self.settings)

    def match_rows(self, other: "Sample") -> tuple[Ints, Ints]:
        """Return the indices into `rows` and into `other.rows` of the loans that both evaluate."""
        _, indices, other_indices = np.intersect1d(
            self._compute_row_keys(), other._compute_row_keys(), return_indices=True
        )
        if not len(indices):
            raise DataError(
                f"No row is scored by both version {other.version.number} and this one, and new "
                "to both."
            )
        return indices, other_indices

    def _compute_row_keys(self) -> Ints:
        """Return a key per row: its line number and its index among the loans of that line."""
        lines = self.loans.table.lines.astype(np.intp)
        keys: Ints = (lines << 32) + np.arange(len(lines)) - lines.searchsorted(lines)
        return keys[self.rows]

    def reread_with_durations(self, other: Version) -> "Sample":
        """Return this table with the durations that `other` was trained on, if it has them.

        The labels of such a table say what became of a loan at any age, and not within a horizon.
        """
        settings, stored = self.settings, other.provenance.settings
        is_dated = self.history or settings.default_date
        is_applicable = other.model.term_structure and self.version.model.horizon_months
        if is_dated or self.is_training_data or not is_applicable:
            return self
        columns = (stored["target"], stored.get("duration") or stored.get("end_date"))
        if not all(x and find_matching_column(self.loans.table.names, str(x)) for x in columns):
            return self
        as_of = settings.as_of if stored.get("date") else None
        settings = load_evaluation_settings(
            stored,
            as_of=as_of,
            weight=settings.weight,
            fit_only=settings.fit_only,
            reading=settings.reading,
        )
        return _score_table(self.source, self.version, settings).to_horizon(
            self.version.model.horizon_months
        )

    def to_horizon(self, months: int | None) -> "Sample":
        """Return the loans whose outcome within `months` is known, with their PDs for `months`."""
        sample = self.history or self
        model, scores = sample.version.model, sample.scores
        if months and months != model.horizon_months and model.term_structure:
            pd = TermScorer(model).predict_pd(sample.dataset.coded, scores.log_odds, [months])[:, 0]
            scores = replace(scores, pd=pd, log_odds=logit(pd))
        if sample.dataset.outcomes.target.duration is None:
            return replace(sample, scores=scores)
        if not can_estimate_at(sample.dataset.outcomes.target, months):
            raise DataError(
                f"Too few loans in the data were observed for the horizon of {months} months. Add "
                "older loans, or remove the outcomes to see drift and approvals alone."
            )
        known, outcomes = sample.dataset.outcomes.to_horizon(months)
        status, worst = scores.status[:, known], scores.worst[known]
        return replace(
            sample,
            loans=replace(sample.loans.take(known), outcomes=outcomes),
            dataset=replace(sample.dataset.take(known), outcomes=outcomes),
            scores=Scores(scores.log_odds[known], scores.pd[known], status, worst, None),
            trained_on=None if sample.trained_on is None else sample.trained_on[known],
            rows=np.flatnonzero(np.isin(known, sample.rows)),
            history=sample,
        )

    def to_portfolio(self) -> Portfolio:
        outcomes = self.scored.outcomes
        loans = outcomes.loan_weights
        return Portfolio(self.scored.pd, loans, loans * outcomes.defaults, self.loans.labelled)

    def describe(self) -> ReportData:
        """Describe the table and its excluded rows, for the report."""
        return {
            "name": self.loans.name,
            "sha256": self.loans.sha256,
            "rows": len(self.rows),
            "has_outcomes": self.loans.labelled,
            "is_training_data": self.is_training_data,
            "trained_rows": None if self.trained_on is None else int(self.trained_on.sum()),
            "lacks_sample_weights": self.is_missing_sample_weights,
            "likely_weight": self.likely_weight,
            "immature": self._describe_immaturity(),
            "unlabelled": self.coverage and self.coverage.model_dump(mode="json"),
            "refused": self._describe_rejected_rows(),
            "notes": list(self.loans.notes),
        }

    def _describe_immaturity(self) -> str | None:
        """Return the detail of a failed maturity check, or None."""
        if not self.loans.labelled:
            return None
        check, _ = check_maturity((self.history or self).loans, self.settings)
        return check.detail if check and not check.passed else None

    def _describe_rejected_rows(self) -> ReportData | None:
        is_rejected = self.scores.worst >= REJECTED
        if not is_rejected.any():
            return None
        causes = []
        for field, statuses in zip(self.dataset.fields, self.scores.status, strict=True):
            for status in np.unique(statuses[statuses >= REJECTED]):
                rows = np.flatnonzero(statuses == status)
                examples = [self.loans.table.describe_row(row) for row in rows[:_MAX_EXAMPLE_ROWS]]
                causes.append(
                    {
                        **build_field_message(field, Status(status)),
                        "rows": len(rows),
                        "first": examples,
                    }
                )
        defaults = int(self.dataset.outcomes.defaults[is_rejected].sum())
        return {
            "rows": int(is_rejected.sum()),
            "defaults": defaults if self.loans.labelled else None,
            "causes": sorted(causes, key=lambda cause: cause["rows"], reverse=True),
        }


def read_sample(source: Source, version: Version, settings: Settings) -> Sample:
    """Read and score a table. `settings` are `load_evaluation_settings` for the version."""
    has_term_structure = version.model.term_structure is not None
    update = {"term_structure": has_term_structure, "base_rate": None}
    sample = _score_table(source, version, settings.model_copy(update=update))
    has_durations = sample.loans.outcomes.target.duration is not None
    if has_durations and not version.model.horizon_months:
        raise SettingsError(
            f"Version {version.number} states no horizon, so it cannot be judged on durations. "
            "Omit --duration and --end-date."
        )
    if has_term_structure and sample.loans.labelled and not has_durations:
        _require_horizon_labels(version, settings)
    return sample


def _require_horizon_labels(version: Version, settings: Settings) -> None:
    """Raise `DataError` if a table without durations has the labels that `version` was trained on.

    Those count a default at any age, and an open loan of any age as good.
    """
    training = Settings.model_validate(version.provenance.settings)
    if (settings.target, settings.bad) != (training.target, training.bad):
        return
    column = settings.duration or settings.end_date or settings.default_date
    remedy = f"Add the column {column}, or give --duration or --end-date"
    if column == settings.default_date and not settings.as_of:
        remedy = f"Give --as-of, the date of the outcomes, with the column {column}"
    raise DataError(
        f"Version {version.number} was trained on durations, and these loans have none, so "
        f"{settings.target} does not say which defaulted within {version.model.horizon_months} "
        f"months. {remedy}. If another column says that, give --target, --bad and --good."
    )


def _score_table(source: Source, version: Version, settings: Settings) -> Sample:
    model, expected = version.model, version.provenance.data_sha256
    is_training_file = (
        isinstance(source, str | os.PathLike) and hash_files(Path(source)) == expected
    )
    split = _rebuild_split(source, version) if is_training_file else None
    if not split:
        loans = read_evaluation_loans(source, settings, model.fields, outcome_optional=True)
        if not is_training_file and (is_training_file := loans.sha256 == expected):
            split = _rebuild_split(source, version)
    loans, trained_on = split or (loans, None)
    if split and model.term_structure:
        training = Settings.model_validate(version.provenance.settings)
        settings = training.model_copy(update={"audit": settings.audit})
    elif loans.outcomes.target.duration is None and settings.has_durations:
        update = {"duration": None, "end_date": None, "term_structure": False}
        settings = settings.model_copy(update=update)
    dataset = Dataset(model.fields, encode_table(loans.table, model.fields), loans.outcomes)
    if trained_on is None:
        trained_on = recognise_rows(version.trained_rows, dataset.coded, loans.table)
    if is_training_file and version.provenance.recalibration and trained_on is not None:
        is_training_file = _is_read_as_recalibrated(version, dataset, loans)
    is_training_data = is_training_file or _has_same_loans(version, loans.outcomes, trained_on)
    # As in training, unseen held-out values are scored at the average, not rejected.
    scorer = build_averaging_scorer(model) if is_training_data else version.scorer
    scores = scorer.score(dataset.coded)
    is_evaluated = scores.worst < REJECTED
    if trained_on is not None:
        is_evaluated &= ~trained_on
    elif is_training_data:
        is_evaluated[:] = False
    rows = np.flatnonzero(is_evaluated)
    return Sample(
        source, settings, version, loans, dataset, scores, trained_on, is_training_data, rows
    )


def _rebuild_split(source: Source, version: Version) -> tuple[Loans, Bools] | None:
    """Return the training data's loans and a mask of fitted rows, or None if not reproducible."""
    if version.provenance.recalibration:
        return None
    try:
        prepared = prepare(source, Settings.model_validate(version.provenance.settings))
    except (DataError, SettingsError):  # An earlier release accepted what this one does not.
        return None
    loans, trained_on = prepared.loans, ~prepared.held_out_rows
    if not _has_same_loans(version, loans.outcomes, trained_on):
        return None
    if version.metrics.judged_on == "held-out":
        # Another stratified split would have the same counts, but not the same AUC.
        fields, held_out = version.model.fields, loans.take(np.flatnonzero(~trained_on))
        dataset = Dataset(fields, encode_table(held_out.table, fields), held_out.outcomes)
        rows = EvaluationRows.from_dataset(version.model, dataset)
        auc = rows.to_horizon(version.model.horizon_months).scored.estimate_auc().value
        if abs(auc - version.metrics.auc) > _AUC_TOLERANCE:
            return None
    return loans, trained_on


def _is_read_as_recalibrated(version: Version, dataset: Dataset, loans: Loans) -> bool:
    """Return whether a recalibration's file still gives the stored loan and default counts.

    A version keeps its parent's settings, and not the as-of date or labels of its recalibration.
    """
    usable = build_averaging_scorer(version.model).score(dataset.coded).worst < REJECTED
    parents = TrainedRows(records=version.trained_rows.records[:-1])
    if (seen := recognise_rows(parents, dataset.coded, loans.table)) is not None:
        usable &= ~seen
    split = version.provenance.split
    return (int(usable.sum()), int(dataset.outcomes.defaults[usable].sum())) == (
        split.training_rows + split.held_out_rows,
        split.training_defaults + split.held_out_defaults,
    )


def _has_same_loans(version: Version, outcomes: Outcomes, trained_on: Bools | None) -> bool:
    """Return whether the loan and default counts on each side match the stored split."""
    if trained_on is None:
        return False
    split, masks = version.provenance.split, (trained_on, ~trained_on)
    return [(rows.sum(), outcomes.defaults[rows].sum()) for rows in masks] == [
        (split.training_rows, split.training_defaults),
        (split.held_out_rows, split.held_out_defaults),
    ]
