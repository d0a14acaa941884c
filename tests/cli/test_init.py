import re
import tomllib
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from pdscore.scoring.errors import DataError
from pdscore.training import synthetic_book, train
from pdscore.training.settings import load_settings
from tests.training.datasets import generate_loans


def uncomment_settings(text):
    return re.sub(r'(?m)^(\s*)# (?=\w+ = |\[scale|    \{|\]|".*",  #)', r"\1", text)


@pytest.fixture
def config(pdscore):
    """The output of `init` for data with special codes, a leak, dates and unusual names."""
    frame = synthetic_book(2_000).frame.with_columns(
        pl.col("months_since_late").fill_null(999),
        pl.col("months_employed").fill_null(-9),
        days_resident=pl.when(pl.col("enquiries") > 1)
        .then(365_243)
        .otherwise(-pl.col("income") // 9),
        collected=pl.col("defaulted") * pl.col("loan_amount"),
        gender=pl.col("term_months") > 30,
    )
    others = dict.fromkeys(("Date.of.Birth", "last_paid_on", "default_date"), "applied_on")
    frame = frame.select(**others).hstack(frame).rename({"home": 'home "type"\n[x]\\é'})
    frame.write_csv("in.csv", separator=";", decimal_comma=True)
    pdscore("init", "in.csv", "--target", "Defaulted", "--decimal", ",")
    return Path("pdscore.toml")


@pytest.mark.system
def test_unedited_config_gives_default_model(config):
    assert load_settings(config).reading.decimal == ","
    settings = {"exclude": "collected", "pairs": 0}
    configured, unconfigured = (
        train("in.csv", config=config, **settings),
        train("in.csv", "defaulted", **settings),
    )
    assert configured.artifact.model == unconfigured.artifact.model


def test_config_keeps_na_among_codes_missing(pdscore):
    industry = pl.Series([4520, 4711, 4730, None] * 500)
    dataset = synthetic_book(2_000, fields=5).frame.with_columns(industry=industry)
    dataset.write_csv("in.csv", null_value="NA")
    pdscore("init", "in.csv", "--target", "defaulted")
    model = train("in.csv", config="pdscore.toml", include="industry", pairs=0)
    (field,) = (field for field in model.fields if field.name == "industry")
    assert (field.levels, field.nullable) == (("4520", "4711", "4730"), True)


def test_init_never_overwrites_or_leaves_partial_file(pdscore, config):
    for output in (config, "in.csv"):
        before = Path(output).read_bytes()
        pdscore("init", "in.csv", "--target", "defaulted", "-o", output, code=1)
        assert Path(output).read_bytes() == before
    files = set(Path().iterdir())
    pdscore("init", "in.csv", "--target", "absent", "-o", "new.toml", code=1)
    assert set(Path().iterdir()) == files


def test_uncommented_suggestions_are_valid_settings(config):
    settings = load_settings(None, **tomllib.loads(uncomment_settings(config.read_text("utf-8"))))
    assert settings.exclude == ("collected",)
    assert {"application_id", "applied_on", "gender", "Date.of.Birth"} <= set(settings.allow)
    assert (settings.id, settings.date) == ("application_id", "applied_on")
    assert (settings.default_date, settings.horizon_months) == ("default_date", 12)
    assert {name: field.special for name, field in settings.fields.items() if field.special} == {
        "months_employed": (-9,),
        "months_since_late": (999,),
        "days_resident": (365_243,),
    }


def test_config_lists_text_tokens_in_numeric_columns(pdscore):
    random = np.random.default_rng(0)
    column_tokens = {"years": ["New", "LT 1 year"], "ratio": ["No turnover"], "gap": ["Same"]}
    columns = {
        name: random.choice([*map(str, range(40)), *tokens], 2_000)
        for name, tokens in column_tokens.items()
    }
    generate_loans(2_000).with_columns(**columns).write_csv("words.csv")
    result = pdscore("init", "words.csv", "--target", "y", "--json")
    assert {name: set(tokens) for name, tokens in result["words"].items()} == {
        name: set(tokens) for name, tokens in column_tokens.items()
    }
    assert "No turnover" in pdscore("train", "words.csv", "--config", "pdscore.toml", code=1)
    Path("pdscore.toml").write_text(result["config"].replace("# missing = ", "missing = "), "utf-8")
    pdscore("train", "words.csv", "--config", "pdscore.toml", "--pairs", 0)


def test_sampling_weight_is_suggested(pdscore):
    generate_loans(2_000).with_columns(wt=4.75 - 3.75 * pl.col("y")).write_csv("sampled.csv")
    assert '# weight = "wt"' in pdscore("init", "sampled.csv", "--target", "y", "--json")["config"]


@pytest.mark.system
def test_leaky_dataset_trains_after_suggested_exclusions(pdscore, public_data):
    data, config = public_data / "lendingclub_wide.csv", Path("pdscore.toml")
    pdscore("init", data, "--target", "loan_status", "--bad", "Charged Off", "--good", "Fully Paid")
    with pytest.raises(DataError, match="leak"):
        train(data, config=config, pairs=0)
    config.write_text(re.sub(r'# (".*",  # suspected leak)', r"\1", config.read_text()))
    assert 0.6 < train(data, config=config, pairs=0).metrics.auc < 0.85
