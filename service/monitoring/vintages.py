"""Compare defaults with the model's hazards from a loan's first month, by vintage and by month.

An offer is at risk until today, unless it is reported as closed or as not taken. Reports of
performing loans therefore change neither count, and a late report can only lower their ratio.
Missing reports can thus hide an alarm, so a caution is raised if they could explain its absence.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date

import numpy as np

from pdscore.model_store import Version
from pdscore.scoring.odds import logit
from pdscore.scoring.stats.calibration import compute_excess_p_value
from pdscore.scoring.target import Event, count_months
from pdscore.scoring.term_structure import TermScorer
from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.service.monitoring.disclosure import quantize_mean_pd
from pdscore.service.monitoring.findings import (
    MIN_COHORT_COUNT,
    MIN_DEFAULTS,
    MIN_DISCLOSED_COUNT,
    RECALIBRATION_HINT,
    AlarmLimits,
    EarlyDefaults,
    Finding,
    MonthlyDefaults,
    VintageDefaults,
)
from pdscore.service.monitoring.reading import VersionPage

_WINDOW_MONTHS = (1, 3, 6)
"""The lengths of the windows that are tested, each ending at one vintage or calendar month."""
_REPORTING_MONTHS = 3
"""Cautions ignore this many of the latest calendar months, whose reports may not be due yet."""
_COUNT_SIZE = 5
_AT_RISK, _CONFIRMED, _ACTUAL, _EXPECTED, _CONFIRMED_EXPECTED = range(_COUNT_SIZE)
_DESCRIPTIONS = {"vintages": "Loans made in", "calendar_months": "The loans that were open in"}


@dataclass
class LoanMonthCounts:
    """One version's loan-months. Its size depends on the months, and not on the loan count."""

    cells: dict[tuple[int, int], Floats] = field(
        default_factory=lambda: defaultdict(lambda: np.zeros(_COUNT_SIZE))
    )
    """By vintage (months since 1970) and age: loans at risk, those confirmed by a report, actual
    defaults, expected defaults, and those expected of the confirmed loans."""

    def add(self, page: VersionPage, today: date) -> None:
        """Count the complete months of the loans in `page`, which has primary decisions only."""
        all_ages = count_months(page.day, np.datetime64(today))
        is_selected = page.is_loan & (all_ages > 0)
        if not is_selected.any():
            return
        page, ages = page.take(is_selected), all_ages[is_selected]
        assert page.target.duration is not None
        term_scorer, horizon = TermScorer(page.version.model), page.version.model.horizon_months
        terms, duration = term_scorer.read_terms(page.coded), page.target.duration
        if term_scorer.structure.term is None:  # Later months would be computed and discarded.
            terms = terms.clip(max=max(ages.max(), horizon or 0) + 1)
        is_open = page.target.event == Event.CENSORED
        months_at_risk = np.minimum(np.where(is_open, ages, np.minimum(duration, ages)), terms)
        # As in training, a default after the term counts in the last month if within the horizon.
        is_default = page.target.defaults & (
            duration <= ages.clip(max=terms.clip(min=horizon or 0))
        )
        vintages = page.day.astype("M8[M]").astype(np.intp)
        log_odds = logit(page.pd.clip(1e-12, 1 - 1e-12))
        for rows, curves in term_scorer.iter_curves(page.coded, log_odds, terms):
            months = np.arange(1, months_at_risk[rows].max() + 1)[:, None]
            is_at_risk = months <= months_at_risk[rows]
            is_confirmed = is_at_risk & (months <= duration[rows])
            hazards = curves.compute_hazards()[0, : len(months)]
            counts = [
                is_at_risk,
                is_confirmed,
                is_default[rows] & (months == months_at_risk[rows]),
                is_at_risk * hazards,
                is_confirmed * hazards,
            ]
            self._accumulate(vintages[rows], np.stack(counts, axis=1))

    def _accumulate(self, vintages: Ints, counts: Floats) -> None:
        """Add `counts`, which is ages × `_COUNT_SIZE` counts × loans."""
        for vintage in np.unique(vintages).tolist():
            for age, totals in enumerate(counts @ (vintages == vintage), 1):
                if totals[_AT_RISK]:
                    self.cells[vintage, age] += totals


