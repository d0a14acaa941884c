import asyncio
import json
import shutil
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from typer.testing import CliRunner

from pdscore.cli.main import app
from pdscore.model_store import Store
from pdscore.model_store.evidence import Check
from pdscore.scoring.errors import DataError, SettingsError, StoreError
from pdscore.scoring.odds import logit, sigmoid
from pdscore.scoring.stats.drift import compare_with_training
from pdscore.training import TrainedModel, recalibrate, train
from pdscore.training.data.synthetic import DATE, ID, TARGET, synthetic_book
from pdscore.training.fitting.fitted import compute_standardized_columns
from pdscore.training.recalibration.dataset import RecalibrationDataset
from pdscore.training.recalibration.fit import fit_recalibration
from pdscore.training.settings import load_evaluation_settings
from tests.lender import START, Clock, add_calendar_months, lend_over_http, post_outcomes
from tests.serving import open_client

FROZEN = Path(__file__).parents[1] / "frozen" / "0.1.0"


def generate_loans(rows, seed, truth=lambda pd: pd):
    dataset = synthetic_book(rows, seed=seed)
    defaults = np.random.default_rng(seed + 1000).random(rows) < truth(dataset.true_pd)
    return dataset.frame.drop(ID, DATE).with_columns(pl.Series(TARGET, defaults))


def distort_pd(pd):
    return sigmoid(0.7 * logit(pd) - 0.1)


@pytest.fixture(scope="module")
def parent():
    return train(generate_loans(8000, 0), TARGET, horizon_months=12)


@pytest.fixture
def store(tmp_path, parent):
    parent.save(tmp_path / "models")
    return Store(tmp_path / "models")


