import html
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy import stats
from sklearn import metrics

from pdscore.model_store import Store
from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.odds import sigmoid
from pdscore.training import train
from pdscore.training.data.synthetic import TARGET, synthetic_book
from pdscore.training.report.validation import validate
from pdscore.training.report.validation_page import render_validation_page
from tests.training.report.datasets import PRICING, SETTINGS, generate_loans, predict_pds

FORMAT_1 = Path(__file__).parents[2] / "frozen/0.1.0/models"


def test_stored_aggregates_match_held_out_metrics(version):
    report, held_out = validate(version), generate_loans(0)[2_000:]
    y, pd = held_out[TARGET].to_numpy(), predict_pds(version, held_out)
    assert report["verdict"]["level"] == "passed"
    assert report["ranking"]["auc"]["value"] == pytest.approx(metrics.roc_auc_score(y, pd))
    assert report["calibration"]["brier"] == pytest.approx(metrics.brier_score_loss(y, pd))
    for row in report["decisions"]:
        cells = ("true_negatives", "false_positives", "false_negatives", "true_positives")
        expected = metrics.confusion_matrix(y, pd > row["threshold"]).ravel().tolist()
        assert [row[cell] for cell in cells] == expected
    grade = version.model.scale.find_grade_indices(pd)
    for index, row in enumerate(report["calibration"]["grades"]):
        count, defaults = np.sum(grade == index), y[grade == index].sum()
        assert (row["loans"], row["defaults"]) == (count, defaults)
        if count:
            p = stats.beta.cdf(pd[grade == index].mean(), defaults + 0.5, count - defaults + 0.5)
            assert row["jeffreys_p"] == pytest.approx(p)
    json.dumps(report, allow_nan=False)


def test_training_file_uses_held_out_rows(version, data_directory):
    report = validate(version, data_directory / "loans.csv")
    assert (report["data"]["judged_on"], report["data"]["rows"]) == ("held-out", 500)
    assert sum(group["loans"] for group in report["audit"][0]["groups"]) == 500


def test_training_file_copy_uses_held_out_rows(version):
    report = validate(version, generate_loans(0).reverse())
    assert (report["data"]["judged_on"], report["file"]["rows"]) == ("held-out", 500)


def test_metrics_exclude_training_rows(version):
    new = pl.concat([generate_loans(0)[2_000:2_100], generate_loans(1)[:900]])
    mixed = pl.concat([generate_loans(0)[:700], new])
    options = {"pricing": PRICING, "incumbent": "bureau_score"}
    report, clean = (validate(version, frame, **options) for frame in (mixed, new))
    for section in ("ranking", "calibration", "strategy", "fields", "drift", "audit", "incumbent"):
        assert report[section] == clean[section]
    assert report["verdict"]["filters"] == ["Left out 700 rows that this model was trained on."]
    with pytest.raises(DataError, match="trained on every row"):
        validate(version, generate_loans(0)[:700])


def test_zero_holdout_disables_audit(tmp_path):
    frame = generate_loans(0, 600)
    version = train(frame, **SETTINGS, holdout=0).save(tmp_path)
    assert validate(version, frame)["audit"] == []
    for options in ({"audit": ["home"]}, {"incumbent": "income"}):
        with pytest.raises(DataError, match="not trained on"):
            validate(version, frame, **options)


def test_understated_risk_is_first_caution(version):
    new_loans = generate_loans(1)
    extra = generate_loans(2).filter(pl.col(TARGET) == 1)[:45]
    verdict = validate(version, pl.concat([new_loans, extra]))["verdict"]
    assert verdict["level"] == "caution"
    assert verdict["findings"][0].startswith("It understates the risk by more than chance")


def test_page_shows_pass_levels_and_filters(version):
    new_loans = generate_loans(1).with_columns(pl.when(pl.col("period") >= 40).then(TARGET))
    page = render_validation_page(validate(version, new_loans))
    assert "Filters in force:</b> Left out 40 loans with no label" in page
    assert "within a factor of 1.25" in page
    assert "AUC above 0.5, at p ≤ 0.05" in page


