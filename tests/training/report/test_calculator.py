"""The strategy calculator: its aggregates, and its script against Python's pricing."""

import json

import numpy as np
import polars as pl
import pytest

from benchmarks.known_hazards import SCENARIOS, SETTINGS, generate_loans
from pdscore.scoring.scale import Scale
from pdscore.scoring.stats.histogram import ScoreHistogram
from pdscore.training import TrainedModel, train
from pdscore.training.report.calculator import MIN_BAND_ROWS, describe_calculator
from pdscore.training.report.validation import validate
from pdscore.training.report.validation_page import render_validation_page
from tests.training.report import datasets
from tests.training.report.browser import PHONE, evaluate_script, find_layout_problems

COSTS = {"cost_false_negative": 9_000, "cost_false_positive": 800}
EXPOSURE = {"exposure": 20_000, "lgd": 0.45, "profit": 500}
ANNUITY = {"amount": 120_000, "term_months": 36, "annual_rate": 0.12, "lgd": 0.6}
ANNUITY |= {"discount_rate": 0.06, "cost": 1_500}
SCRIPT = """
const form = page.getElementById("calculator"), result = page.getElementById("typed-strategy");
const readCells = (parent) => Object.fromEntries(
  [...parent.querySelectorAll("[data-key]")].map((cell) => [cell.dataset.key, cell.textContent]));
function typePricing([kind, terms]) {
  form.elements.kind.value = kind;
  for (const [key, value] of Object.entries(terms)) {
    const input = form.elements[kind].elements[key];
    input.value = value * input.dataset.factor;
  }
  form.dispatchEvent(new Event("input"));
  return {
    error: form.querySelector("output").value,
    visible: [...page.querySelectorAll("[id$=-strategy]:not([hidden])")].map(({ id }) => id),
    best: readCells(result.querySelector(".tiles")),
    rows: [...result.querySelectorAll("tbody tr")].map(readCells),
  };
}
"""


def type_pricings(path, *pricings):
    return evaluate_script(path, f"{SCRIPT} return {json.dumps(pricings)}.map(typePricing);")


def parse_number(text):
    number = float(text.removesuffix(" (best)").replace(",", "").replace("−", "-").rstrip("%"))
    return number / 100 if "%" in text else number


def assert_matches_python(shown, bands, model, loans, terms):
    """Compare the `shown` rows and best cut-off with `model`'s decisions on `loans`."""
    pd, decisions = model.predict_pd(loans), model.decide(loans, **terms)
    profits = (decisions["expected_cost_decline"] - decisions["expected_cost_approve"]).to_numpy()
    cut_offs = np.array([0, *(band["cut_off"] for band in bands)])
    assert shown["visible"] == ["typed-strategy"]
    assert len(shown["rows"]) >= 15
    for row in (*shown["rows"], shown["best"]):
        approved = pd <= cut_offs[np.abs(cut_offs - parse_number(row["cut_off"])).argmin()]
        assert parse_number(row["approval_rate"]) == pytest.approx(approved.mean(), abs=6e-4)
        assert parse_number(row["expected_profit"]) == pytest.approx(
            np.mean(profits * approved), abs=0.7
        )
    max_profit = max(np.mean(profits * (pd <= cut_off)) for cut_off in cut_offs)
    assert parse_number(shown["best"]["expected_profit"]) == pytest.approx(max_profit, abs=0.7)