@pytest.fixture
def run(store, tmp_path):
    def run(command, *arguments):
        argv = []
        for argument in arguments:
            if isinstance(argument, pl.DataFrame):
                argument.write_csv(argument := tmp_path / "loans.csv")
            argv.append(str(argument))
        argv += ["--store", store.location]
        result = CliRunner().invoke(app, [command, *argv], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in argv else " ".join(result.stdout.split())

    return run


def encode_frame(version, frame):
    return version.scorer.encode(frame.select(version.scorer.names).to_dicts())


def test_fit_matches_scikit_learn_and_calibrates_new_loans(run, store, parent):
    new_loans, next_year = (
        generate_loans(20_000, 1, distort_pd),
        generate_loans(20_000, 2, distort_pd),
    )
    result = run("recalibrate", new_loans, "--json")
    calibration, old = result["recalibration"], logit(parent.predict_pd(new_loans))
    peer = LogisticRegression(C=1e9).fit(old[:, None], new_loans[TARGET])
    assert (calibration["slope"], calibration["intercept"]) == pytest.approx(
        (peer.coef_[0, 0], peer.intercept_[0]), abs=0.07
    )
    assert (calibration["parent"], calibration["parent_sha256"]) == (1, store.load(1).sha256)
    assert (result["version"], result["champion"], result["metrics"]["rows"]) == (2, False, 4000)
    child = TrainedModel.load(store, 2)
    assert logit(child.predict_pd(new_loans)) == pytest.approx(
        calibration["slope"] * old + calibration["intercept"]
    )
    assert child.predict_pd(next_year).mean() == pytest.approx(next_year[TARGET].mean(), rel=0.06)
    approval_change = next(change for change in result["approvals"] if change["threshold"] == 0.1)
    rates = [np.mean(model.predict_pd(new_loans) <= 0.1) for model in (parent, child)]
    assert [approval_change["before"], approval_change["after"]] == pytest.approx(rates)
    assert not store.promote(2).breaking


@pytest.mark.system
def test_artifact_is_consistent_after_recalibration(run, store, tmp_path):
    new_loans, fresh = generate_loans(6000, 1, distort_pd), generate_loans(6000, 2)
    run("recalibrate", new_loans, "--base-rate", 0.08)
    old, new = store.load(1), store.load(2)
    slope, values = new.provenance.recalibration.slope, encode_frame(new, fresh)
    before, after = (version.scorer.score(values, explain=True) for version in (old, new))
    assert (new.model.fields, new.model.reason_codes) == (old.model.fields, old.model.reason_codes)
    assert after.contributions == pytest.approx(slope * before.contributions)
    for band in new.model.bands:
        assert band.log_odds == pytest.approx(new.model.baseline + sum(band.contributions))

    pipeline, calibration = new.pipeline, new.pipeline.calibrator
    components = compute_standardized_columns(pipeline, new.model.fields, values) @ np.transpose(
        pipeline.loadings
    )
    raw = pipeline.intercept + components @ pipeline.weights
    assert (
        calibration.slope * raw + calibration.intercept + calibration.base_rate_shift
        == pytest.approx(after.log_odds)
    )
    psis = [
        compare_with_training(version.scorer, version.reference, values)[0].psi
        for version in (old, new)
    ]
    assert psis[1] == pytest.approx(psis[0])

    both = pl.concat([generate_loans(8000, 0), new_loans, fresh])
    assert run("report", both, "--version", 2, "--json")["data"]["rows"] == 1600 + 1200 + 6000
    run("report", "--version", 2, "--output", page := tmp_path / "report.html")
    assert "ecalibrated from version 1" in page.read_text()
    run("export", "--version", 2, "--format", "csv", "--output", tmp_path / "table.csv")


def test_parent_training_rows_are_excluded(run):
    result = run(
        "recalibrate", pl.concat([generate_loans(8000, 0), generate_loans(2000, 1)]), "--json"
    )
    assert result["split"]["training_rows"] + result["split"]["held_out_rows"] == 1600 + 2000
    assert "Left out 6,400 loans that version 1 was fitted to." in result["notes"]


def test_level_only_keeps_slope_and_fails_check_if_wrong(run, store):
    flat = generate_loans(20_000, 1, lambda pd: sigmoid(0.3 * logit(pd) - 1.2))
    text = run("recalibrate", flat, "--level-only")
    assert store.load(2).model.curves == store.load(1).model.curves
    assert "calibration FAILED: PDs are too extreme" in text
    with pytest.raises(StoreError, match="failed its checks"):
        store.promote(2)


def test_base_rate_corrects_outcome_based_sample(run, store):
    population = generate_loans(40_000, 1, distort_pd)
    sample = population.filter(pl.col(TARGET) | (pl.int_range(pl.len()) % 5 == 0))
    rate = population[TARGET].mean()
    assert all(
        check["passed"]
        for check in run("recalibrate", sample, "--base-rate", rate, "--json")["metrics"]["checks"]
    )
    assert TrainedModel.load(store, 2).predict_pd(population).mean() == pytest.approx(
        rate, rel=0.04
    )
    with pytest.raises(DataError, match="Give --base-rate"):
        run("recalibrate", sample, "--version", 2)


@pytest.mark.system
def test_population_of_weighted_sample_requires_base_rate(run, store):
    population = generate_loans(20_000, 1)
    sample = population.filter(pl.col(TARGET) | (pl.int_range(pl.len()) % 10 == 0))
    weighted = sample.with_columns(w=pl.when(TARGET).then(1).otherwise(10))
    train(weighted, TARGET, weight="w", pairs=0).save(store)
    with pytest.raises(DataError, match="they had weights"):
        run("recalibrate", population, "--version", 2)
    warnings = run("report", population, "--version", 2, "--json")["verdict"]["cautions"]
    assert any("weighted sample" in warning for warning in warnings)

    rate = population[TARGET].mean()
    run("recalibrate", population, "--version", 2, "--base-rate", rate)
    run("recalibrate", new_loans := generate_loans(10_000, 2), "--version", 2)
    run("recalibrate", pl.concat([new_loans, generate_loans(10_000, 3)]), "--version", 4)
    for version in (3, 4, 5):
        mean_pd = TrainedModel.load(store, version).predict_pd(population).mean()
        assert mean_pd == pytest.approx(rate, rel=0.15)


@pytest.mark.parametrize("from_ledger", [False, True])
@pytest.mark.parametrize("design", [{"base_rate": 0.004}, {"weight": "w"}])
def test_small_sample_with_most_defaults_is_detected(tmp_path, design, from_ledger):
    """The sample is under 1% of the loans."""
    dataset = synthetic_book(100_000, default_rate=0.004, fields=5).frame.drop(ID, DATE)
    sample = dataset.filter((pl.col(TARGET) == 1) | (pl.int_range(pl.len()) % 250 == 0))
    if "weight" in design:
        sample = sample.with_columns(w=250 - 249 * pl.col(TARGET).cast(pl.Int64))
    parent = train(sample, TARGET, basis="linear", unknown="average", **design).save(tmp_path)
    new_loans = RecalibrationDataset.from_file(
        dataset, parent, load_evaluation_settings(parent.provenance.settings)
    )
    if from_ledger:
        new_loans = RecalibrationDataset.from_ledger_loans(
            new_loans.loans, np.zeros(len(dataset), int), parent, ()
        )
    with pytest.raises(DataError, match="--since" if from_ledger else "a file of later loans"):
        fit_recalibration(parent, new_loans)


def test_python_api_recalibrates_and_names_keywords_in_errors(store):
    parent, frame = store.load(), generate_loans(4_000, 1)
    recalibration = recalibrate(parent, frame, level_only=True).artifact.provenance.recalibration
    assert (recalibration.parent, recalibration.slope) == (parent.number, 1)
    with pytest.raises(DataError, match="`target=`"):
        recalibrate(parent, frame.drop(TARGET))


def test_count_table_requires_weight(run, store):
    def generate_scores(rows, seed):
        score = (pl.col("bureau_score") / 20).round() * 20
        return generate_loans(rows, seed).select(score, TARGET).drop_nulls()

    train(generate_scores(4000, 0), TARGET).save(store)
    new_loans = generate_scores(20_000, 1)
    counts = new_loans.group_by(pl.all(), maintain_order=True).len("booked")
    with pytest.raises(DataError, match="Give --weight booked"):
        run("recalibrate", counts, "--version", 2)
    run("recalibrate", counts, "--version", 2, "--weight", "booked")
    mean_pd = TrainedModel.load(store, 3).predict_pd(new_loans).mean()
    assert mean_pd == pytest.approx(new_loans[TARGET].mean(), rel=0.03)


def draw_weighted_sample(population):
    sample = population.filter(pl.col(TARGET) | (pl.int_range(pl.len()) % 5 == 0))
    return sample.with_columns(w=pl.when(TARGET).then(1).otherwise(5))


def test_missing_or_misspelled_weight_is_rejected(run, store):
    population = generate_loans(20_000, 1, distort_pd)
    sample = draw_weighted_sample(population)
    with pytest.raises(DataError, match="Give --weight w"):
        run("recalibrate", sample)
    with pytest.raises((DataError, SettingsError), match=r"wt.*--weight|--weight.*wt"):
        run("recalibrate", sample, "--weight", "wt")
    run("recalibrate", sample, "--weight", "w")
    run("recalibrate", sample, "--one-loan-a-row")
    for version, table in ((2, population), (3, sample)):
        mean_pd = TrainedModel.load(store, version).predict_pd(table).mean()
        assert mean_pd == pytest.approx(table[TARGET].mean(), rel=0.05)


def test_report_uses_recalibration_weights(run, store):
    population = generate_loans(20_000, 1, lambda pd: pd / 2)
    sample = draw_weighted_sample(population)
    held_out = run("recalibrate", sample, "--weight", "w", "--json")["metrics"]

    report = run("report", sample, "--version", 2, "--weight", "w", "--json")
    approve_all_row = report["strategy"]["rows"][-1]
    assert approve_all_row["default_rate"] == pytest.approx(held_out["observed_rate"])
    assert report["against"]["log_loss_lead"]["value"] > 0
    assert not any("weight" in warning for warning in report["verdict"]["cautions"])

    for unweighted in (sample, sample.drop("w"), draw_weighted_sample(generate_loans(20_000, 2))):
        report = run("report", unweighted, "--version", 2, "--json")
        warnings = " ".join(report["verdict"]["cautions"])
        assert "less accurate" not in warnings
        assert "--weight" in warnings
    with pytest.raises((DataError, SettingsError), match="--weight"):
        run("report", sample, "--weight", "wt", "--json")
    with pytest.raises(DataError, match="they had weights"):
        run("recalibrate", population, "--version", 2)


def test_base_rate_is_not_treated_as_weights(run):
    run("recalibrate", new_loans := generate_loans(3000, 1), "--base-rate", 0.02)
    assert not run("report", new_loans, "--version", 2, "--json")["file"]["lacks_sample_weights"]


def test_duplicate_loans_stay_in_one_split(run, store):
    new_loans = generate_loans(3000, 1, distort_pd)
    once = run("recalibrate", new_loans, "--json")
    result = run("recalibrate", pl.concat([new_loans] * 5).with_row_index(), "--json")
    assert result["split"]["method"] == "group"
    assert any("on one side of every split" in note for note in result["notes"])
    assert result["metrics"]["auc"] == pytest.approx(once["metrics"]["auc"])


def test_oversampled_defaults_are_rejected(run, store):
    new_loans = generate_loans(3000, 1)
    oversampled = pl.concat([new_loans, *[new_loans.filter(TARGET)] * 4])
    with pytest.raises(DataError, match=r"Keep one row a loan.*--one-loan-a-row"):
        run("recalibrate", oversampled)
    assert store.versions() == [1]
    result = run("recalibrate", oversampled, "--one-loan-a-row", "--json")
    assert result["split"]["method"] == "stratified"


def test_immature_loans_fail_check_until_excluded(run):
    dataset = synthetic_book(20_000, seed=1).frame.drop(ID)
    is_immature = pl.col(DATE) > date(2024, 1, 1)
    dataset = dataset.with_columns(
        pl.col(TARGET) * (~is_immature | (pl.int_range(pl.len()) % 5 == 0))
    )
    assert "maturity FAILED" in run("recalibrate", dataset, "--date", DATE)
    assert "FAILED" not in run("recalibrate", dataset, "--date", DATE, "--as-of", "2024-12-31")


@pytest.mark.system
def test_report_does_not_treat_immature_loans_as_held_out(run, store):
    train(synthetic_book(3000).frame, TARGET, id=ID, date=DATE, horizon_months=12).save(store)
    dataset = synthetic_book(12_000, seed=1, default_rate=0.12).frame
    is_immature = pl.col(DATE) > date(2023, 12, 31)
    dataset = dataset.with_columns(pl.col(TARGET) * ~is_immature)
    as_of = ("--as-of", "2024-12-31")
    held_out = run("recalibrate", dataset, "--version", 2, *as_of, "--json")["metrics"]

    report = run("report", dataset, "--version", 3, *as_of, "--json")
    assert (report["data"]["judged_on"], report["file"]["rows"]) == ("held-out", held_out["rows"])
    approve_all_row = report["strategy"]["rows"][-1]
    assert approve_all_row["default_rate"] == pytest.approx(held_out["observed_rate"])

    report = run("report", dataset, "--version", 3, "--json")
    immature = len(dataset.filter(is_immature))
    assert (report["data"]["judged_on"], report["data"]["rows"]) == (
        "file",
        held_out["rows"] + immature,
    )
    assert any("Give --as-of" in warning for warning in report["verdict"]["cautions"])


def test_parent_failed_data_check_is_inherited(run, store, parent):
    leak = Check(name="leaks", passed=False, detail="a field knows the outcome")
    metrics = parent.metrics.model_copy(update={"checks": (leak,)})
    store.save(replace(parent.artifact, metrics=metrics))
    for number in (2, 3):
        summary = run("recalibrate", generate_loans(3000, number), "--version", number)
        assert "leaks FAILED: as found in version 2's data: a field knows the outcome" in summary


def test_approval_rates_of_few_applications_have_a_warning(run):
    loans = generate_loans(3000, 1)
    loans = pl.concat(group.head(45) for group in loans.partition_by(TARGET))
    assert "With only 90 applications, these rates are unreliable" in run("recalibrate", loans)


@pytest.mark.system
def test_format_1_version_can_be_parent(run, store, tmp_path):
    shutil.rmtree(store.location)
    shutil.copytree(FROZEN / "models", store.location)
    old = store.load()
    new_loans = generate_loans(5000, 1, distort_pd).rename({TARGET: "bad"})
    text = run("recalibrate", new_loans, "--target", "bad")
    assert "It cannot be known which of these loans version 1 was fitted to" in text
    new = store.load(2)
    assert (new.model.reason_rules, new.model.reason_codes) == (1, old.model.reason_codes)
    assert new.metrics.mean_pd == pytest.approx(new.metrics.observed_rate, rel=0.2)
    run("report", "--version", 2, "--output", tmp_path / "report.html")


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((generate_loans(200, 1),), DataError, "Too few loans"),
        ((generate_loans(200, 1).drop(TARGET),), DataError, "has no outcomes"),
        ((generate_loans(200, 1), "--base-rate", 3), SettingsError, "For 3%, give 0.03"),
        (
            (generate_loans(200, 1), "--since", "2024-01-01"),
            SettingsError,
            "cannot be used with DATA",
        ),
        (("--target", "y"), SettingsError, "--target requires DATA"),
    ],
)
def test_invalid_arguments_save_nothing(run, store, arguments, error, cause):
    with pytest.raises(error, match=cause):
        run("recalibrate", *arguments)
    assert store.versions() == [1]