@pytest.mark.system
def test_strategy_table_matches_direct_sums(version):
    new_loans = generate_loans(1).with_columns(
        amount=np.random.default_rng(0).uniform(2e3, 2e4, 2_500)
    )
    new_loans[0, "amount"] = None
    report = validate(version, new_loans, pricing={"exposure": "amount", "lgd": 0.6, "profit": 900})
    new_loans = new_loans[1:]
    y, pd, loss = (
        new_loans[TARGET].to_numpy(),
        predict_pds(version, new_loans),
        0.6 * new_loans["amount"].to_numpy(),
    )
    rows = report["strategy"]["rows"]
    for row in rows:
        approved = pd <= (900 / (900 + loss) if row["priced"] else row["cut_off"])
        assert row["approval_rate"] == pytest.approx(approved.mean())
        assert row["default_rate"] == pytest.approx(y[approved].mean())
        for name, risk in (("expected_profit", pd), ("realised_profit", y)):
            assert row[name] == pytest.approx(
                np.mean(approved * (900.0 * (1 - risk) - loss * risk))
            )
    assert max(rows, key=lambda row: row["expected_profit"])["priced"]
    assert [round(row["approval_rate"], 2) for row in rows if not row["priced"]][-2:] == [0.95, 1]
    assert "1 row that cannot be priced: exposure" in report["verdict"]["filters"][0]
    assert "(priced)" in render_validation_page(report)


def test_pricing_without_data_uses_stored_counts(version):
    (row,) = (x for x in validate(version, pricing=PRICING)["strategy"]["rows"] if x["priced"])
    assert row["cut_off"] == 0.125
    assert row["approval_rate"] == pytest.approx(
        np.mean(predict_pds(version, generate_loans(0)[2_000:]) <= 0.125), abs=0.01
    )
    assert not validate(version, pricing={"threshold": 0.1})["strategy"]["has_profit"]
    with pytest.raises(SettingsError, match="column income needs new loans"):
        validate(version, pricing={"exposure": "income", "lgd": 0.5, "profit": 9})


@pytest.mark.system
def test_unlabelled_file_reports_drift_and_approvals(version):
    applicants = generate_loans(1).drop(TARGET)
    assert validate(version, applicants)["verdict"]["cautions"] == []
    applicants = applicants.with_columns(pl.col("income") / 2)
    report = validate(version, applicants, pricing=PRICING)
    assert "income" in [shift["field"] for shift in report["drift"] if shift["shifted"]]
    assert any("income is lower than at training" in x for x in report["verdict"]["cautions"])
    assert report["ranking"] == validate(version)["ranking"]
    (priced,) = (row for row in report["strategy"]["rows"] if row["priced"])
    assert priced["approval_rate"] == pytest.approx(
        np.mean(predict_pds(version, applicants) <= 0.125)
    )
    assert priced["default_rate"] is priced["realised_profit"] is None
    assert report["audit"][0]["groups"][0]["observed_rate"] is None
    assert "has no outcomes" in render_validation_page(report)
    for options in ({"target": "dflt"}, {"incumbent": "income"}):
        with pytest.raises(DataError, match=r"no column .*the outcome"):
            validate(version, applicants, **options)


