import json
import os
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from pdscore.cli.score import app
from pdscore.scoring.errors import DataError, SettingsError
from pdscore.training import train
from pdscore.training.data.synthetic import synthetic_book
from pdscore.training.io import delimited
from pdscore.training.model import TrainedModel
from tests.models import APPLICATION, build_artifact, build_small_model, generate_applications

APPLICATIONS = pl.DataFrame(generate_applications(300)).select(
    pl.int_range(300).cast(pl.String).str.zfill(5).alias("application_id"), pl.all()
)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def score(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 2_000)
    return lambda data, output, *flags: run(data, "-o", output, "--store", store.path, *flags)


def read_output(name):
    if name.endswith(".csv"):
        return pl.read_csv(name, schema_overrides={"application_id": pl.String})
    return pl.read_parquet(name)


def write_partitions(frame, directory, partition_count):
    directory.mkdir()
    for number, chunk in enumerate(frame.iter_slices(len(frame) // partition_count)):
        chunk.write_parquet(directory / f"part.{number}.parquet")


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
@pytest.mark.parametrize("data", ["in.csv", "in.parquet", "in"])
def test_each_row_gets_id_and_same_pd_as_python_api(score, store, tmp_path, data, output):
    APPLICATIONS.write_csv("in.csv")
    APPLICATIONS.write_parquet("in.parquet")
    write_partitions(APPLICATIONS, tmp_path / "in", 12)
    assert score(data, output).exit_code == 0
    scored, model = read_output(output), TrainedModel.load(store)
    assert scored["application_id"].equals(APPLICATIONS["application_id"])
    assert scored["pd"].to_list() == [model.predict_pd(row) for row in generate_applications(300)]


def test_rejected_row_keeps_its_index_and_exits_with_3(score):
    frame = APPLICATIONS.cast({"income": pl.String})
    frame[7, "home"], frame[250, "income"] = "boat", "52OOO"
    frame.write_csv("in.csv")
    result = score("in.csv", "out.csv")
    assert result.exit_code == 3
    assert "2 of 300 rows could not be scored" in result.stderr
    assert "line 252: income must be a finite number" in result.stderr
    scored = read_output("out.csv")
    assert scored["pd"].is_null().arg_true().to_list() == [7, 250]
    assert scored["error"].is_null().equals(scored["pd"].is_not_null())


def test_pricing_adds_decisions_and_totals(score):
    APPLICATIONS.write_csv("in.csv")
    flags = "--exposure", "income", "--lgd", "45%", "--profit", 1_500, "--json"
    totals = json.loads(score("in.csv", "out.parquet", *flags).stdout)
    scored = read_output("out.parquet")
    loss = scored["pd"].to_numpy() * 0.45 * APPLICATIONS["income"].to_numpy()
    forgone = (1 - scored["pd"].to_numpy()) * 1_500
    approved = loss <= forgone
    assert 0 < totals["approved"] == approved.sum() == 300 - totals["declined"] < 300
    assert scored["reason_1_code"].is_null().to_list() == approved.tolist()
    assert totals["mean_pd"] == pytest.approx(scored["pd"].mean())
    assert totals["exposure"] == pytest.approx(APPLICATIONS["income"].sum())
    assert totals["expected_loss"] == pytest.approx(loss.sum())
    assert totals["approved_expected_loss"] == pytest.approx(loss[approved].sum())
    assert totals["expected_cost"] == pytest.approx(np.minimum(loss, forgone).sum())


def test_csv_formulas_are_escaped(score):
    ids = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\uff1d1", "-17", "plain"]
    frame = APPLICATIONS.head(7).with_columns(pl.Series("=ref", ids), grade=pl.lit("theirs"))
    frame.write_csv("in.csv")
    for output in ("out.csv", "out.parquet"):
        score("in.csv", output, "--id", "=ref", "--keep", "grade")
    assert read_output("out.csv")["'=ref"].to_list() == [
        *(f"'{x}" for x in ids[:5]),
        "-17",
        "plain",
    ]
    assert read_output("out.parquet")["=ref"].to_list() == ids
    assert read_output("out.parquet").columns[:3] == ["=ref", "input_grade", "pd"]


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_failure_midway_keeps_previous_output(score, tmp_path, output):
    APPLICATIONS.write_csv("in.csv")
    score("in.csv", output)
    old = (tmp_path / output).read_bytes()
    (tmp_path / "in.csv").write_text(APPLICATIONS.write_csv() + "1,2\n")
    before = sorted(tmp_path.iterdir())
    with pytest.raises(DataError, match="Line 302 has 2 cells"):
        score("in.csv", output)
    assert ((tmp_path / output).read_bytes(), sorted(tmp_path.iterdir())) == (old, before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in.csv"], "overwrite the input"),
        (["out.xlsx"], "must end in .csv"),
        (["absent/out.csv"], "no directory absent"),
        (["out.csv", "--threshold", "cutof"], "no column cutof"),
        (["out.csv", "--id", "aplication_id"], "Did you mean application_id"),
        (["out.csv", "--decimal", ";"], "decimal"),
        (["out.csv", "--cluster", "tcp://127.0.0.1:1"], "--cluster scores Parquet"),
    ],
)
def test_invalid_arguments_are_rejected(score, arguments, message):
    APPLICATIONS.write_csv("in.csv")
    with pytest.raises((DataError, SettingsError), match=message):
        score("in.csv", *arguments)


def test_late_decimal_comma_applies_to_all_rows(score, store):
    lines = ["38.000,rent,,0,1"] * 2_000 + ['"0,71",rent,,0,1', "38.000,rent,,0,1"]
    Path("in.csv").write_text("\n".join([",".join(APPLICATION), *lines]))
    assert score("in.csv", "out.csv").exit_code == 0
    expected = TrainedModel.load(store).predict_pd(APPLICATION | {"income": 38_000})
    assert read_output("out.csv")["pd"].gather([0, -1]).to_list() == [expected] * 2


def test_json_key_may_first_appear_in_last_record(score):
    records = [{k: x for k, x in APPLICATION.items() if x is not None}] * 500
    records.append(APPLICATION | {"months_employed": 5, "id": "last"})
    for name, ordered in (("late", records), ("early", records[::-1])):
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, ordered)))
        assert score(f"{name}.jsonl", f"{name}.parquet").exit_code == 0
    assert read_output("late.parquet").equals(read_output("early.parquet").reverse())