def test_ledger_supplies_matured_loans_since_level_change(run, store):
    random, clock = np.random.default_rng(0), Clock()

    async def simulate_lending():
        async with open_client(store, clock=clock) as client:
            reports, loan_counts = [], []
            for month, factor in enumerate((1, 1, 2.5)):
                clock.today, dataset = (
                    add_calendar_months(START, month),
                    synthetic_book(2000, seed=month + 1),
                )
                month_reports = await lend_over_http(client, dataset, factor, clock.today, random)
                reports, loan_counts = reports + month_reports, [*loan_counts, len(month_reports)]
            clock.today = date(2025, 6, 1)
            await post_outcomes(client, reports)
            # Immature loans are excluded, even though they have defaulted.
            clock.today = date.today()
            immature = await lend_over_http(
                client, synthetic_book(500, seed=9), 99, clock.today, random
            )
            await post_outcomes(client, [report._replace(date=clock.today) for report in immature])
            return loan_counts, len(immature)

    loan_counts, immature = asyncio.run(simulate_lending())
    result = run("recalibrate", "--json")
    assert result["split"]["training_rows"] + result["split"]["held_out_rows"] == loan_counts[2]
    assert any("changed in 2024-03" in note for note in result["notes"])
    [change] = result["approvals"]
    assert (change["applications"], change["before"]) == (500, immature / 500)
    assert change["after"] < change["before"] - 0.1
    text = run("recalibrate", "--since", "2024-02-01", "--level-only")
    assert "approved loans only" in text
    split = store.load(3).provenance.split
    assert split.training_rows + split.held_out_rows == loan_counts[1] + loan_counts[2]
    second_result = run("recalibrate", "--version", 2, "--since", "2024-01-01", "--json")
    fitted = result["split"]["training_rows"]
    assert f"Left out {fitted:,} loans that version 2 was fitted to." in second_result["notes"]
    with pytest.raises(DataError, match="no loan whose 12 months have passed"):
        run("recalibrate", "--since", "2025-01-01")


