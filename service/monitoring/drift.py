"""Compare a cohort's applications with the training population and with the version's launch.

Most lenders train on approved loans and then score every applicant, so a difference from training
that was present at launch is only a caution. A change since launch is an alarm.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pdscore.scoring.stats.calibration import compute_excess_p_value
from pdscore.scoring.stats.drift import (
    MIN_APPLICATIONS,
    NULLS,
    OTHER_LEVELS,
    Profile,
    Shift,
    compare,
)
from pdscore.service.monitoring.cohorts import Cohort, pool_profiles
from pdscore.service.monitoring.disclosure import quantize_pd_change
from pdscore.service.monitoring.findings import (
    MIN_DISCLOSED_COUNT,
    AlarmLimits,
    Drift,
    FieldDrift,
    Finding,
    Severity,
    Stability,
)

_RATE_KINDS = ("missing", "unknown", "invalid")
_RATE_KIND_BY_CAUSE = {
    "unseen_null": "missing",
    "unseen_level": "unknown",
    "unseen_code": "unknown",
}
_RATE_KIND_BY_VALUES = {NULLS: "missing", OTHER_LEVELS: "unknown"}
_UNCHANGED_MESSAGE = "No change since launch is evident"
_ALARM_HINTS = {
    "score_drift": (
        "Find the field or the source of applicants that changed, and check that the cut-off "
        "still gives the approval rate that you want."
    ),
    "field_drift": (
        "Ask the callers whether its unit, source or definition changed. If not, "
        "test the model on recent loans with `pdscore report`, and retrain if it fails."
    ),
    "missing": "Restore the field at its source. If it will stay missing, retrain without it.",
    "unknown": "Have the callers send values that the model knows, or retrain with the new ones.",
    "invalid": "Have the callers correct these requests: each error response names the cause.",
}


class DriftEvaluator:
    """Evaluates the drift of one cohort.

    Args:
        cohort: The applications to evaluate.
        launch: The version's launch applications that precede `cohort`.
        limits: The materiality thresholds.
        alpha: The family-wise significance level, for the PSIs and separately for the rates.
    """

    def __init__(
        self, cohort: Cohort, launch: Profile | None, limits: AlarmLimits, alpha: float
    ) -> None:
        self._cohort, self._limits, self._alpha = cohort, limits, alpha
        self._fields = cohort.version.model.fields
        self._received_count = cohort.applications + cohort.invalid_count
        self._training = Profile.from_training(cohort.version.scorer, cohort.version.reference)
        self._cohort_profile = self._recent = pool_profiles(
            [cohort.launch_profile, cohort.post_launch_profile]
        )
        self._launch = launch
        if not has_min_applications(launch):
            # The cohort contains the launch, so compare its remaining applications with that.
            self._launch, self._recent = (
                pool_profiles([launch, cohort.launch_profile]),
                cohort.post_launch_profile,
            )
        if not (has_min_applications(self._launch) and has_min_applications(self._recent)):
            self._launch = self._recent = None
        self._training_shifts = self._compare_profiles(self._cohort_profile, self._training)
        self._launch_shifts = self._compare_profiles(self._recent, self._launch)
        self._error_counts: Counter[tuple[str, str]] = Counter()
        for (name, cause), count in cohort.error_counts.items():
            self._error_counts[name, _RATE_KIND_BY_CAUSE.get(cause, "invalid")] += count

    def evaluate(self) -> tuple[Drift, list[Finding]]:
        cohort = self._cohort
        rate_findings = (
            list(self._check_rates()) if self._received_count >= MIN_APPLICATIONS else []
        )
        has_min_count = cohort.applications >= MIN_APPLICATIONS
        findings = [*(self._check_shifts(rate_findings) if has_min_count else ()), *rate_findings]
        has_alarm = any(finding.severity == "alarm" for finding in findings)
        is_evaluated = has_alarm or has_min_count
        is_withheld = 0 < cohort.applications < MIN_DISCLOSED_COUNT
        launch = self._launch_shifts.get(None)
        drift: Drift = {
            "verdict": "alarm" if has_alarm else "no_alarm" if is_evaluated else "no_verdict",
            "reason": None
            if is_evaluated
            else f"too little data: under {MIN_APPLICATIONS} applications",
            "score": None if is_withheld else _to_stability(self._training_shifts.get(None)),
            "score_psi_since_launch": launch.psi if launch else None,
            "fields": [] if is_withheld or not self._received_count else self._build_field_drifts(),
            "refusals": [
                {"field": name or None, "cause": cause, "applications": count}
                for (name, cause), count in cohort.error_counts.most_common()
            ],
        }
        return drift, list(map(_add_hint, findings))

    def _compare_profiles(
        self, current: Profile | None, reference: Profile | None
    ) -> dict[str | None, Shift]:
        if not current or not reference:
            return {}
        shifts = compare(self._fields, current, reference, self._limits.psi, self._alpha)
        return {
            shift.field: replace(
                shift, pd_change=quantize_pd_change(shift.pd_change, current.applications)
            )
            for shift in shifts
        }

    def _describe_inherited_shift(self, training_shift: Shift) -> str | None:
        """Describe a field's move away from training since an earlier version's launch, if any."""
        baseline = self._cohort.baselines.get(training_shift.field or "")
        if not (baseline and self._cohort_profile and training_shift.shifted):
            return None
        # Only the field's histograms are comparable: the PDs come from different models.
        field_only = replace(baseline.launch, contributions=np.zeros(1))
        current = replace(
            field_only,
            applications=self._cohort_profile.applications,
            fields=self._cohort.baseline_histograms,
        )
        significance = self._alpha / len(self._fields)
        _, shift = compare((baseline.field,), current, field_only, self._limits.psi, significance)
        if not shift.shifted or training_shift.psi <= baseline.training_psi:
            return None
        shift = replace(shift, pd_change=training_shift.pd_change)
        return shift.describe(f"the launch of version {baseline.version.number}")

    def _build_field_drifts(self) -> list[FieldDrift]:
        field_drifts: list[FieldDrift] = []
        for name, histogram in self._training.fields.items():
            training, launch = self._training_shifts.get(name), self._launch_shifts.get(name)
            field_drifts.append(
                {
                    "field": name,
                    "stability": _to_stability(training),
                    "psi_since_launch": launch.psi if launch else None,
                    "pd_change": training.pd_change if training else None,
                    "missing_rate": self._compute_rate(name, "missing"),
                    "training_missing_rate": float(histogram.fractions[0]),
                    "unknown_rate": self._compute_rate(name, "unknown"),
                    "invalid_rate": self._compute_rate(name, "invalid"),
                }
            )
        return field_drifts

    def _compute_rate(self, name: str, kind: str) -> float:
        """Return the `kind` rate of field `name` among all applications, scored or rejected."""
        count = _count_scored(self._cohort_profile, name, kind) + self._error_counts[name, kind]
        # One application may have two errors for a field, such as repeated and non-numeric.
        return min(count / self._received_count, 1)

    def _check_shifts(self, rate_findings: list[Finding]) -> Iterator[Finding]:
        launch_from_training = self._compare_profiles(self._launch, self._training)
        reported = {(finding.severity, finding.kind, finding.subject) for finding in rate_findings}
        for name, training_shift in self._training_shifts.items():
            kind, launch_shift = (
                "field_drift" if name else "score_drift",
                self._launch_shifts.get(name),
            )
            shift = launch_shift if launch_shift and launch_shift.shifted else training_shift
            severity: Severity = "caution"
            if shift is training_shift and (
                description := self._describe_inherited_shift(training_shift)
            ):
                severity, message = "alarm", f"{description}."
            elif shift is training_shift:
                message = f"{shift.describe('training')}. {_UNCHANGED_MESSAGE}."
            elif training_shift.psi < min(self._limits.psi, launch_from_training[name].psi):
                message = f"{shift.describe('launch')}. It has come back to what training saw."
            else:
                severity, message = "alarm", f"{shift.describe('launch')}."
            # New nulls or levels also raise the PSI, which would duplicate the rate finding.
            if (severity, _RATE_KIND_BY_VALUES.get(shift.values), name) in reported:
                continue
            if shift.shifted:
                yield Finding(severity, kind, name, message, shift.pd_change)
            if launch_shift and launch_shift.psi > self._limits.psi and not launch_shift.shifted:
                yield Finding("unproven", kind, name)

    def _check_rates(self) -> Iterator[Finding]:
        for name in self._training.fields:
            for kind in _RATE_KINDS:
                if finding := self._check_field_rate(name, kind):
                    yield finding
        if finding := self._check_non_field_errors():
            yield finding

    def _check_non_field_errors(self) -> Finding | None:
        """Test the rate of errors outside the fields, such as unknown keys or invalid pricing.

        Causes may overlap, so only the most frequent is counted.
        """
        causes = [
            (count, cause) for (name, cause), count in self._cohort.error_counts.items() if not name
        ]
        count, cause = max(causes, default=(0, ""))
        rate = count / self._received_count
        if not self._is_significant_rise(
            rate, self._received_count, 0.0, self._training.applications
        ):
            return Finding("unproven", "invalid", None) if rate >= self._limits.rate_rise else None
        message = (
            f"{rate:.1%} of applications are refused with the error code '{cause}', "
            "for the pricing or another key that is not one of the model's fields."
        )
        return Finding("alarm", "invalid", None, message)

    def _check_field_rate(self, name: str, kind: str) -> Finding | None:
        """Test the `kind` rate of field `name` against training and launch.

        Rejections are an alarm even if they began at launch: those applicants get no decision.
        """
        training_size = self._training.fields[name].effective_rows
        training_rate = _count_scored(self._training, name, kind) / self._training.applications
        rejection_rate = min(self._error_counts[name, kind] / self._received_count, 1)
        rate, prefix = self._compute_rate(name, kind), f"{name} is {kind} in"
        if self._is_significant_rise(
            rejection_rate,
            self._received_count,
            training_rate if kind == "unknown" else 0.0,
            training_size,
        ):
            message = (
                f"{prefix} {rate:.1%} of applications, up from {training_rate:.1%} at training"
            )
            return Finding(
                "alarm", kind, name, f"{message}, and {rejection_rate:.1%} are refused for it."
            )
        is_unproven = rejection_rate >= self._limits.rate_rise
        if self._recent and self._launch:
            recent_rate = _count_scored(self._recent, name, kind) / self._recent.applications
            launch_rate = _count_scored(self._launch, name, kind) / self._launch.applications
            if self._is_significant_rise(
                recent_rate, self._recent.applications, launch_rate, self._launch.applications
            ):
                shift = self._launch_shifts[name]
                message = (
                    f"{prefix} {recent_rate:.1%} of applications, "
                    f"up from {launch_rate:.1%} at launch"
                )
                return Finding("alarm", kind, name, f"{message}. {shift.effect}.", shift.pd_change)
            is_unproven |= recent_rate - launch_rate >= self._limits.rate_rise
        if has_min_applications(self._cohort_profile) and self._is_significant_rise(
            rate, self._received_count, training_rate, training_size
        ):
            shift = self._training_shifts[name]
            message = (
                f"{prefix} {rate:.1%} of applications, against {training_rate:.1%} at training"
            )
            if baseline := self._cohort.baselines.get(name):
                launch_size = baseline.launch.applications
                launch_rate = _count_scored(baseline.launch, name, kind) / launch_size
                if self._is_significant_rise(rate, self._received_count, launch_rate, launch_size):
                    message += (
                        f" and {launch_rate:.1%} at the launch of version {baseline.version.number}"
                    )
                    message += f". {shift.effect}."
                    return Finding("alarm", kind, name, message, shift.pd_change)
            message += f". {shift.effect}. {_UNCHANGED_MESSAGE}."
            return Finding("caution", kind, name, message, shift.pd_change)
        return Finding("unproven", kind, name) if is_unproven else None

    def _is_significant_rise(
        self, rate: float, size: float, reference_rate: float, reference_size: float
    ) -> bool:
        if rate - reference_rate < self._limits.rate_rise:
            return False
        p_value = compute_excess_p_value(
            rate * size, size, max(reference_rate, 0.5 / reference_size), reference_size
        )
        return p_value < self._alpha / (len(_RATE_KINDS) * len(self._fields) + 1)


def _add_hint(finding: Finding) -> Finding:
    if finding.severity != "alarm":
        return finding
    return finding._replace(message=f"{finding.message} {_ALARM_HINTS[finding.kind]}")


def has_min_applications(profile: Profile | None) -> bool:
    return profile is not None and profile.applications >= MIN_APPLICATIONS


def _count_scored(profile: Profile | None, name: str, kind: str) -> float:
    """Count the scored applications in which field `name` is `kind` (missing or unknown)."""
    if profile is None or kind == "invalid":
        return 0.0
    return profile.fields[name].counts[0] if kind == "missing" else profile.unknown[name]


def _to_stability(shift: Shift | None) -> Stability | None:
    return {"psi": shift.psi, "noise_floor": shift.noise_floor} if shift else None
