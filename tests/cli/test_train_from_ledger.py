import shutil
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from benchmarks.known_hazards import SCENARIOS, SETTINGS, generate_loans
from pdscore.model_store import Store
from pdscore.scoring.errors import DataError
from pdscore.service import read_ledger_table
from pdscore.training import train
from tests.cli.simulated_ledger import SimulatedLedger

LOANS, TRUE_PD = generate_loans(SCENARIOS["constant"], 2_000)
FEATURES = {"score": 700, "income": 5e4, "savings": 900, "noise": 0.1, "home": "own", "term": 36}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A store whose ledger's performing loans were last reported six months before its defaults."""
    store = Store(tmp_path_factory.mktemp("ledger") / "models")
    loans = LOANS.with_columns(pl.format("${}", "income").alias("income"), branch=1)
    loans = loans.with_columns(channel=pl.int_range(2_000) % 2, weight=1)
    fields = {"home": {"description": "Housing"}, "branch": {"type": "category"}}
    model = train(
        loans, **SETTINGS, pairs=0, seed=3, exclude="branch", weight="weight", fields=fields
    )
    store.save(model.artifact)
    booked, _ = generate_loans(SCENARIOS["constant"], 4_000, observed_months=24)
    SimulatedLedger(store).lend(booked, 0, age=24, performing_age=18)
    return store.path.parent


@pytest.fixture
def store(directory, tmp_path):
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    return Store(tmp_path / "models")


def test_trains_from_the_champion_settings_and_leaves_the_ledger_unchanged(store, pdscore):
    before = Path("models.ledger.sqlite").read_bytes()
    summary = pdscore("train", "--from-ledger", "--seed", 5)
    assert Path("models.ledger.sqlite").read_bytes() == before
    assert "These loans were all approved" in summary
    assert "Defaults not counted" in summary
    version = store.load(2)
    settings = version.provenance.settings
    assert (settings["pairs"], settings["seed"], settings["weight"]) == (0, 5, None)
    assert "all approved" in version.metrics.cautions[0]
    fields = {field.name: field for field in version.model.fields}
    assert (fields["income"].unit, fields["home"].description) == ("$", "Housing")
    assert "channel" in [column.name for column in version.model.unused]
    assert version.model.term_structure.prepayment
    coded = np.array([[*map(field.encode, LOANS[field.name])] for field in fields.values()])
    assert version.scorer.score(coded).pd.mean() == pytest.approx(TRUE_PD[12].mean(), rel=0.12)


def test_table_has_the_booked_quote_with_its_unused_inputs(store):
    simulation = SimulatedLedger(store)
    quotes = [FEATURES | {"noise": noise, "channel": "x"} for noise in (1, 2, 3)]
    _, booked, _ = simulation.decide(quotes, 30, application_id="A")
    simulation.decide([FEATURES], 30, approved=False)
    lapsed, repaid, defaulted = simulation.decide([FEATURES] * 3, 30)
    simulation.decide([FEATURES], 31)
    simulation.report(
        [booked, lapsed, repaid, defaulted],
        ["performing", "not_taken", "repaid", "default"],
        [35, 31, 32, 38],
    )
    table = read_ledger_table(store, since=date(2022, 1, 1))
    assert table.frame.select("decision_id", "outcome", "months", "noise", "channel").rows() == [
        (booked, "performing", 5, 2, None),
        (repaid, "repaid", 2, 0.1, None),
        (defaulted, "performing", 5, 0.1, None),
    ]
    assert table.frame["start_date"].unique().to_list() == [date(2022, 7, 15)]
    assert "Offers left out because they have no report: 1." in table.notes


def test_as_of_limits_the_months_observed(store):
    assert read_ledger_table(store).frame["months"].max() == 18
    assert read_ledger_table(store, as_of=date(2020, 8, 14)).frame["months"].max() == 6


def test_single_horizon_champion_gives_a_term_structure(store):
    loans = LOANS[:1_000].with_columns(y=pl.col("status") == "default").drop("status", "months")
    saved = store.save(train(loans, "y", pairs=0, base_rate=0.05).artifact)
    model = train(read_ledger_table(store, version=saved.number), term="term").artifact.model
    assert (model.horizon_months, model.term_structure.term.name) == (12, "term")


def test_defaults_alone_are_rejected(store):
    simulation = SimulatedLedger(store)
    simulation.report(simulation.decide([FEATURES] * 50, 30)[:5], ["default"] * 5, [33] * 5)
    with pytest.raises(DataError, match="report performing loans"):
        read_ledger_table(store, since=date(2022, 1, 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["loans.csv", "--from-ledger"], "Give either DATA"),
        (["loans.csv", "--since", "2020-01-01"], "--since requires --from-ledger"),
        (["--from-ledger", "--target", "y"], "target cannot be set"),
        (["--from-ledger", "--as-of", "June"], "--as-of must be a date"),
        (["--from-ledger", "--since", "2023-01-01"], "no approved decision"),
    ],
)
def test_invalid_arguments_are_named(store, pdscore, arguments, message):
    assert message in pdscore("train", *arguments, code=1)
