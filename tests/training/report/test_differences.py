"""What differs between two versions, and between a grade's PD and its observed rate."""

import polars as pl
import pytest

from pdscore.training import recalibrate, train
from pdscore.training.data.synthetic import TARGET
from pdscore.training.report.differences import list_differences
from pdscore.training.report.validation import validate
from pdscore.training.report.validation_page import render_validation_page
from tests.training.report.datasets import SETTINGS, generate_loans


def get_changes(differences):
    return {row["aspect"]: row["change"] for row in differences}


def test_comparison_lists_fields_shapes_and_settings(version, weaker_version):
    report = validate(weaker_version, generate_loans(1, 500), against=version)
    changes = get_changes(report["against"]["differences"])
    assert "bureau_score" in changes["Fields dropped"]
    assert changes["Curve of income"].endswith("→ falling, linear")
    assert changes["Setting basis"] == '"curves" → "linear"'
    assert changes["Setting exclude"] == 'not set → ["bureau_score", "utilisation"]'
    assert not changes.keys() & {"Data", "Horizon", "Recalibration"}
    assert "What changed from version 1 to version 2" in render_validation_page(report)
    assert list_differences(version, version) == []


def test_champion_differences_need_no_data(version, tmp_path):
    loans = generate_loans(1, 3_000)
    is_flipped = (pl.col("utilisation") > 0.6) & (pl.col("bureau_score") > 690)
    loans = loans.with_columns(pl.when(is_flipped).then(1).otherwise(TARGET).alias(TARGET))
    retrained = train(loans, **SETTINGS, horizon_months=24, shapes="free").save(tmp_path)
    report = validate(retrained, champion=version)
    changes = get_changes(report["champion"]["differences"])
    assert changes["Horizon"] == "not stated → 24 months"
    assert changes["Data"].startswith("2,000 rows of loans.csv")
    assert "bureau_score × utilisation" in changes["Pairs added"]
    assert "not stated → 24 months" in render_validation_page(report)


def test_recalibration_changes_no_field(version, tmp_path):
    recalibrated = recalibrate(version, generate_loans(1)).save(tmp_path)
    changes = get_changes(list_differences(recalibrated, version))
    assert changes.keys() == {"Data", "Recalibration"}
    assert changes["Recalibration"].startswith("none → version 1’s log-odds × ")


@pytest.mark.parametrize(("label", "mark", "other_mark"), [(0, "▲", "▼"), (1, "▼", "▲")])
def test_grades_outside_their_intervals_are_marked(version, label, mark, other_mark):
    loans = generate_loans(1).filter((pl.col(TARGET) != label) | (pl.col("period") % 4 == 0))
    report = validate(version, loans)
    grades = [row for row in report["calibration"]["grades"] if row["loans"]]
    outside = [x for x in grades if not x["interval"][0] <= x["mean_pd"] <= x["interval"][1]]
    table = render_validation_page(report).partition("<h3>Grades")[2].partition("<tfoot>")[0]
    assert 0 < table.count(mark) == len(outside) < len(grades)
    assert other_mark not in table