@pytest.mark.system
@pytest.mark.parametrize("term", ["term", None])
def test_script_matches_python_pricing(term, tmp_path):
    training_loans, _ = generate_loans(SCENARIOS["all three"], 4_000)
    version = train(training_loans, **SETTINGS | {"term": term}, pairs=0).save(tmp_path / "models")
    loans, _ = generate_loans(SCENARIOS["all three"], 3_000, seed=1, observed_months=24)
    report, model = validate(version, loans), TrainedModel.from_version(version)
    (path := tmp_path / "report.html").write_text(render_validation_page(report), "utf-8")
    calculator, interest_free = report["strategy"]["calculator"], ANNUITY | {"annual_rate": 0}
    assert len(json.dumps(calculator, separators=(",", ":"))) < 150_000
    pricings = [("costs", COSTS), ("loan", EXPOSURE), ("loan", EXPOSURE | {"profit": -1})]
    pricings += [("annuity", x) for x in (ANNUITY, ANNUITY | {"term_months": 60}, interest_free)]
    results = type_pricings(path, *pricings)
    for (kind, terms), shown in zip(pricings, results, strict=True):
        bands, priced_loans = calculator["bands"], loans
        if kind == "annuity":
            months = terms["term_months"]
            bands = next(x["bands"] for x in calculator["terms"] if x["months"] >= months)
            priced_loans = loans.filter(pl.col("term") == months) if term else loans
        assert_matches_python(shown, bands, model, priced_loans, terms)
    best, priced = results[0]["best"], model.decide(loans, **COSTS)
    assert parse_number(best["cut_off"]) == pytest.approx(priced["threshold"][0], rel=0.03)
    odds = 1 / parse_number(best["cut_off"]) - 1
    assert parse_number(best["points"]) == pytest.approx(600 + 20 * np.log2(odds / 50), abs=0.6)
    default_rate = loans.select((pl.col("status") == "default") & (pl.col("months") <= 12))
    assert parse_number(results[0]["rows"][-1]["realised_profit"]) == pytest.approx(
        800 - 9_800 * default_rate.to_series().mean(), abs=0.6
    )


@pytest.mark.system
def test_invalid_input_restores_saved_strategy_and_result_fits_phone(version, tmp_path):
    (path := tmp_path / "report.html").write_text(
        render_validation_page(validate(version)), "utf-8"
    )
    valid, out_of_range, zero = type_pricings(
        path,
        ("costs", COSTS),
        ("loan", EXPOSURE | {"lgd": 1.5}),
        ("costs", dict.fromkeys(COSTS, 0)),
    )
    assert (valid["error"], valid["visible"]) == ("", ["typed-strategy"])
    assert out_of_range["error"].startswith("Loss given default (%): ")
    assert "cannot both cost nothing" in zero["error"]
    assert out_of_range["visible"] == zero["visible"] == ["given-strategy"]
    setup = f"{SCRIPT} typePricing({json.dumps(['costs', COSTS])})"
    assert find_layout_problems(path, PHONE, setup) == []


def test_page_without_script_shows_only_saved_strategy(version):
    page = render_validation_page(validate(version, pricing=datasets.PRICING))
    for markup in ('id="calculator" hidden', 'id="typed-strategy" hidden', 'id="given-strategy">'):
        assert markup in page
    assert "(priced)" in page
    assert 'value="7000"' in page


def test_bands_disclose_no_single_applicant(version):
    loans = datasets.generate_loans(1, 300)
    bands = validate(version, loans)["strategy"]["calculator"]["bands"]
    pd, cut_offs = datasets.predict_pds(version, loans), [band["cut_off"] for band in bands]
    counts = np.bincount(np.searchsorted(cut_offs, pd))
    assert counts.min() >= MIN_BAND_ROWS
    assert [band["share"] for band in bands] == pytest.approx(counts / 300)
    assert not np.isin(cut_offs, pd).any()


def test_stored_entries_in_one_fine_bin_share_a_band():
    counts = np.full(4, 50)
    stored = ScoreHistogram.from_counts(np.array([-3, -2.008, -2.002, -1]), counts, counts)
    bands = describe_calculator(stored, None, Scale())["bands"]
    assert [band["share"] for band in bands] == [0.25, 0.5, 0.25]


@pytest.mark.parametrize("weights", [np.ones(9), np.r_[np.ones(50), 1e3]])
def test_too_few_effective_rows_give_no_calculator(weights):
    log_odds = np.linspace(-4, 0, len(weights))
    histogram = ScoreHistogram.from_rows(log_odds, log_odds > -1, weights)
    assert describe_calculator(histogram, None, Scale()) is None
