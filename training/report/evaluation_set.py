"""Selects the rows that a report evaluates a version on, excluding its training rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pdscore.model_store import Version
from pdscore.model_store.evidence import CurveEvidence, FieldBin, Performance
from pdscore.scoring.errors import DataError
from pdscore.scoring.stats import calibration, ranking
from pdscore.training.data.dataset import Outcomes
from pdscore.training.evaluation.curves import measure_curves
from pdscore.training.evaluation.field_bins import compute_field_bins
from pdscore.training.evaluation.figures import ReportData
from pdscore.training.evaluation.metrics import ScoredLoans, compute_performance
from pdscore.training.evaluation.sample import Sample
from pdscore.training.io.names import format_count


@dataclass(frozen=True)
class EvaluationSet:
    """The source of the report's main metrics: a file, or aggregates stored with the version."""

    performance: Performance
    field_bins: dict[str, tuple[FieldBin, ...]]
    description: ReportData
    curves: CurveEvidence | None

    @classmethod
    def from_version(cls, version: Version, sample: Sample | None) -> "EvaluationSet":
        if sample and not sample.is_training_data:
            _require_rows(sample)
            if sample.loans.labelled:
                return cls._from_sample(version, sample)
        return cls._from_evidence(version, sample)

    @classmethod
    def _from_sample(cls, version: Version, sample: Sample) -> "EvaluationSet":
        performance = compute_performance(sample.scored, version.model.scale)
        is_weighted = (sample.history or sample).loans.outcomes.weights is not None
        notes = [*sample.loans.notes, *_iter_notes(performance, is_weighted)]
        if version.evidence.performance.base_rate_shift:
            notes.append("PDs are judged as served, which includes their shift to the base rate.")
        description = (
            sample.describe() | {"judged_on": "file"} | _describe_counts(performance, notes)
        )
        bins = compute_field_bins(version.model, version.reference, sample.coded, sample.scored)
        history = sample.history
        curves = measure_curves(version.model, history.coded, history.scored) if history else None
        return cls(performance, bins, description, curves)

    @classmethod
    def _from_evidence(cls, version: Version, sample: Sample | None) -> "EvaluationSet":
        model, provenance, evaluation_source = (
            version.model,
            version.provenance,
            version.metrics.judged_on,
        )
        performance = _reweight_to_population(version.evidence.performance)
        is_weighted = provenance.recalibrated_with_weights or (
            not provenance.recalibration and bool(provenance.settings.get("weight"))
        )
        notes = list(_iter_notes(performance, is_weighted))
        if evaluation_source == "out-of-fold" and provenance.split.held_out_rows:
            notes.append("The held-out rows all had one outcome, so they tested only the mean PD.")
        if sample and sample.is_training_data:
            notes.append(
                f"The data given is the training data, so the figures are {evaluation_source}."
            )
        scored = ScoredLoans(np.empty(0), Outcomes(np.empty(0, bool)))
        coded = np.empty((len(model.fields), 0))
        if (
            sample
            and sample.is_training_data
            and len(sample.rows)
            and evaluation_source == "held-out"
        ):
            scored, coded = sample.scored, sample.coded
        description = {
            "judged_on": evaluation_source,
            "name": provenance.data_name,
            "sha256": provenance.data_sha256,
            "refused": None,
        }
        bins = version.evidence.field_bins or compute_field_bins(
            model, version.reference, coded, scored
        )
        return cls(
            performance,
            bins,
            description | _describe_counts(performance, notes),
            version.evidence.curves,
        )


def _require_rows(sample: Sample) -> None:
    if len(sample.rows):
        return
    rejections = sample.describe()["refused"]
    if rejections and rejections["rows"] == len(sample.dataset):
        cause = rejections["causes"][0]
        raise DataError(f"The model refuses every row: {cause['message']} ({cause['first'][0]}).")
    raise DataError(
        f"Version {sample.version.number} was trained on every row that it can score here. Pass "
        "new loans as DATA, or omit DATA to evaluate it on its held-out rows."
    )


def _reweight_to_population(stored: Performance) -> Performance:
    """Recompute metrics from the histogram if format 1 stored them without base-rate weights."""
    if stored.rates or not stored.base_rate_shift or not stored.ranking:
        return stored
    histogram = stored.get_population_histogram()
    changes = {
        "ranking": stored.ranking.model_copy(
            update={"pr_area": ranking.compute_pr_area(histogram)}
        ),
        "mean_pd": histogram.mean_pd,
        "observed_rate": histogram.observed_rate,
        "log_loss": calibration.compute_log_loss(
            histogram.log_odds, histogram.defaults / histogram.loans, histogram.loans
        ),
        "brier": calibration.compute_brier_score(histogram),
    }
    return stored.model_copy(update=changes)


def _describe_counts(performance: Performance, notes: list[str]) -> ReportData:
    names = {"rows", "defaults", "unknown_rows", "design_effect", "base_rate_shift"}
    return performance.model_dump(include=names) | {"notes": notes}


def _iter_notes(performance: Performance, is_weighted: bool) -> Iterator[str]:
    if performance.unknown_rows:
        yield (
            f"In {format_count(performance.unknown_rows, 'row')}, a value that training never "
            "saw was scored at its field’s average."
        )
    if is_weighted:
        yield "Rows are weighted, so the tables count loans by their weights."
    if performance.design_effect > 1.05:
        yield (
            f"A group’s rows move together, so {performance.design_effect:.1f} rows count as one "
            "in the test of the mean PD. Every other interval allows for groups too."
        )
    if performance.base_rate_shift:
        yield (
            f"PDs are shifted by {performance.base_rate_shift:+.3f} in log-odds, to the base rate. "
            f"Each default is therefore counted as {np.exp(performance.base_rate_shift):.3g} "
            "loans, so that every figure describes the population and not the sample."
        )
