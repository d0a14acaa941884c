import base64
import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from pdscore.cli.main import app
from pdscore.scoring.odds import sigmoid
from pdscore.training import synthetic_book, train

SCRIPT, FORMULA, GLYPHS = "<script>x()</script>", "$x^$ \\b", "年收入\x01"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A store whose field names and levels would be parsed as markup unless escaped."""
    directory, random, rows = tmp_path_factory.mktemp("report"), np.random.default_rng(0), 3_000
    a, b, c = random.standard_normal((3, rows))
    level = np.where(c > 0, SCRIPT, "plain")
    defaults = random.random(rows) < sigmoid(a + b / 2 + 1.5 * a * np.sign(c) - 1)
    columns = {SCRIPT: a, FORMULA: b, GLYPHS: c, "level": level, "<i>": level, "y": defaults}
    pl.DataFrame(columns).write_csv(directory / "<b>.csv")
    for basis in ("curves", "linear"):
        settings = {
            "basis": basis,
            "audit": "<i>",
            "include": [GLYPHS],
            "default_definition": SCRIPT,
        }
        train(directory / "<b>.csv", target="y", **settings).save(directory / "models")
    return directory


def run_report(directory, *arguments):
    argv = ["report", "--store", directory / "models", *arguments]
    return CliRunner().invoke(app, list(map(str, argv)))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_page_is_self_contained_and_escapes_user_text(workspace, tmp_path):
    result = run_report(
        workspace, workspace / "<b>.csv", "--against", 2, "--output", tmp_path / "r.html"
    )
    assert result.stdout.startswith("Version 1 passes its checks"), result.exception
    page = Page(tmp_path / "r.html")
    assert [tag for tag in page.tags if tag in ("script", "i", "link")] == ["script"]
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert all(text in page.text for text in (SCRIPT, FORMULA, "By <i>", "<b>.csv"))
    plots = [base64.b64decode(link.split(",")[1]) for link in page.links if link[0] != "#"]
    plot_texts = {text for plot in plots for text in ElementTree.fromstring(plot).itertext()}
    assert {FORMULA, "年收入 "} <= plot_texts
    assert any(text.startswith("<script>") for text in plot_texts)


def test_json_uses_given_costs_and_writes_no_page(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    costs = ("--cost-false-negative", 50_000, "--cost-false-positive", 500)
    report_data = json.loads(run_report(workspace, "--json", "--version", 2, *costs).stdout)
    assert (report_data["version"], report_data["data"]["rows"]) == (2, 600)
    assert [row["threshold"] for row in report_data["decisions"]] == [500 / 50_500]
    assert not list(workspace.glob("*.html"))


def test_target_name_and_labels_can_be_overridden(workspace, tmp_path):
    frame = pl.read_csv(workspace / "<b>.csv")[:400].with_columns(pl.col(SCRIPT) + 0.01)
    status = pl.when("y").then(pl.lit("Charged Off")).otherwise(pl.lit("Paid"))
    frame.with_columns(status=status).drop("y").write_csv(tmp_path / "new.csv", separator=";")
    result = run_report(
        workspace, tmp_path / "new.csv", "--target", "status", "--bad", "charged off", "--json"
    )
    assert json.loads(result.stdout)["data"]["defaults"] == frame["y"].sum()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--output", "loans.csv"], "must end in .html"),
        (["--output", "nowhere/r.html"], "no directory nowhere"),
        (["--cost-false-negative", 5], "Pricing is exactly one of"),
        (["--cost-false-negative", -1, "--cost-false-positive", 1], "cost_false_negative"),
        (["--against", 2], "give DATA"),
        (["absent.csv"], "absent.csv"),
    ],
)
def test_invalid_arguments_are_named(workspace, arguments, message):
    assert message in str(run_report(workspace, *arguments).exception)


@pytest.mark.system
def test_failed_report_leaves_previous_page_and_data_unchanged(workspace, tmp_path):
    page = tmp_path / "r.html"
    run_report(workspace, "--output", page)
    before = page.read_bytes()
    assert "no column" in str(
        run_report(workspace, workspace / "<b>.csv", "--audit", "x", "-o", page).exception
    )
    assert (page.read_bytes(), list(tmp_path.iterdir())) == (before, [page])
    data = tmp_path / "loans.html"
    data.write_bytes((workspace / "<b>.csv").read_bytes())
    assert run_report(workspace, data, "--output", data).exit_code
    assert data.read_bytes() == (workspace / "<b>.csv").read_bytes()


@pytest.mark.system
def test_recalibrated_version_names_its_parent(tmp_path):
    for seed, rate in enumerate((0.06, 0.12)):
        dataset = synthetic_book(4_000, seed=seed, default_rate=rate, fields=3)
        dataset.frame.write_csv(tmp_path / f"{seed}.csv")
    train(tmp_path / "0.csv", target="defaulted", basis="linear").save(tmp_path / "models")
    argv = ["recalibrate", f"{tmp_path}/1.csv", "--store", f"{tmp_path}/models"]
    assert CliRunner().invoke(app, argv).exit_code == 0
    result = run_report(tmp_path, tmp_path / "1.csv", "--version", 2, "-o", tmp_path / "r.html")
    assert "It was recalibrated from version 1" in result.stdout
    assert "does not clearly differ from that of the champion" in result.stdout
    assert "Recalibrated fromversion 1, on outcomes from a file" in Page(tmp_path / "r.html").text


def test_reference_flag_names_the_group(pdscore):
    pdscore("train", "loans.csv", "--target", "y", "--pairs", 0)
    arguments = ("report", "loans.csv", "--audit", "home", "--reference")
    assert pdscore(*arguments, "home=RENT", "--json")["audit"][0]["reference"] == "rent"
    assert "--reference takes COL=VALUE" in pdscore(*arguments, "rent", code=1)


def test_terminal_lists_what_differs_from_the_champion(pdscore):
    for basis in ("curves", "linear"):
        pdscore("train", "loans.csv", "--target", "y", "--pairs", 0, "--basis", basis)
    output = pdscore("report", "loans.csv", "--version", 2, "--against", 1)
    assert output.count("Changes from version 1 to version 2:") == 1
    assert "  - Fields added: " in output
