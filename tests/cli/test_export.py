import csv
import json
import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import joblib
import numpy as np
import openpyxl
import polars as pl
import pytest
from scipy.interpolate import RegularGridInterpolator
from typer.testing import CliRunner

from pdscore.cli.export import app
from pdscore.model_store import Store
from pdscore.scoring.errors import SettingsError
from pdscore.scoring.fields import CategoryField, Constraints, NumberField
from pdscore.scoring.model import Curve, Model, Pair
from pdscore.training import TrainedModel
from tests.models import APPLICATION, build_artifact, build_small_model, generate_applications
from tests.training.export.term_models import (
    OBSERVED_MONTHS,
    VARIANTS,
    build_term_model,
    generate_term_applications,
    predict_curves,
)

LINEAR = build_small_model(
    curves=(
        Curve(field="income", knots=(5e4,), values=(0.0,), slope=-1e-5),
        *build_small_model().curves[1:],
    )
)


@pytest.fixture
def export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(model, *flags):
        number = Store("models").save(build_artifact(model)).number
        arguments = ["--version", str(number), "--json", *flags]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        return Path(json.loads(result.stdout)["output"]), TrainedModel.load("models", number)

    return run


def query_view(path, application, query):
    """Run `query` on the view `scores`, which applies the export at `path` to `application`."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(f"CREATE TABLE t ({', '.join(application)})")
        placeholders = ", ".join("?" * len(application))
        database.execute(f"INSERT INTO t VALUES ({placeholders})", list(application.values()))
        database.execute(f"CREATE VIEW scores AS {path.read_text()}")
        return database.execute(query).fetchall()


def test_sql_export_runs_unmodified(export):
    path, model = export(
        build_small_model(), "--format", "sql", "--dialect", "sqlite", "--table", "t"
    )
    ((pd,),) = query_view(path, APPLICATION, "SELECT pd FROM scores")
    assert path.name == "pdscore-v1.sql"
    assert pd == pytest.approx(model.predict_pd(APPLICATION), abs=1e-12)


@pytest.mark.parametrize(
    "flags",
    [
        ["sql", "--table", "t"],
        ["csv", "--dialect", "duckdb"],
        ["csv", "--months", "12"],
        ["scorecard", "--by-month"],
    ],
)
def test_flags_incompatible_with_format_are_rejected(export, flags):
    with pytest.raises(SettingsError, match="--dialect"):
        export(build_small_model(), "--format", *flags)


def read_sheets(path):
    workbook = openpyxl.load_workbook(path)
    return {sheet.title: list(sheet.iter_rows(values_only=True)) for sheet in workbook}


def sum_field_rows(sheet, application):
    """Add up the rows of a sheet of curves that apply to `application`."""

    def format_label(value):
        return (
            "(missing)" if value is None else value if isinstance(value, str) else f"code {value:g}"
        )

    total = 0
    for name, value in application.items():
        rows = [row[1:] for row in sheet if row[0] == name]
        labels = (format_label(value), "(any other level)")
        if named := [row for row in rows if row[0] in labels]:
            total += named[0][3]
            continue
        _, low, high, points, _, slope = next(x for x in rows if x[2] is None or value < x[2])
        total += points + (slope or 0) * (value - (high if low is None else low))
    return total


def compute_points(workbook, application):
    """Compute the points of `application` by following the Read me sheet."""
    total = dict(workbook["Read me"])["Base points"]
    total += sum_field_rows(workbook["Points"], application)
    (title, *_), (_, *homes), *grid = workbook["Pairs"]
    assert title == "Points for home (down) with income (across)"
    (row,) = [row[1:] for row in grid if row[0] == application["home"]]
    return total + np.interp(application["income"], homes, row)


@pytest.mark.parametrize("model", [build_small_model(), LINEAR])
def test_scorecard_reproduces_points_and_grades(export, model):
    path, trained = export(model, "--format", "scorecard")
    workbook = read_sheets(path)
    for application in generate_applications(100):
        score, points = trained.score(application), compute_points(workbook, application)
        assert points == pytest.approx(score["points"], abs=1e-9)
        grade = next(row[0] for row in workbook["Grades"][1:] if row[3] is None or points >= row[3])
        assert grade == score["grade"]
        for reason in trained.decide(application, threshold=0)["decision"]["reasons"]:
            listed = [(field, code, text) for field, code, _, text in workbook["Reasons"]]
            assert (reason["field"], reason["code"], reason["text"]) in listed


def test_grid_sums_all_pairs_of_two_numeric_fields(export):
    def build_curve(name, *knots):
        return Curve(field=name, knots=knots, values=np.sin(knots).tolist())

    pairs = [
        Pair(left=build_curve("a", 0, 2), right=build_curve("b", 1, 4), weight=0.5, offset=0.1),
        Pair(left=build_curve("b", 0, 3), right=build_curve("a", 1, 5), weight=-2, offset=0.2),
    ]
    fields, curves = [NumberField(name=x) for x in "ab"], [Curve(field=x) for x in "ab"]
    model = Model(fields=fields, baseline=0, curves=curves, pairs=pairs)
    path, trained = export(model, "--format", "scorecard")
    workbook = read_sheets(path)
    _, (_, *across), *rows = workbook["Pairs"]
    grid = RegularGridInterpolator(([row[0] for row in rows], across), [row[1:] for row in rows])
    points = dict(workbook["Read me"])["Base points"] + grid([(1.3, 2.2)])[0]
    assert points == pytest.approx(trained.score({"a": 1.3, "b": 2.2})["points"])


def test_grid_lists_only_levels_with_distinct_effects(export):
    levels = tuple(f"shop {number:03}" for number in range(500))
    fields = [CategoryField(name=x, levels=levels, pooled=levels[400:]) for x in "ab"]
    left, right = (Curve(field=x, named={"shop 007": 2.0}, other=-0.5) for x in "ab")
    pair = Pair(left=left, right=right, weight=0.3, offset=0.1)
    model = Model(fields=fields, baseline=0, curves=[Curve(field=x) for x in "ab"], pairs=[pair])
    path, trained = export(model, "--format", "scorecard")
    workbook = read_sheets(path)
    _, (_, *across), (_, *named), (_, *others) = workbook["Pairs"]
    assert across == ["shop 007", "(any other level)"]
    base = dict(workbook["Read me"])["Base points"]
    for level, points in (("shop 007", named[1]), ("shop 008", others[1])):
        assert base + points == pytest.approx(
            trained.score({"a": level, "b": "shop 450"})["points"]
        )


def test_scorecard_reproduces_unknown_value_of_field_with_fixed_points(export):
    constraints = Constraints(points={"office": 0, "sales": -20})
    field = CategoryField(name="job", levels=("office", "sales"), constraints=constraints)
    curve = Curve(field="job", named={"office": -np.log(2) / 2, "sales": np.log(2) / 2})
    model = Model(fields=[field], baseline=0, curves=[curve], unknown="average")
    path, trained = export(model, "--format", "scorecard")
    workbook = read_sheets(path)
    points = {row[1]: row[4] for row in workbook["Points"]}.get("(any unlisted value)", 0)
    total = dict(workbook["Read me"])["Base points"] + points
    assert total == pytest.approx(trained.score({"job": "pilot"})["points"])


@pytest.mark.parametrize(("maximum", "min_points"), [(None, None), (3, -60)])
def test_scorecard_points_range_includes_the_slope(export, maximum, min_points):
    curve = Curve(field="x", knots=[0], values=[0], slope=np.log(2), flat_side="below")
    model = Model(fields=[NumberField(name="x", maximum=maximum)], baseline=0, curves=[curve])
    _, row = read_sheets(export(model, "--format", "scorecard")[0])["Fields"]
    assert list(row[-2:]) == pytest.approx([min_points, 0])


def test_scorecard_text_is_never_a_formula(export):
    field = CategoryField(
        name="=1+1", levels=("=A1", "{=B1}", "http://a.example"), reason_text="=C1"
    )
    model = Model(fields=[field], baseline=0, curves=[Curve(field="=1+1", named={"=A1": 1})])
    workbook = openpyxl.load_workbook(export(model, "--format", "scorecard")[0])
    cells = [cell for sheet in workbook for row in sheet for cell in row]
    assert {"=1+1", "=C1", *field.levels} <= {x.value for x in cells if x.data_type == "s"}
    assert not any(cell.data_type == "f" or cell.hyperlink for cell in cells)


def read_terms_table(path):
    terms = defaultdict(lambda: defaultdict(list))
    for row in csv.DictReader(path.read_text().splitlines()):
        terms[row["term"]][row["part"]].append(row)
    return terms


def evaluate_factor(rows, application):
    if not rows[0]["field"]:
        return float(rows[0]["value"])
    x = application[rows[0]["field"]]
    named = {row["level"] or row["at"]: float(row["value"]) for row in rows}
    if x is None or isinstance(x, str):
        return named[x or "missing"]
    knots, codes = (
        {float(row["x"]): float(row["value"]) for row in rows if row["at"] == position}
        for position in ("knot", "special")
    )
    interpolated = np.interp(x, list(knots), list(knots.values()))
    return codes.get(x, interpolated + named.get("slope", 0) * (x - min(knots)))


@pytest.mark.parametrize("model", [build_small_model(), LINEAR])
def test_terms_table_reproduces_log_odds(export, model):
    path, trained = export(model, "--format", "csv")
    terms = read_terms_table(path)
    for application in generate_applications(30):
        log_odds = 0
        for factors in terms.values():
            values = {
                factor: evaluate_factor(rows, application) for factor, rows in factors.items()
            }
            log_odds += -values.pop("offset", 0) + np.prod(list(values.values()))
        assert log_odds == pytest.approx(trained.score(application)["log_odds"])


def test_exported_estimator_gives_same_pds(export):
    path, trained = export(build_small_model(), "--format", "joblib")
    frame = pl.DataFrame(generate_applications(100))
    assert np.array_equal(joblib.load(path).predict_proba(frame)[:, 1], trained.predict_pd(frame))


def test_sql_export_passes_months_and_by_month(export):
    flags = ["--dialect", "sqlite", "--table", "t", "--months", "6", "--by-month"]
    model, application = build_term_model("numeric term"), APPLICATION | {"term": 9}
    path, _ = export(model, "--format", "sql", *flags)
    rows = query_view(path, application, "SELECT cumulative_pd, pd_6 FROM scores ORDER BY month")
    expected = predict_curves(model, [application]).default[1:, 0]
    np.testing.assert_allclose(rows, [(pd, expected[5]) for pd in expected], atol=1e-12)


def recompute_curves(parameters, pd, prepayment_score, term_value):
    """Follow the documented steps month by month. `parameters` maps (term, part, at) to a value."""
    constants = {
        at or part: x for (name, part, at), x in parameters.items() if name == "term structure"
    }
    term = 600
    if "median_term" in constants:
        term = int(np.ceil(constants.get(term_value, term_value)))
    default_score = constants["score_scale"] * (np.log(pd / (1 - pd)) - constants["baseline"])

    def compute_hazard(name, month):
        ages = {at: x for (hazard, _, at), x in parameters.items() if hazard == name and at}
        if not ages:
            return 0
        log_age = np.log(min(month, max(ages)))
        covariates = {
            "default_score": default_score,
            "default_score_log_age": default_score * log_age,
            "prepayment_score": prepayment_score,
            "prepayment_score_log_age": prepayment_score * log_age,
        }
        if "median_term" in constants:
            clipped_term = min(max(term, constants["min_term"]), constants["max_term"])
            covariates |= {
                "log_term": np.log(clipped_term / constants["median_term"]),
                "elapsed_fraction": month / term,
                "final_phase": max(month / term - 0.75, 0) / 0.25,
                "last_month": month == term,
            }
        log_odds = np.interp(log_age, np.log(list(ages)), list(ages.values()))
        log_odds += sum(parameters[name, part, None] * x for part, x in covariates.items())
        return 1 / (1 + np.exp(-log_odds))

    survival, exits = 1, []
    for month in range(1, term + 1):
        h = compute_hazard("default hazard", month)
        q = compute_hazard("prepayment hazard", month) if month < term else 0
        exits.append((survival * h, survival * (1 - h) * q))
        survival *= (1 - h) * (1 - q)
    default, prepayment = np.cumsum(exits, axis=0).T
    at_horizon = default[min(int(constants["horizon_months"]), term) - 1]
    k = pd / (1 - pd) * (1 - at_horizon) / at_horizon
    normalizer = k * default + 1 - default
    return np.array([k * default / normalizer, prepayment / normalizer[-1]])


def assert_recomputation_matches(model, variant, parameters, compute_prepayment_score):
    for application in generate_term_applications(variant)[: 3 if variant == "text term" else 6]:
        expected = predict_curves(model, [application])
        pd, score = expected.get_default_at(12)[0], compute_prepayment_score(application)
        np.testing.assert_allclose(
            recompute_curves(parameters, pd, score, application["term"]),
            [expected.default[1:, 0], expected.prepayment[1:, 0]],
            atol=1e-12,
        )


def read_hazards_sheet(workbook):
    return {tuple(row[:3]): row[3] for row in workbook["Hazards"][1:]}


@pytest.mark.parametrize("variant", VARIANTS)
def test_scorecard_reproduces_curves_of_any_loan(export, variant):
    model = build_term_model(variant)
    workbook = read_sheets(export(model, "--format", "scorecard")[0])
    sheet = workbook.get("Prepayment")
    assert_recomputation_matches(
        model,
        variant,
        read_hazards_sheet(workbook),
        lambda application: sum_field_rows(sheet, application) if sheet else 0,
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_terms_table_reproduces_curves_of_any_loan(export, variant):
    model = build_term_model(variant)
    path, _ = export(model, "--format", "csv")
    rows = pl.read_csv(path, schema_overrides={"level": pl.String}).iter_rows(named=True)
    parameters = {(x["term"], x["part"], x["level"] or x["x"]): x["value"] for x in rows}
    terms = read_terms_table(path)
    curves = [terms[name]["curve"] for name in terms if name.startswith("prepayment curve")]
    assert_recomputation_matches(
        model,
        variant,
        parameters,
        lambda application: sum(evaluate_factor(curve, application) for curve in curves),
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_term_structure_sheet_matches_hazards_and_marks_extrapolation(export, variant):
    workbook = read_sheets(export(build_term_model(variant), "--format", "scorecard")[0])
    parameters, grades = read_hazards_sheet(workbook), workbook["Grades"][1:]
    grids = {}
    for row in workbook["Term structure"]:
        if str(row[2]).startswith("Cumulative PD"):
            grid = grids[row[0]] = []
        elif isinstance(row[0], int):
            grid.append(row)
    level_by_term = {x: at for (_, part, at), x in parameters.items() if part == "level_months"}
    assert grids.keys() == {"Any term"} if variant == "no term" else "Term of 60 months" in grids
    for title, grid in grids.items():
        months, marks, *columns = zip(*grid, strict=True)
        term = level_by_term.get(len(grid), len(grid))
        assert title in ("Any term", f"Term of {len(grid)} months")
        assert marks == tuple("extrapolated" if x > OBSERVED_MONTHS else "observed" for x in months)
        score = 0
        if variant in ("numeric term", "text term"):
            score = sum_field_rows(workbook["Prepayment"], {"term": term})
        for index in (0, 5, 9):
            _, low, high, *_ = grades[index]
            expected = recompute_curves(parameters, (low + high) / 2, score, term)[:, : len(grid)]
            measure_count = 1 if variant == "no prepayment" else 2
            np.testing.assert_allclose(columns[index :: len(grades)], expected[:measure_count])


def test_single_horizon_scorecard_has_no_term_structure(export):
    workbook = read_sheets(export(build_small_model(), "--format", "scorecard")[0])
    assert list(workbook) == ["Read me", "Points", "Pairs", "Fields", "Reasons", "Grades"]