@pytest.mark.parametrize("stored", [True, False])
def test_field_bins_match_evaluated_loans(version, stored):
    frame = generate_loans(0)[2_000:] if stored else generate_loans(1)
    y, pd = frame[TARGET].to_numpy(), predict_pds(version, frame)
    for field in validate(version, None if stored else frame)["fields"]:
        cells, counts = frame[field["field"]], []
        for row in field["bins"]:
            if row["kind"] == "range":
                low, high = (row[end] for end in ("low", "high"))
                inside = (cells > (-np.inf if low is None else low)) & (
                    cells <= (np.inf if high is None else high)
                )
            else:
                inside = cells.is_null() if row["kind"] == "missing" else cells == row["label"]
            inside = inside.fill_null(False).to_numpy()
            assert (row["loans"], row["defaults"]) == (inside.sum(), y[inside].sum())
            if inside.any():
                assert row["mean_pd"] == pytest.approx(pd[inside].mean())
                counts.append(np.bincount(y[inside], minlength=2))
        goods, bads = np.transpose(counts)
        assert goods.sum() + bads.sum() == len(frame)
        if goods.all() and bads.all():
            assert field["iv"] == pytest.approx(
                stats.entropy(goods, bads) + stats.entropy(bads, goods)
            )


def test_points_sum_to_score_without_pairs(weaker_version):
    new_loans = generate_loans(1)
    report = validate(weaker_version, new_loans)
    field_points = sum(row["points"] * row["loans"] for x in report["fields"] for row in x["bins"])
    pd = predict_pds(weaker_version, new_loans)
    points = 600 + 20 * np.log2((1 - pd) / pd / 50)
    assert report["base_points"] + field_points / len(new_loans) == pytest.approx(points.mean())


def test_steep_segment_gets_separate_bins(tmp_path):
    random = np.random.default_rng(0)
    x = random.uniform(0, 100, 20_000)
    frame = pl.DataFrame({"x": x, "y": random.random(20_000) < np.where(x > 96, 0.7, 0.05)})
    (field,) = validate(train(frame, target="y").save(tmp_path))["fields"]
    assert field["shape"].startswith("PD rises")
    assert field["bins"][-1]["low"] > 94
    assert field["bins"][-1]["observed_rate"] == pytest.approx(0.7, abs=0.2)


def test_curve_against_observed_trend_is_flagged(tmp_path):
    random = np.random.default_rng(0)
    income, noise = random.standard_normal((2, 8_000))
    debt = income + noise / 2
    defaults = random.random(8_000) < sigmoid(debt - 2 * income - 2)
    frame = pl.DataFrame({"income": income, "debt": debt, "y": defaults})
    report = validate(train(frame, target="y", basis="linear").save(tmp_path))
    assert [field["field"] for field in report["fields"] if field["against_trend"]] == ["debt"]
    assert any("default rates for debt." in x for x in report["verdict"]["findings"])


@pytest.mark.system
def test_page_explains_field_selection(tmp_path):
    frame = generate_loans(0).with_columns(noise=np.random.default_rng(9).random(2_500))
    report = validate(train(frame, **SETTINGS).save(tmp_path))
    page, choices = html.unescape(render_validation_page(report)), report["selection"]["fields"]
    assert "noise" in [choice["name"] for choice in choices if not choice["kept"]]
    assert all(choice["why"] in page for choice in choices)
    assert all(x["shape"] in page and x["reasons"][0]["text"] in page for x in report["fields"])
    assert "Validation loss by number of fields" in page
    assert page.index('id="fields"') < page.index('id="pca"')


def test_included_age_is_checked_by_default(tmp_path):
    random = np.random.default_rng(0)
    age = random.integers(20, 85, 3_000)
    frame = pl.DataFrame({"age": age, "y": random.random(3_000) < sigmoid((age - 80) / 20)})
    model = train(frame, target="y", include="age")
    (caution,) = model.metrics.cautions
    assert caution.startswith("Applicants of 62 and over can fare worse")
    assert validate(model.save(tmp_path))["verdict"]["cautions"] == [caution]