@pytest.mark.system
def test_recalibration_corrects_mortgage_panel_drift(run, store, public_data):
    """A row is a loan in one period, and a default counts in that period or the next three."""
    panel = pl.read_csv(public_data / "mortgage_panel.csv.gz", infer_schema_length=None)
    default_period = pl.col("time").filter(pl.col("default_time") == 1).min().over("id")
    panel = panel.with_columns(bad=(default_period < pl.col("time") + 4).fill_null(False))
    panel = panel.select(
        *("id", "time", "bad", "balance_time", "interest_rate_time", "investor_orig_time"),
        *("balance_orig_time", "FICO_orig_time", "LTV_orig_time", "Interest_Rate_orig_time"),
    )
    frozen = train(panel.filter(pl.col("time") <= 24), "bad", group="id", exclude="time")
    parent = frozen.save(store).number

    def recalibrate_on(frame):
        result = run("recalibrate", frame, "--version", parent, "--json")
        assert all(check["passed"] for check in result["metrics"]["checks"])
        return TrainedModel.load(store, result["version"])

    def compare_mean_pds(name, frame, recalibrated):
        before, after = (model.score(frame)["pd"].mean() for model in (frozen, recalibrated))
        print(f"{name}: {len(frame)} rows, {frame['bad'].mean():.1%} {before:.1%} {after:.1%}")
        return before / frame["bad"].mean(), after / frame["bad"].mean()

    time, is_even = pl.col("time"), pl.col("id") % 2 == 0
    peak = panel.filter(time.is_between(33, 36))
    before, after = compare_mean_pds(
        "peak", peak.filter(~is_even), recalibrate_on(peak.filter(is_even))
    )
    assert before < 0.3
    assert after == pytest.approx(1, abs=0.2)
    # Period 31's outcomes are complete in period 35.
    recalibrated = recalibrate_on(panel.filter(time == 31))
    for period in (35, 39, 43):
        before, after = compare_mean_pds(
            f"period {period}", panel.filter(time == period), recalibrated
        )
        assert abs(after - 1) < abs(before - 1) / 2


