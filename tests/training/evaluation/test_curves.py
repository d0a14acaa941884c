"""The evidence for a term structure."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score
from statsmodels.duration.survfunc import CumIncidenceRight

from benchmarks.known_hazards import SCENARIOS, SETTINGS, generate_loans
from pdscore.model_store.evidence import EventCount
from pdscore.training import TrainedModel, train
from pdscore.training.evaluation.curves import check_curves
from pdscore.training.report.validation import validate
from pdscore.training.report.validation_page import render_validation_page
from pdscore.training.settings import PassLevels

LOANS, _ = generate_loans(SCENARIOS["humped"], 8_000)
NEW_LOANS, _ = generate_loans(SCENARIOS["humped"], 6_000, seed=1)


@pytest.fixture(scope="module")
def version(tmp_path_factory):
    return train(LOANS, **SETTINGS).save(tmp_path_factory.mktemp("curves") / "models")


@pytest.fixture(scope="module")
def report(version):
    return validate(version, NEW_LOANS)


def get_checks(report):
    return {check["name"]: check["passed"] for check in report["checks"]}


def test_observed_curves_match_statsmodels(report):
    events = NEW_LOANS["status"].replace_strict(
        {"open": 0, "default": 1, "prepaid": 2, "matured": 3}
    )
    estimate = CumIncidenceRight(NEW_LOANS["months"].to_numpy(), events.to_numpy())
    section = report["term_structure"]
    for key, expected in zip(("observed_pd", "observed_prepayment"), estimate.cinc, strict=False):
        assert section[key][1:] == pytest.approx(expected[: len(section[key]) - 1])
    assert report["calibration"]["observed_rate"] == pytest.approx(section["observed_pd"][12])
    assert all(get_checks(report).values())


def test_expected_defaults_sum_the_hazards_while_at_risk(version, report):
    model, months = TrainedModel.from_version(version), range(1, 49)
    pds = model.predict_cumulative_pd(NEW_LOANS, months=months)
    survival = 1 - pds - model.predict_cumulative_prepayment(NEW_LOANS, months=months)
    hazards = np.diff(pds, prepend=0) / np.c_[np.ones(len(pds)), survival[:, :-1]]
    expected = hazards[NEW_LOANS["months"].to_numpy()[:, None] >= months].sum()
    for key in ("defaults_by_age", "defaults_by_grade"):
        totals = pl.DataFrame(report["term_structure"][key]).select("actual", "expected").sum()
        assert totals.row(0) == pytest.approx(((NEW_LOANS["status"] == "default").sum(), expected))


@pytest.mark.parametrize("model_has_prepayment", [True, False])
def test_expected_defaults_hold_if_one_side_lacks_prepayment_times(model_has_prepayment, tmp_path):
    def generate_table(seed, has_prepayment):
        ages = np.random.default_rng(seed).integers(1, 49, 12_000)
        scenario = replace(SCENARIOS["constant"], prepayment_factor=3, default_factor=2)
        loans, _ = generate_loans(scenario, len(ages), seed, observed_months=60)
        is_open = (pl.col("months") > ages) | (pl.col("status") == "prepaid") & (not has_prepayment)
        return loans.with_columns(
            status=pl.when(is_open).then(pl.lit("open")).otherwise("status"),
            months=pl.when(is_open).then(pl.Series(ages)).otherwise("months"),
        )

    settings = SETTINGS | {"pairs": 0, "prepaid": "prepaid" if model_has_prepayment else ()}
    version = train(generate_table(0, model_has_prepayment), **settings).save(tmp_path)
    report = validate(
        version,
        generate_table(1, not model_has_prepayment),
        prepaid=None if model_has_prepayment else ["prepaid"],
    )
    counts = pl.DataFrame(report["term_structure"]["defaults_by_age"])
    assert counts["actual"].sum() / counts["expected"].sum() == pytest.approx(1, abs=0.08)
    assert get_checks(report)["term_structure"]


def test_auc_with_censoring_estimates_the_auc_without_it(version):
    complete = NEW_LOANS.filter((pl.col("status") != "open") | (pl.col("months") >= 24))
    labels = (complete["status"] == "default") & (complete["months"] <= 24)
    pds = TrainedModel.from_version(version).predict_cumulative_pd(complete, months=[24])
    cutoff = pl.int_range(pl.len()) % 36 + 1
    censored = complete.with_columns(
        status=pl.when(pl.col("months") > cutoff).then(pl.lit("open")).otherwise("status"),
        months=pl.min_horizontal("months", cutoff),
    )
    for loans, tolerance in ((complete, 1e-9), (censored, 0.03)):
        horizons = validate(version, loans)["term_structure"]["horizons"]
        (auc,) = (row["auc"]["value"] for row in horizons if row["months"] == 24)
        assert auc == pytest.approx(roc_auc_score(labels, pds[:, 0]), abs=tolerance)


def test_wrong_curve_fails_although_the_horizon_is_right(version):
    is_late = (pl.col("months") > 12) & (pl.col("status") == "prepaid")
    loans = NEW_LOANS.with_columns(
        status=pl.when(is_late).then(pl.lit("default")).otherwise("status")
    )
    checks = get_checks(validate(version, loans))
    assert (checks["calibration"], checks["term_structure"]) == (True, False)


@pytest.mark.parametrize("key", ["defaults_by_age", "prepayments_by_age", "defaults_by_grade"])
@pytest.mark.parametrize(("other_count", "passes"), [(500, False), (5_000, True)])
def test_gap_fails_only_if_it_is_material(version, key, other_count, passes):
    counts = (
        EventCount(label="A", actual=other_count, expected=other_count, dispersion=1),
        EventCount(label="B", actual=3, expected=40, dispersion=1),
    )
    evidence = version.evidence.curves.model_copy(update={key: counts})
    assert check_curves(evidence, PassLevels()).passed == passes


def test_training_data_is_recognised_and_page_renders(version):
    report = validate(version, LOANS)
    assert report["file"]["is_training_data"]
    assert report["term_structure"] == validate(version)["term_structure"]
    page = " ".join(render_validation_page(report).split())
    assert "Defaults by age" in page
    assert "held-out rows of a data frame whose outcome at the horizon is known, with" in page


def test_single_horizon_version_is_compared_at_its_horizon(version, tmp_path):
    known = LOANS.filter((pl.col("status") != "open") | (pl.col("months") >= 24))
    labels = (pl.col("status") == "default") & (pl.col("months") <= 24)
    single = train(
        known.with_columns(y=labels).drop("status", "months"), "y", horizon_months=24, pairs=0
    )
    report = validate(version, NEW_LOANS, against=single.save(tmp_path / "models"))
    (horizon,) = (row for row in report["term_structure"]["horizons"] if row["months"] == 24)
    assert report["against"]["horizon_months"] == 24
    assert report["against"]["own"]["auc"] == pytest.approx(horizon["auc"]["value"])


@pytest.mark.system
def test_well_specified_models_pass_the_checks_95_times_in_100():
    models = (
        train(generate_loans(scenario, 4_000, seed)[0], **SETTINGS)
        for scenario in SCENARIOS.values()
        for seed in range(20)
    )
    assert sum(all(check.passed for check in model.metrics.checks) for model in models) >= 95