@pytest.mark.system
def test_vintages_are_plotted_and_immature_loans_are_caution(tmp_path):
    settings = {"target": TARGET, "date": "applied_on", "horizon_months": 12, "basis": "linear"}
    training_loans, evaluation_loans = (
        synthetic_book(8_000, seed=seed, fields=3).frame for seed in (0, 1)
    )
    version = train(training_loans, **settings).save(tmp_path)
    assert "Default rate by vintage" in render_validation_page(validate(version))
    is_young = pl.col("applied_on") > pl.date(2024, 6, 30)
    evaluation_loans = evaluation_loans.with_columns(
        pl.when(is_young).then(0).otherwise(TARGET).alias(TARGET)
    )
    assert any(
        "look immature" in x for x in validate(version, evaluation_loans)["verdict"]["cautions"]
    )
    verdict = validate(version, evaluation_loans, as_of="2025-06-30")["verdict"]
    assert not any("look immature" in x for x in verdict["cautions"])
    assert verdict["filters"]


@pytest.mark.system
def test_format_1_page_lists_missing_records():
    store = Store(FORMAT_1)
    for number in store.versions():
        report = validate(store.load(number), pricing=PRICING)
        json.dumps(report, allow_nan=False)
        assert "lacks a record of its training rows" in render_validation_page(report)
        assert all(field["bins"] and field["iv"] is None for field in report["fields"])


def test_realised_costs_match_direct_sums(version):
    new_loans = generate_loans(1).select(*version.scorer.names, TARGET)
    y, pd = new_loans[TARGET].to_numpy(), predict_pds(version, new_loans)
    (row,) = validate(version, new_loans, pricing=PRICING)["decisions"]

    def compute_cost(declined):
        return np.where(declined, 1000.0 * (1 - y), 7000.0 * y).mean()

    assert row["cost_per_loan"] == pytest.approx(
        {
            "threshold": compute_cost(pd > 0.125),
            "half": compute_cost(pd > 0.5),
            "approve_all": compute_cost(False),
            "decline_all": compute_cost(True),
        }
    )


def test_rejected_rows_are_counted_and_located(version, tmp_path):
    new_loans = generate_loans(1)
    new_loans[3, "home"] = new_loans[4, "home"] = "boat"
    new_loans[4, "income"] = None
    new_loans.write_csv(tmp_path / "new.csv")
    report = validate(version, tmp_path / "new.csv")
    rejections = report["data"]["refused"]
    assert (report["data"]["rows"], rejections["rows"]) == (2_498, 2)
    locations = [(cause["field"], cause["first"]) for cause in rejections["causes"]]
    assert locations == [("home", ["line 5", "line 6"]), ("income", ["line 6"])]
    assert report["verdict"]["level"] == "caution"
    with pytest.raises(DataError, match="refuses every row: home"):
        validate(version, new_loans.with_columns(home=pl.lit("boat")))


def test_excess_defaults_fail_calibration(version):
    new_loans = generate_loans(1)
    new_loans = pl.concat([new_loans, *[new_loans.filter(pl.col(TARGET) == 1)] * 2])
    verdict = validate(version, new_loans)["verdict"]
    assert verdict["headline"] == "Version 1 fails the calibration check on this data."
    assert "PDs are too low" in verdict["findings"][0]


def test_single_outcome_file_has_no_ranking(version, weaker_version):
    report = validate(
        version, generate_loans(1).filter(pl.col(TARGET) == 0)[:20], against=weaker_version
    )
    assert report["ranking"] is None
    json.dumps(report, allow_nan=False)


def test_pca_distinguishes_signal_from_variance(tmp_path):
    random = np.random.default_rng(0)
    common, gap = random.standard_normal((2, 4_000))
    frame = pl.DataFrame({"a": common + 0.2 * gap, "b": common - 0.2 * gap})
    frame = frame.with_columns(y=random.random(4_000) < sigmoid(gap - 1))
    report = validate(train(frame, target="y", basis="linear").save(tmp_path))
    pca = report["pca"]
    assert pca["variance_shares"] == pytest.approx([0.96, 0.04], abs=0.01)
    assert pca["signal_shares"] == pytest.approx([0, 1], abs=0.02)
    assert (pca["needed_for_90"], pca["needed_for_95"]) == (1, 1)
    assert np.abs(pca["loadings"]["a"]) == pytest.approx([0.5**0.5] * 2)
    per_unit = {row["field"]: np.log(row["odds_ratio_per_unit"]) for row in report["fields"]}
    assert per_unit == pytest.approx({"a": 2.5, "b": -2.5}, rel=0.15)