def test_unexpected_percent_sign_rejects_only_its_row(score):
    APPLICATIONS.with_columns(pl.col("late").cast(pl.String).replace("5", "5%")).write_csv("in.csv")
    result = score("in.csv", "out.csv")
    assert (result.exit_code, "Give --percent points" in result.stderr) == (3, True)
    assert read_output("out.csv")["pd"].is_null().to_list() == (APPLICATIONS["late"] == 5).to_list()


def test_unused_inputs_may_be_present_or_absent(score, store):
    """`incomes` would be reported as a misspelling of `income` if it were not a known input."""
    income, *others = build_small_model().fields
    fields = (income.model_copy(update={"nullable": True}), *others)
    store.save(
        build_artifact(
            build_small_model(fields=fields, unused=[{"name": "incomes", "kind": "number"}])
        )
    )
    without = {k: x for k, x in APPLICATION.items() if k != "income"}
    for name, extra in (("absent", {}), ("present", {"incomes": 5})):
        Path(f"{name}.jsonl").write_text(
            f"{json.dumps(APPLICATION)}\n{json.dumps(without | extra)}"
        )
        assert score(f"{name}.jsonl", f"{name}.csv", "--version", 2).exit_code == 0
    assert read_output("absent.csv").equals(read_output("present.csv"))


def test_header_only_input_gives_header_only_output(score):
    APPLICATIONS.clear().write_csv("in.csv")
    assert json.loads(score("in.csv", "out.csv", "--json").stdout)["rows"] == 0
    assert "pd" in read_output("out.csv").columns


def test_partitioned_input_is_scored_into_new_directory(score, tmp_path):
    write_partitions(APPLICATIONS, tmp_path / "in", 3)
    score("in", "out")
    assert len(os.listdir("out")) == 3
    assert read_output("out")["application_id"].equals(APPLICATIONS["application_id"])
    with pytest.raises(SettingsError, match="exists already"):
        score("in", "out")


@pytest.mark.parametrize("reading", [{}, {"percent": "fraction"}])
def test_scoring_reuses_training_read_options(tmp_path, reading):
    percent = (pl.col("utilisation") * 100).round(1).cast(pl.String) + "%"
    frame = synthetic_book(1_500, fields=4).frame.with_columns(
        percent, pl.col("home").replace("own", "unstated")
    )
    frame.write_csv(tmp_path / "in.csv")
    settings = {"reading": reading | {"missing": ["unstated"]}, "include": ["utilisation", "home"]}
    model = train(tmp_path / "in.csv", "defaulted", **settings)
    model.save(tmp_path / "models", force="a test")
    run(tmp_path / "in.csv", "-o", tmp_path / "out.csv", "--store", tmp_path / "models")
    scored = pl.read_csv(tmp_path / "out.csv")
    assert scored["application_id"].equals(frame["application_id"])
    rows = frame.select(field.name for field in model.fields).head(50).to_dicts()
    for row, pd in zip(rows, scored["pd"], strict=False):
        row["utilisation"] = float(row["utilisation"].replace("%", "e-2" if reading else ""))
        row["home"] = None if row["home"] == "unstated" else row["home"]
        assert model.predict_pd(row) == pd
