"""Back-test a cohort's PDs against the outcomes of its loans."""

from collections.abc import Iterator
from datetime import date

import numpy as np

from pdscore.model_store import Version
from pdscore.scoring.stats.calibration import (
    compute_excess_p_value,
    compute_histogram_rates,
    compute_jeffreys_p_value,
    estimate_calibration_slope,
)
from pdscore.scoring.stats.estimate import Estimate
from pdscore.scoring.stats.histogram import ScoreHistogram, assign_fine_bins
from pdscore.scoring.stats.ranking import compute_auc_decline_p_value, estimate_auc
from pdscore.service.monitoring.cohorts import LoanCounts
from pdscore.service.monitoring.disclosure import quantize_mean_pd
from pdscore.service.monitoring.findings import (
    MIN_DEFAULTS,
    MIN_DISCLOSED_COUNT,
    RECALIBRATION_HINT,
    TEST_FAMILY_COUNT,
    AlarmLimits,
    AucTest,
    Backtest,
    DefaultTest,
    Finding,
)

MIN_LOANS = 100
MIN_RANKING_OUTCOMES = 20
_BAND_COUNT = 10


def build_untested_backtest(loans: LoanCounts, matures_on: date | None, reason: str) -> Backtest:
    return {
        "verdict": "no_verdict",
        "reason": reason,
        "matures_on": matures_on,
        "loans": loans.known_count + loans.no_outcome,
        "not_taken": loans.not_taken,
        "no_outcome": loans.no_outcome,
        "coverage": loans.coverage,
        "overall": None,
        "grades": [],
        "ranking": None,
        "slope": None,
        "overridden": None,
    }


