import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from pdscore.training import synthetic_book
from tests.training.datasets import build_frame, generate_loans


def test_summary_shows_metrics_with_baselines(pdscore):
    text = pdscore("train", "loans.csv", "--target", "y", "--exclude", "enquiries", "--pairs", 0)
    for expected in (
        "enquiries: excluded",
        "components",
        "baseline 0.5",
        "PR area",
        "observed rate",
    ):
        assert expected in text
    assert "It is the champion" in text
    flags = "--target", "y", "--holdout", 0, "--pairs", 0
    assert "Out-of-fold" in pdscore("train", "loans.csv", *flags)


def test_config_matches_flags_and_flags_override_it(pdscore, tmp_path):
    (tmp_path / "c.toml").write_text('target = "y"\nbad = 1\nbasis = "linear"\nseed = 4\n')
    flags = pdscore("train", "loans.csv", "--target", "y", "--basis", "linear", "--json")
    config = pdscore("train", "loans.csv", "--config", "c.toml", "--seed", 0, "--json")
    assert flags["sha256"] == config["sha256"]
    assert (flags["champion"], config["champion"]) == (True, False)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("", "target must be set"),
        ('target = "y"\nhold_out = 0.1', "hold_out is not a setting. Did you mean holdout?"),
        ('target = "y"\nholdout = 1', "holdout: Input should be less than 1"),
        ('target = "y"\nexclude = ["incom"]', "Did you mean income?"),
        ('target = "y"\nfields.home = {type = "category", minimum = 0}', "for numbers only"),
        ('target = "y"\nfields.home = {order = ["own", "rent"]}', "order of home lacks mortgage"),
        ('target = "y"\nfields.home.reasons.values.rnet = "x"', "Did you mean rent?"),
        ('target = "y"\nas_of = 2024-01-31', "--as-of needs --date"),
        ('target = "y"\ndate = "d"\ndefault_date = "e"', "needs --horizon-months"),
        ('target = "y"\nas_of = "01/06/2024"', "not a date written like 2024-06-30"),
        ("target = y", "Cannot read the config c.toml"),
    ],
)
def test_invalid_config_is_explained(pdscore, tmp_path, config, message):
    (tmp_path / "c.toml").write_text(config)
    assert message in pdscore("train", "loans.csv", "--config", "c.toml", "--json", code=1)["error"]
    assert not (tmp_path / "models").exists()


@pytest.mark.system
def test_concurrent_trainings_both_save(pdscore):
    command = [sys.executable, "-m", "pdscore.cli", "train", "loans.csv", "--target", "y"]
    processes = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
    assert [run.wait(300) for run in processes] == [0, 0]
    first, second = pdscore("versions", "--json")["versions"]
    assert first["sha256"] == second["sha256"]


def test_demo_never_overwrites(pdscore, store):
    assert "exists already" in pdscore("demo", "--data", "loans.csv", code=1)
    assert "must end in .csv" in pdscore("demo", "--data", "loans.parquet", code=1)
    assert "already contains models" in pdscore("demo", "--store", "models", code=1)


def test_help_loads_no_heavy_library():
    code = "import sys, pdscore.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "pydantic", "polars", "fastapi"} & set(loaded)


def test_exclude_flag_extends_config_exclusions(pdscore, tmp_path):
    (tmp_path / "own.toml").write_text('target = "y"\nexclude = ["income"]')
    summary = pdscore("train", "loans.csv", "--config", "own.toml", "--exclude", "home", "--json")
    assert summary["kept_out"] == {"income": "excluded", "home": "excluded"}


def test_comma_separated_columns_are_explained(pdscore):
    text = pdscore("train", "loans.csv", "--target", "y", "--exclude", "income, home", code=1)
    assert "Name each column separately" in text


