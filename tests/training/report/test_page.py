"""Browser layout tests of the validation page, on data with edge cases."""

import re

import numpy as np
import polars as pl
import pytest

from pdscore.scoring.odds import sigmoid
from pdscore.training import train
from pdscore.training.report.validation import validate
from pdscore.training.report.validation_page import render_validation_page
from tests.training.report.browser import (
    DESKTOP,
    PHONE,
    PRINT,
    evaluate_script,
    find_layout_problems,
    run_chromium,
)

pytestmark = pytest.mark.system

LONG = "TOTAL_OUTSTANDING_REVOLVING_BALANCE_ACROSS_ALL_BUREAU_TRADELINES_LAST_24_MONTHS"


def generate_edge_case_loans(seed, rows=12_000):
    """Generate huge amounts, tiny ratios, long names, many levels, codes, nulls and a pair."""
    random = np.random.default_rng(seed)
    a, b, c = random.standard_normal((3, rows))
    trade, city = random.integers(30, size=rows), random.integers(4, size=rows)
    risk = a + 0.6 * b + 0.7 * c + 1.5 * a * (b > 0) + np.sin(trade) + city / 2 - 3
    columns = {
        LONG: np.where(random.random(rows) < 0.05, np.nan, 3e9 * np.exp(a)),
        f"{LONG}_2": np.where(random.random(rows) < 0.05, -999_999, 1e-5 * b),
        "年收入": 1_000_000 + c,
        "trade": [f"Wholesale of machinery, equipment and supplies, class {n}" for n in trade],
        "city": np.array(["北京市朝阳区建国门外大街", "WWWWMMMMWWWWMMMMWWWW", "a", "b"])[city],
        "opened": np.datetime64("2019-01-01") + random.integers(1_500, size=rows),
        "old_score": 600 - 20 * risk + random.normal(0, 40, rows),
        "y": random.random(rows) < sigmoid(risk),
    }
    return pl.DataFrame(columns, nan_to_null=True)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    settings = {"target": "y", "date": "opened", "exclude": "old_score"}
    settings["fields"] = {f"{LONG}_2": {"special": [-999_999]}}
    first = train(generate_edge_case_loans(0), **settings, basis="linear").save(directory)
    second = train(generate_edge_case_loans(0), **settings, shapes="free").save(directory)
    pricing = {"exposure": LONG, "lgd": 0.45, "profit": 2e8}
    options = {"champion": first, "incumbent": "old_score", "audit": ["city"], "pricing": pricing}
    report = validate(second, generate_edge_case_loans(1, 3_000), **options)
    assert all(report[section] for section in ("pairs", "against", "drift", "selection", "pca"))
    (directory / "report.html").write_text(render_validation_page(report), "utf-8")
    return directory / "report.html"


@pytest.mark.parametrize("width", [DESKTOP, PHONE, PRINT])
def test_page_has_no_layout_problems(page, width):
    assert find_layout_problems(page, width) == []


def test_field_names_do_not_wrap_in_a_narrow_window(page):
    script = """
      const link = page.querySelector("#fields td.name a");
      link.textContent = "mths_since_last_major_derog";
      const range = page.createRange();
      range.selectNodeContents(link);
      return range.getClientRects().length;
    """
    short_page = page.with_name("short_names.html")
    short_page.write_text(page.read_text("utf-8").replace(LONG, "balance"), "utf-8")
    assert evaluate_script(short_page, script, 940) == 1


def test_layout_check_detects_each_problem_type(page):
    broken_html = page.read_text("utf-8").replace("rotate(-55)", "").replace("Scroll sideways", "")
    page.with_name("broken.html").write_text(
        broken_html.replace("sticky; top", "static; top"), "utf-8"
    )
    problems = " ".join(find_layout_problems(page.with_name("broken.html"), PHONE))
    for problem in ("is clipped", "overprints", "overflows with no cue", "out of reach"):
        assert problem in problems


def test_page_prints_to_pdf(page):
    run_chromium(page, f"--print-to-pdf={page.with_suffix('.pdf')}")
    pages = re.findall(rb"/Type /Page\b", page.with_suffix(".pdf").read_bytes())
    assert 8 <= len(pages) <= 24