class BacktestEvaluator:
    """Tests matured loans. Default rate, grades and AUC each have significance level `alpha`."""

    def __init__(
        self, version: Version, loans: LoanCounts, limits: AlarmLimits, alpha: float
    ) -> None:
        self._version, self._loans, self._limits, self._alpha = version, loans, limits, alpha
        self._performance = version.evidence.performance
        self._caution_alpha = TEST_FAMILY_COUNT * alpha

    def evaluate(self, matures_on: date | None) -> tuple[Backtest, list[Finding]]:
        loans = self._loans
        requirement = (
            f"{MIN_LOANS} loans with an outcome and {MIN_DEFAULTS} defaults, seen or expected"
        )
        backtest = build_untested_backtest(
            loans, matures_on, f"too little data: needs {requirement}"
        )
        if loans.known_count < MIN_DISCLOSED_COUNT:
            return backtest, []
        totals = loans.by_grade.sum(axis=1)
        backtest["overall"] = overall = _run_default_test(None, *totals.tolist())
        backtest["grades"] = _run_grade_tests(loans)
        if loans.overridden[0] >= MIN_DISCLOSED_COUNT:
            backtest["overridden"] = _run_default_test(None, *loans.overridden.tolist())
        if loans.known_count < MIN_LOANS or totals[1:].max() < MIN_DEFAULTS:
            return backtest, []

        reference = _reweight_reference(
            loans.histogram, self._performance.get_population_histogram()
        )
        findings = list(self._check_default_rate(overall, reference))
        # A miscalibrated overall rate affects most grades, so grade alarms would be redundant.
        if all(finding.severity != "alarm" for finding in findings):
            findings += self._check_grades(backtest["grades"])
        if backtest["overridden"]:
            findings += self._check_overrides(backtest["overridden"])
        if _count_minority_outcome(loans.histogram) >= MIN_RANKING_OUTCOMES:
            if slope := estimate_calibration_slope(loans.histogram):
                backtest["slope"] = round(slope.value, 2)
                findings += self._check_slope(slope)
            if _count_minority_outcome(reference) >= MIN_RANKING_OUTCOMES:
                backtest["ranking"], ranking_findings = self._check_ranking(reference)
                findings += ranking_findings
        if backtest["slope"] is None:
            findings.append(Finding("untested", "slope", None))
        if backtest["ranking"] is None:
            findings.append(Finding("untested", "auc", None))
        has_alarm = any(finding.severity == "alarm" for finding in findings)
        backtest["verdict"], backtest["reason"] = "alarm" if has_alarm else "no_alarm", None
        return backtest, findings

    def _check_default_rate(
        self, test: DefaultTest, reference: ScoreHistogram
    ) -> Iterator[Finding]:
        description, ratio = _describe_test(test), self._limits.default_ratio
        if self._is_alarming(test, reference, self._alpha):
            yield Finding("alarm", "default_rate", None, f"{description} {RECALIBRATION_HINT}")
        elif test["jeffreys_p"] < self._caution_alpha:
            message = f"Risk is understated beyond chance: {description}"
            if self._loans.no_outcome:
                message += f" Another {self._loans.no_outcome:,} have no outcome yet."
            yield Finding("caution", "default_rate", None, f"{message} {RECALIBRATION_HINT}")
        elif (
            1 - test["jeffreys_p"] < self._caution_alpha
            and ratio * test["default_rate"] <= test["mean_pd"]
        ):
            yield Finding(
                "caution",
                "overstated",
                None,
                f"Risk is overstated: {description} {RECALIBRATION_HINT}",
            )
        if test["default_rate"] >= ratio * test["mean_pd"]:
            yield Finding("unproven", "default_rate", None)

    def _check_grades(self, tests: list[DefaultTest]) -> Iterator[Finding]:
        reference, scale = self._performance.get_population_histogram(), self._version.model.scale
        bin_grades = np.array([grade.name for grade in scale.grades])[
            scale.find_grade_indices(reference.pd)
        ]
        for test in tests:
            grade_reference = reference.take(bin_grades == test["grade"])
            if self._is_alarming(test, grade_reference, self._alpha / len(tests)):
                yield Finding(
                    "alarm",
                    "grade",
                    test["grade"],
                    f"{_describe_test(test)} {RECALIBRATION_HINT}",
                )
            elif test["default_rate"] >= self._limits.default_ratio * test["mean_pd"]:
                yield Finding("unproven", "grade", test["grade"])

    def _is_alarming(self, test: DefaultTest, reference: ScoreHistogram, alpha: float) -> bool:
        """Return whether defaults are excessive, allowing for the PD's own sampling error."""
        # Defaults tend to be reported first, so assume that no unreported loan has defaulted.
        ratio = self._limits.default_ratio / (self._loans.coverage or 1)
        if test["defaults"] < MIN_DEFAULTS or test["default_rate"] < ratio * test["mean_pd"]:
            return False
        reference_size = self._estimate_reference_size(reference)
        return (
            compute_excess_p_value(test["defaults"], test["loans"], test["mean_pd"], reference_size)
            < alpha
        )

    def _estimate_reference_size(self, reference: ScoreHistogram) -> float:
        """Return the effective training sample size behind the PDs in `reference`."""
        if not len(reference.loans):
            return 1.0
        performance, bins = self._performance, np.zeros(len(reference.loans), np.intp)
        (rate,) = compute_histogram_rates(reference, bins, 1, performance.design_effect)
        # `reference` covers the held-out rows, but the intercept was fitted to the training rows.
        training_ratio = self._version.provenance.split.training_rows / performance.rows
        return rate.effective_loans_for_test * max(training_ratio, 1.0)

    def _check_overrides(self, test: DefaultTest) -> Iterator[Finding]:
        if test["jeffreys_p"] < self._caution_alpha:
            description = _describe_test(test)
            message = f"Loans approved by override do even worse than predicted: {description}"
            yield Finding("caution", "overrides", None, message)

    def _check_slope(self, slope: Estimate) -> Iterator[Finding]:
        tolerance = self._limits.slope_tolerance
        if (
            not 1 / tolerance <= slope.value <= tolerance
            and slope.compute_p_two_sided(1) < self._caution_alpha
        ):
            description = "too extreme" if slope.value < 1 else "too alike"
            message = (
                f"The PDs are {description}: the calibration slope is {slope.value:.2f}. "
                + RECALIBRATION_HINT
            )
            yield Finding("caution", "slope", None, message)

    def _check_ranking(self, reference: ScoreHistogram) -> tuple[AucTest, list[Finding]]:
        current_auc, reference_auc = estimate_auc(self._loans.histogram), estimate_auc(reference)
        test = AucTest(
            auc=current_auc.value,
            reference=reference_auc.value,
            p_value=compute_auc_decline_p_value(current_auc, reference_auc.value),
        )
        variance = current_auc.variance + reference_auc.variance * self._performance.design_effect
        change = Estimate(current_auc.value - reference_auc.value, variance)
        if change.value > -self._limits.auc_fall:
            return test, []
        message = (
            f"The AUC has fallen to {current_auc.value:.3f}, "
            f"from {reference_auc.value:.3f} at training. "
            "Recalibration cannot restore a ranking: train a new version."
        )
        is_significant = change.compute_p_below(0) < self._alpha
        return test, [Finding("alarm" if is_significant else "unproven", "auc", None, message)]


