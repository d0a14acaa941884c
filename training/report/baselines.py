"""Selects and scores what a report compares with: other versions, and challengers."""

from collections.abc import Callable

import numpy as np

from pdscore.model_store import Version
from pdscore.scoring.errors import DataError, SettingsError
from pdscore.training.evaluation.figures import ReportData
from pdscore.training.evaluation.metrics import COST_RATIOS
from pdscore.training.evaluation.sample import Sample
from pdscore.training.evaluation.strategy import Policy
from pdscore.training.report import comparison
from pdscore.training.report.differences import list_differences
from pdscore.training.report.policies import build_cost_policies


def is_same_version(version: Version, other: Version) -> bool:
    return (version.number, version.sha256) == (other.number, other.sha256)


def compare_other_versions(
    version: Version,
    against: Version | None,
    champion: Version | None,
    sample: Sample | None,
    policy: Policy | None,
) -> ReportData:
    """Compare `version` with `against` and `champion`.

    Without `against`, a paired comparison with `champion` is reported under the key "against".
    """

    def compare_with(version_sample: Sample, baseline: Version) -> ReportData:
        policies = [policy] if policy else build_cost_policies(COST_RATIOS)
        months = version.model.horizon_months
        baseline_months = baseline.model.horizon_months or months
        has_only_curves = version.model.term_structure and not baseline.model.term_structure
        if has_only_curves and baseline_months != months:
            months, policies = baseline_months, build_cost_policies(COST_RATIOS)
            version_sample = _move_to_horizon(version_sample, months)
        if (with_durations := version_sample.reread_with_durations(baseline)) is not version_sample:
            version_sample, policies = with_durations, build_cost_policies(COST_RATIOS)
        baseline_sample = version_sample.rescore(baseline).to_horizon(months)
        result = comparison.compare_versions(version_sample, baseline_sample, policies)
        return result | {"horizon_months": months}

    against_result = compare_with(sample, against) if sample and against else None
    if not champion or is_same_version(champion, version):
        return {"against": against_result, "champion": None, "is_champion": champion is not None}
    champion_result, reason = None, None
    if not (sample and sample.loans.labelled and len(sample.rows)):
        champion_result = comparison.compare_stored_aucs(version, champion)
        reason = None if champion_result else "give loans with outcomes that are new to both."
    elif not (against and is_same_version(against, champion)):
        try:
            champion_result = compare_with(sample, champion)
        except (DataError, SettingsError) as error:
            reason = str(error)
        against_result, champion_result = (
            (against_result, champion_result) if against_result else (champion_result, None)
        )
    compared = {
        "version": champion.number,
        "comparison": champion_result,
        "not_compared": reason,
        "differences": list_differences(version, champion),
    }
    return {"against": against_result, "champion": compared, "is_champion": False}


def _move_to_horizon(sample: Sample, months: int | None) -> Sample:
    if sample.history is None:
        raise DataError(f"A comparison at {months} months needs loans with durations.")
    return sample.to_horizon(months)


def compare_challengers(sample: Sample, progress: Callable[[str], None]) -> list[ReportData]:
    # scikit-learn takes a second to import, which no other part of the report needs.
    from pdscore.training.report.challengers import fit_challengers

    version, provenance = sample.version, sample.version.provenance
    if provenance.recalibration:
        parent = provenance.recalibration.parent
        raise SettingsError(f"Run --challengers on version {parent}, which this one recalibrates.")
    if not sample.is_training_data or sample.trained_on is None:
        raise DataError(
            f"Challengers need the data that version {version.number} was trained on, unchanged: "
            f"{provenance.data_name or 'a frame'}, with SHA-256 {provenance.data_sha256}."
        )
    if version.metrics.judged_on != "held-out":
        raise SettingsError(
            "Challengers need held-out rows of both outcomes; this version has none."
        )
    training = sample.dataset.take(np.flatnonzero(sample.trained_on))
    return [
        {"name": name, "training_rows": rows}
        | comparison.compare_with_baseline(sample.scored, log_odds + sample.base_rate_shift)
        for name, rows, log_odds in fit_challengers(version, training, sample.coded, progress)
    ]