def test_unknown_age_column_raises(version):
    with pytest.raises(DataError, match="no column agee"):
        validate(version, age="agee")
    assert not validate(version, age="period")["age"]["scored"]


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        (["home"], {"holdout": 0}),
        (["income"], {"basis": "linear", "base_rate": 0.01}),
        (["income", "home", "period"], {"weight": "period", "components": 1}),
    ],
)
@pytest.mark.system
def test_edge_case_models_render(tmp_path, columns, settings):
    frame = generate_loans(0, 400).select(*columns, TARGET, "sex")
    version = train(frame, target=TARGET, audit="sex", **settings).save(tmp_path)
    new = frame[1:2].with_columns(pl.col("^income$") + 0.5) if "income" in columns else None
    for data in (None, frame, new, None if new is None else new.drop(TARGET)):
        report = validate(version, data)
        json.dumps(report, allow_nan=False)
        assert report["verdict"]["headline"] in render_validation_page(report)


def test_base_rate_metrics_describe_population(data_directory, tmp_path):
    shifted = train(data_directory / "loans.csv", **SETTINGS, base_rate=0.02).save(tmp_path)
    held_out, rate = generate_loans(0)[2_000:], generate_loans(0)[TARGET][:2_000].mean()
    y, pd = held_out[TARGET].to_numpy(), predict_pds(shifted, held_out)
    weights = np.where(y, 0.02 / rate, 0.98 / (1 - rate))
    grade_weights = np.bincount(shifted.model.scale.find_grade_indices(pd), weights, 10)
    for data in (None, data_directory / "loans.csv"):
        report = validate(shifted, data)
        assert report["ranking"]["pr_area"] == pytest.approx(
            metrics.average_precision_score(y, pd, sample_weight=weights)
        )
        assert report["calibration"]["concentration"]["variation"] == pytest.approx(
            stats.variation(grade_weights)
        )
        assert report["strategy"]["rows"][-1]["default_rate"] == pytest.approx(
            np.average(y, weights=weights)
        )
    served = validate(shifted, generate_loans(1))["calibration"]["mean_pd"]
    assert served == pytest.approx(predict_pds(shifted, generate_loans(1)).mean())


def test_different_outcome_for_training_file_raises(data_directory, version):
    data = data_directory / "loans.csv"
    assert validate(version, data, target=TARGET, bad=["1"]) == validate(version, data)
    for labels in ({"bad": ["0"]}, {"target": "sex", "bad": ["F"]}):
        with pytest.raises(SettingsError, match="outcome that training used"):
            validate(version, data, **labels)


def test_drift_names_absent_level(tmp_path):
    random = np.random.default_rng(0)
    shop = random.choice(list("abcdefgh"), 6_000)
    defaults = random.random(6_000) < np.where(np.isin(shop, list("abc")), 0.3, 0.1)
    frame = pl.DataFrame({"shop": shop, "y": defaults, "id": np.arange(6_000)})
    version = train(frame[:3_000], target="y").save(tmp_path)
    _, shift = validate(version, frame[3_000:].filter(pl.col("shop") != "c"))["drift"]
    assert "it is c in 0% of applications, down from 1" in shift["description"]


def test_drift_reports_absent_nulls_as_mix(version):
    frame = generate_loans(1, 5_000).drop_nulls("months_employed")
    (shift,) = [x for x in validate(version, frame)["drift"] if x["field"] == "months_employed"]
    assert (shift["movement"], shift["values"], shift["share"]) == ("mix", "missing", 0)