def _run_default_test(
    grade: str | None, loans: float, defaults: float, sum_pd: float
) -> DefaultTest:
    mean_pd = quantize_mean_pd(sum_pd, loans)
    return {
        "grade": grade,
        "loans": int(loans),
        "defaults": int(defaults),
        "mean_pd": mean_pd,
        "default_rate": defaults / loans,
        "jeffreys_p": compute_jeffreys_p_value(loans, defaults, mean_pd),
    }


def _run_grade_tests(loans: LoanCounts) -> list[DefaultTest]:
    """Test each grade, withholding the smallest until they total `MIN_DISCLOSED_COUNT` loans."""
    sizes, withheld_count, disclosed_indices = loans.by_grade[0], 0.0, []
    for index in np.argsort(sizes, kind="stable"):
        if sizes[index] < MIN_DISCLOSED_COUNT or 0 < withheld_count < MIN_DISCLOSED_COUNT:
            withheld_count += sizes[index]
        else:
            disclosed_indices.append(index)
    grades = loans.scale.grades
    return [
        _run_default_test(grades[index].name, *loans.by_grade[:, index].tolist())
        for index in sorted(disclosed_indices)
    ]


def _describe_test(test: DefaultTest) -> str:
    loans = f"{test['loans']:,} loans" + (f" in grade {test['grade']}" if test["grade"] else "")
    rate, pd = test["default_rate"], test["mean_pd"]
    return f"{rate:.2%} of {loans} defaulted, against a mean PD of {pd:.2%}."


def _reweight_reference(loans: ScoreHistogram, reference: ScoreHistogram) -> ScoreHistogram:
    """Reweight `reference` to the PD distribution of `loans`, since a cut-off lowers the AUC."""
    loan_bins, reference_bins = (
        assign_fine_bins(loans.log_odds),
        assign_fine_bins(reference.log_odds),
    )
    in_range = (reference_bins >= loan_bins[0]) & (reference_bins <= loan_bins[-1])
    reference, bands = reference.take(in_range), loans.assign_bands(_BAND_COUNT)
    reference_bands = bands[loan_bins.searchsorted(reference_bins[in_range])]
    factor = (
        np.bincount(bands, loans.loans)[reference_bands]
        / np.bincount(reference_bands, reference.loans)[reference_bands]
    )
    return reference.scale_weights(factor, factor)


def _count_minority_outcome(histogram: ScoreHistogram) -> float:
    """Return the effective number of loans with the minority outcome."""
    if not histogram.has_both_outcomes:
        return 0
    sums = (
        (histogram.goods, histogram.goods_squared),
        (histogram.defaults, histogram.defaults_squared),
    )
    return min(
        float(weights.sum() ** 2 / squared_weights.sum()) for weights, squared_weights in sums
    )