@pytest.mark.system
def test_promotion_and_rollback(pdscore):
    pdscore("train", "loans.csv", "--target", "y", "--exclude", "utilisation")
    pdscore("train", "loans.csv", "--target", "y", "--include", "utilisation")
    assert "utilisation is a new field" in pdscore("promote", 2, code=1)
    assert pdscore("promote", 2, "--allow-breaking", "--json")["champion"] == 2
    assert "2 champion" in pdscore("versions")
    pdscore("rollback")
    listing = pdscore("versions", "--json")
    assert [version["champion"] for version in listing["versions"]] == [True, False]
    assert [change["action"] for change in listing["history"]] == ["promote"] * 2 + ["rollback"]


@pytest.mark.system
def test_summary_lists_every_column(pdscore):
    flags = "loans.csv", "--target", "y", "--max-fields", 3, "--shapes", "monotone"
    text, document = pdscore("train", *flags), pdscore("train", *flags, "--json")
    assert len(document["fields"]) == 3
    assert sorted(document["fields"] + document["unused"]) == sorted(
        generate_loans(1).drop("y").columns
    )
    unwrapped = " ".join(text.split())
    for choice in document["selection"]["fields"]:
        assert choice["name"] in unwrapped
        assert choice["why"] in unwrapped
    for trial in document["selection"]["losses"]:
        assert f"{trial['fields']}: {trial['log_loss']:.4f}" in unwrapped
    assert "Each shape holds for every possible application" in unwrapped


@pytest.mark.system
def test_wide_table_summary_is_truncated(pdscore):
    generate_loans(1_000, fields=400).write_csv("wide.csv")
    text = pdscore("train", "wide.csv", "--target", "y", "--max-fields", 5, "--pairs", 0)
    assert "of 400 candidates" in text
    assert len(text.splitlines()) < 120


@pytest.mark.system
def test_summary_names_reversible_effects(pdscore):
    a, b = np.random.default_rng(0).normal(size=(2, 3_000))
    build_frame({"a": a, "b": b}, a + b + 2 * a * b - 1).write_csv("crossed.csv")
    assert "Pairs can reverse the effect of a, b" in pdscore(
        "train", "crossed.csv", "--target", "y"
    )


@pytest.mark.system
def test_suspected_leak_blocks_promotion_until_allowed(pdscore):
    noise = np.random.default_rng(5).normal(size=2_000)
    generate_loans(2_000).with_columns(score_now=-2.2 * pl.col("y") + pl.Series(noise)).write_csv(
        "loans.csv"
    )
    text = pdscore("train", "loans.csv", "--target", "y")
    assert "leaks FAILED: suspected leak in score_now" in text
    assert "leaks" in pdscore("promote", 1, code=1)
    confirmed = pdscore("train", "loans.csv", "--target", "y", "--allow", "score_now", "--json")
    assert all(check["passed"] for check in confirmed["metrics"]["checks"])


def test_horizon_flags_are_applied(pdscore):
    synthetic_book(3_000, default_rate=0.15).frame.write_csv("dated.csv")
    flags = "--date", "applied_on", "--as-of", "2024-12-31", "--horizon-months", 12, "--json"
    document = pdscore("train", "dated.csv", "--target", "defaulted", "--pairs", 0, *flags)
    assert document["vintages"][-1]["period"] == "2023-12"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train"], "Missing argument"),
        (["train", "loans.csv", "--holdout", "a fifth"], "--holdout"),
        (["score", "loans.csv", "--outptu", "x.csv"], "No such option"),
        (["trian"], "No such command"),
    ],
)
def test_usage_error_is_printed_as_json(pdscore, arguments, cause):
    assert cause in pdscore(*arguments, "--json", code=2)["error"]


def test_continuous_target_is_rejected(pdscore):
    assert "Check --target" in pdscore("train", "loans.csv", "--target", "income", code=1)


def test_summary_lists_fields_without_written_reasons(pdscore):
    Path("worded.toml").write_text('[fields.bureau_score]\ndescription = "Credit score"\n')
    arguments = ("train", "loans.csv", "--target", "y", "--pairs", 0, "--config", "worded.toml")
    summary = pdscore(*arguments, "--json")
    assert set(summary["fields"]) - set(summary["unworded_fields"]) == {"bureau_score"}
    assert f"No written wording for {summary['unworded_fields'][0]}" in pdscore(*arguments)
