import numpy as np
import polars as pl
import pytest
from sklearn import metrics
from statsmodels.stats.proportion import confint_proportions_2indep

from pdscore.model_store import Store
from pdscore.scoring.errors import SettingsError
from pdscore.training.data.dataset import Outcomes
from pdscore.training.data.synthetic import TARGET
from pdscore.training.evaluation.metrics import ScoredLoans
from pdscore.training.evaluation.strategy import Policy
from pdscore.training.report.equal_approval import approve_equally
from pdscore.training.report.validation import validate
from pdscore.training.report.validation_page import render_validation_page
from tests.training.datasets import build_frame, train_model
from tests.training.report.datasets import PRICING, generate_loans, predict_pds


def test_audit_groups_by_levels_and_bands(version):
    new_loans = generate_loans(1)
    new_loans[0, "sex"] = None
    report = validate(version, new_loans, pricing=PRICING, audit="Period")
    sex, period = (column["groups"] for column in report["audit"])
    women = new_loans.filter(pl.col("sex") == "F")
    y, pd = women[TARGET], predict_pds(version, women)
    assert [group["group"] for group in sex] == ["F", "M", "(missing)"]
    assert sex[0]["approval_rates"] == pytest.approx([np.mean(pd <= 0.125)])
    assert sex[0]["auc"]["value"] == pytest.approx(metrics.roc_auc_score(y, pd))
    assert (sex[0]["mean_pd"], sex[0]["observed_rate"]) == pytest.approx((pd.mean(), y.mean()))
    assert [(group["group"], group["loans"]) for group in period[:1]] == [("0 to 499", 500)]
    assert not any("adverse impact" in text for text in report["verdict"]["cautions"])
    assert all(proxy["auc"] < 0.55 for proxy in report["audit"][0]["proxies"])


def test_adverse_impact_and_proxies_need_no_outcomes(version):
    applicants = generate_loans(1).drop(TARGET)
    signal = applicants["utilisation"].to_numpy()
    noisy = signal + np.random.default_rng(0).normal(0, signal.std() / 2, len(signal))
    is_b = noisy > np.quantile(noisy, 0.7)
    applicants = applicants.with_columns(sex=np.where(is_b, "b", "a"))
    report = validate(version, applicants, pricing=PRICING)
    (audit,), approved = report["audit"], predict_pds(version, applicants) <= 0.125
    a, b = audit["groups"]
    ratio = approved[is_b].mean() / approved[~is_b].mean()
    assert (a["impact_ratios"], b["impact_ratios"]) == ([1], [pytest.approx(ratio)])
    counts = (approved[is_b].sum(), is_b.sum(), approved[~is_b].sum(), (~is_b).sum())
    expected = confint_proportions_2indep(*counts, compare="ratio", method="log")
    assert b["impact_intervals"][0] == pytest.approx(expected, abs=0.006)
    assert any(f"sex = b is {ratio:.2f}" in text for text in report["verdict"]["cautions"])
    proxy = audit["proxies"][0]
    assert proxy["field"] == "utilisation"
    assert proxy["auc"] == pytest.approx(metrics.roc_auc_score(is_b, signal), abs=0.02)


def add_groups(loans):
    """Make `sex` depend on utilisation, so that the groups are approved at different rates."""
    noise = np.random.default_rng(0).normal(0, loans["utilisation"].std(), len(loans))
    noisy = loans["utilisation"].to_numpy() + noise
    return loans.with_columns(sex=np.where(noisy > np.median(noisy), "b", "a"))


def compute_ratio(risk, count, is_member):
    """Return the impact ratio of approving the `count` rows with the lowest `risk`."""
    approved = np.argsort(np.argsort(risk)) < count
    return approved[is_member].mean() / approved[~is_member].mean()