class EarlyDefaultEvaluator:
    """Tests windows of vintages and of calendar months, at the family-wise level `alpha`."""

    def __init__(
        self, version: Version, counts: LoanMonthCounts, limits: AlarmLimits, alpha: float
    ) -> None:
        self._version, self._limits = version, limits
        keys = [
            (vintage, age)
            for vintage, age in sorted(counts.cells)
            if counts.cells[vintage, 1][_AT_RISK] >= MIN_DISCLOSED_COUNT
        ]
        self._counts = np.array([counts.cells[key] for key in keys]).reshape(-1, _COUNT_SIZE)
        self._vintages, self._ages = np.array(keys, np.intp).reshape(-1, 2).T
        self._months = self._vintages + self._ages
        self._is_due = self._months <= self._months.max(initial=0) - _REPORTING_MONTHS
        period_count = max(len(np.unique(self._months)), MIN_COHORT_COUNT)
        self._alpha = alpha / (period_count * len(_DESCRIPTIONS) * len(_WINDOW_MONTHS))

    def evaluate(self) -> tuple[EarlyDefaults, list[dict[str, list[Finding]]]]:
        """Return the counts, and the findings by period for vintages and for calendar months."""
        vintages, vintage_findings = self._evaluate_periods("vintages", self._vintages)
        months, month_findings = self._evaluate_periods("calendar_months", self._months)
        curves = [
            self._add_curves(row, vintage)
            for row, vintage in zip(vintages, np.unique(self._vintages), strict=True)
        ]
        return {"vintages": curves, "calendar_months": months}, [vintage_findings, month_findings]

    def _evaluate_periods(
        self, subject: str, periods: Ints
    ) -> tuple[list[MonthlyDefaults], dict[str, list[Finding]]]:
        rows: list[MonthlyDefaults] = []
        findings = {}
        for period in np.unique(periods).tolist():
            label, totals = _format_month(period), self._counts[periods == period].sum(axis=0)
            windows = self._select_windows(periods, period)
            # Earlier periods alone must not raise an alarm for a period with no excess of its own.
            has_excess = totals[_ACTUAL] > totals[_EXPECTED]
            tests = list(self._test_windows(subject, periods, windows)) if has_excess else []
            alarms = [finding for finding in tests if finding.severity == "alarm"]
            if windows:
                findings[label] = alarms[:1] or [
                    *tests,
                    *self._check_reports(subject, periods, period),
                ]
            rows.append(
                {
                    "period": label,
                    "verdict": "alarm" if alarms else "no_alarm" if windows else "no_verdict",
                    "loan_months": int(totals[_AT_RISK]),
                    "coverage": float(totals[_CONFIRMED] / totals[_AT_RISK]),
                    "defaults": int(totals[_ACTUAL]),
                    "expected_defaults": _quantize_expected(totals),
                }
            )
        return rows, findings

    def _select_windows(self, periods: Ints, last: int) -> list[Bools]:
        """Return the cells of each window up to `last` with enough defaults, seen or expected."""
        windows = ((periods > last - length) & (periods <= last) for length in _WINDOW_MONTHS)
        return [cells for cells in windows if self._has_min_defaults(cells)]

    def _has_min_defaults(self, cells: Bools) -> bool:
        totals = self._counts[cells].sum(axis=0)
        return bool(max(totals[_ACTUAL], _quantize_expected(totals)) >= MIN_DEFAULTS)

    def _test_windows(self, subject: str, periods: Ints, windows: list[Bools]) -> Iterator[Finding]:
        """Yield a finding for each of `windows` whose excess of defaults is material."""
        for cells in windows:
            totals = self._counts[cells].sum(axis=0)
            expected = _quantize_expected(totals)
            if totals[_ACTUAL] >= self._limits.default_ratio * expected:
                is_alarming = self._is_alarming(cells, totals[_AT_RISK], expected)
                message = f"{self._describe_window(subject, periods, cells)} {RECALIBRATION_HINT}"
                yield Finding(
                    "alarm" if is_alarming else "unproven", "default_rate", subject, message
                )

    def _check_reports(self, subject: str, periods: Ints, last: int) -> list[Finding]:
        """Test the longest window up to `last` for signs that reports are missing."""
        cells = self._is_due & (periods > last - max(_WINDOW_MONTHS)) & (periods <= last)
        if not (cells[periods == last].any() and self._has_min_defaults(cells)):
            return [Finding("untested", kind, subject) for kind in ("coverage", "overstated")]
        totals = self._counts[cells].sum(axis=0)
        size, expected = totals[_AT_RISK], _quantize_expected(totals)
        description = self._describe_window(subject, periods, cells)
        if subject == "vintages":
            description = f"Up to {_format_month(self._months[cells].max())}: {description}"
        if self._is_alarming(cells, size, expected):
            return []
        if self._is_alarming(cells, totals[_CONFIRMED], totals[_CONFIRMED_EXPECTED]):
            message = (
                f"{description} No report covers {1 - totals[_CONFIRMED] / size:.0%} of their "
                "months, which count as performing and may hide an alarm. Report performing "
                "loans, repayments and offers that were not taken."
            )
            return [Finding("caution", "coverage", subject, message)]
        if (
            self._limits.default_ratio * totals[_ACTUAL] <= expected
            and 1 - self._compute_p_value(cells, size, expected) < self._alpha
        ):
            message = (
                f"{description} Check that defaults, repayments and offers that were not taken "
                f"are reported. If they are, risk is overstated. {RECALIBRATION_HINT}"
            )
            return [Finding("caution", "overstated", subject, message)]
        return []

    def _is_alarming(self, cells: Bools, size: float, expected: float) -> bool:
        """Return whether the defaults in `cells` exceed `expected` materially and significantly."""
        min_defaults = max(MIN_DEFAULTS, self._limits.default_ratio * expected)
        if self._counts[cells, _ACTUAL].sum() < min_defaults:
            return False
        return expected <= 0 or self._compute_p_value(cells, size, expected) < self._alpha

    def _compute_p_value(self, cells: Bools, size: float, expected: float) -> float:
        """Return the p-value of an excess of defaults in `cells`, over `size` loan-months."""
        reference_size = self._count_training_defaults(self._ages[cells].max()) * size / expected
        actual = self._counts[cells, _ACTUAL].sum()
        return compute_excess_p_value(actual, size, expected / size, reference_size)

    def _describe_window(self, subject: str, periods: Ints, cells: Bools) -> str:
        totals, bounds = (
            self._counts[cells].sum(axis=0),
            (periods[cells].min(), periods[cells].max()),
        )
        span = " to ".join(dict.fromkeys(map(_format_month, bounds)))
        return (
            f"{_DESCRIPTIONS[subject]} {span} had {totals[_ACTUAL]:,.0f} defaults, against "
            f"{_quantize_expected(totals):,.1f} expected at their ages."
        )

    def _count_training_defaults(self, age: int) -> float:
        """Return the effective number of defaults from which hazards up to `age` were estimated."""
        evidence = self._version.evidence
        curve = evidence.curves.mean_pd if evidence.curves else (1.0,)
        fraction = curve[min(age, len(curve) - 1)] / curve[-1]
        default_count = self._version.provenance.split.training_defaults
        return max(fraction * default_count / evidence.performance.design_effect, 1.0)

    def _add_curves(self, row: MonthlyDefaults, vintage: int) -> VintageDefaults:
        totals = self._counts[self._vintages == vintage].cumsum(axis=0)
        loan_count = int(totals[0, _AT_RISK])
        return {
            **row,
            "loans": loan_count,
            "default_curve": (totals[:, _ACTUAL] / loan_count).tolist(),
            "expected_curve": [_quantize_expected(by_age) / loan_count for by_age in totals],
        }


def _quantize_expected(totals: Floats) -> float:
    return round(float(quantize_mean_pd(totals[_EXPECTED], totals[_AT_RISK]) * totals[_AT_RISK]), 2)


def _format_month(months_since_1970: int) -> str:
    return str(np.datetime64(int(months_since_1970), "M"))