def test_fingerprint_collisions_do_not_require_base_rate(tmp_path):
    def generate_coarse_loans(seed):
        frame = generate_loans(3_000, seed)
        return frame.select(TARGET, "bureau_score", pl.col("utilisation").round(2))

    train(generate_coarse_loans(0), TARGET, base_rate=0.03).save(tmp_path / "store")
    for seed, code in ((1, 0), (0, 1)):
        generate_coarse_loans(seed).write_csv(tmp_path / "a.csv")
        command = ["recalibrate", str(tmp_path / "a.csv"), "--store", str(tmp_path / "store")]
        assert CliRunner().invoke(app, command).exit_code == code


def test_rejected_rows_abort_if_many_and_are_counted_if_few(run, store):
    def generate_mistyped_loans(count):
        is_mistyped = pl.int_range(pl.len()) < count
        score = pl.when(is_mistyped).then(pl.lit("high")).otherwise("bureau_score")
        return generate_loans(3_000, 1).with_columns(bureau_score=score)

    with pytest.raises(DataError, match=r"refuses 900 of the 3,000 loans.*bureau_score.*line 2"):
        run("recalibrate", generate_mistyped_loans(900))
    assert store.versions() == [1]
    result = run("recalibrate", generate_mistyped_loans(30))
    assert "Left out 30 loans with a value that the model refuses: bureau_score" in result


def test_loans_with_unseen_level_are_counted(run):
    home = pl.when(pl.int_range(pl.len()) < 40).then(pl.lit("boat")).otherwise("home")
    result = run("recalibrate", generate_loans(3_000, 1).with_columns(home=home))
    assert "In 40 loans, a value of home that training never saw" in result