def test_small_group_is_the_reference_only_if_chosen(version):
    applicants = generate_loans(1, 6_000).drop(TARGET)
    pd = predict_pds(version, applicants)
    sex = applicants["sex"].to_numpy().copy()
    sex[np.argsort(pd)[:59]] = "X"
    applicants = applicants.with_columns(sex=sex)
    rates = {name: np.mean(pd[sex == name] <= 0.125) for name in "FMX"}
    for reference, expected in (({}, max("FM", key=rates.get)), ({"Sex": "x"}, "X")):
        report = validate(version, applicants, pricing=PRICING, reference=reference)
        (audit,) = report["audit"]
        assert audit["reference"] == expected
        ratios = [group["impact_ratios"][0] for group in audit["groups"]]
        assert ratios == pytest.approx([rate / rates[expected] for rate in rates.values()])
        cautions = [text for text in report["verdict"]["cautions"] if "adverse impact" in text]
        assert [text.endswith("reference group is X.") for text in cautions] == [True] * len(
            reference
        )


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ({"sex": "Z"}, "sex has no group Z .* Its groups are F, M"),
        ({"home": "rent"}, "home, which is not audited"),
        ("sex=M", "reference must be like"),
    ],
)
def test_invalid_reference_is_rejected(version, reference, message):
    with pytest.raises(SettingsError, match=message):
        validate(version, generate_loans(1, 300), reference=reference)


@pytest.mark.parametrize("has_outcomes", [True, False])
def test_versions_are_compared_at_equal_approval(version, weaker_version, has_outcomes):
    loans = add_groups(generate_loans(1))
    data = loans if has_outcomes else loans.drop(TARGET)
    report = validate(version, data, pricing=PRICING, against=weaker_version)
    against, is_b = report["audit"][0]["against"], (loans["sex"] == "b").to_numpy()
    count = np.sum(predict_pds(version, loans) <= 0.125)
    assert against["approval_rates"] == pytest.approx([count / len(loans)])
    for ratios, model in ((against["own"], version), (against, weaker_version)):
        expected = compute_ratio(predict_pds(model, loans), count, is_b)
        assert ratios["impact_ratios"]["b"] == pytest.approx([expected], abs=0.002)
    assert (report["against"] is not None) == has_outcomes
    assert any(
        f"against {expected:.2f} approving" in text for text in report["verdict"]["findings"]
    )
    assert "beside version 2, at equal approval" in render_validation_page(report)


def test_dropping_a_field_removes_its_curve_and_pairs(tmp_path):
    def generate_table(seed):
        x, z, noise = np.random.default_rng(seed).normal(size=(3, 4_000))
        kind = np.where(z > 0, "high", "low")
        columns = {"x": x, "kind": kind, "n": noise, "band": np.where(x + noise > 0, "<b>", "a")}
        return build_frame(columns, x * (0.3 + 1.5 * (z > 0)) + (z > 0) + noise / 2 - 2.5, seed)

    model = train_model(generate_table(0), audit="band", unknown="average", shapes="free")
    assert model.artifact.model.pairs
    model.save(tmp_path)
    version, loans = Store(tmp_path).load(1), generate_table(1)
    report = validate(version, loans, pricing=PRICING)
    count, is_b = np.sum(model.predict_pd(loans) <= 0.125), (loans["band"] == "<b>").to_numpy()
    rows = report["audit"][0]["without_fields"]
    assert (rows[0]["field"], len(rows)) == ("x", 3)
    for row in rows:
        # The scorer puts a null that training never saw at the field's average.
        pd = model.predict_pd(
            loans.with_columns(pl.lit(None, loans[row["field"]].dtype).alias(row["field"]))
        )
        assert row["auc"] == pytest.approx(metrics.roc_auc_score(loans["y"], pd), abs=1e-6)
        expected = {
            "group": "<b>",
            "impact_ratio": pytest.approx(compute_ratio(pd, count, is_b), abs=0.005),
        }
        assert row["lowest"] == [expected]
    assert "&lt;b&gt;:" in render_validation_page(report)


def test_ties_and_thresholds_by_loan_keep_the_approval_rate():
    scored = ScoredLoans(
        np.array([-3.0, -2, -1, 0]), Outcomes(np.zeros(4, bool), np.arange(1.0, 5))
    )
    shared, by_loan = (Policy({}, np.array(x), None) for x in ([0.2], [0.01, 0.01, 0.9, 0.01]))
    tied, own = approve_equally(np.zeros(4), scored, [shared, by_loan])
    assert tied == pytest.approx([(1 + 2) / 10] * 4)
    assert own == pytest.approx([0, 0, 1, 0])
