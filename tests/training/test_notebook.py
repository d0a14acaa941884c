import re
from xml.etree import ElementTree

import polars as pl
import pytest

from pdscore.scoring.errors import DataError
from pdscore.training import TrainedModel
from tests.training.datasets import generate_loans, train_model

NAME = "<i>score</i> & more"


@pytest.fixture(scope="module")
def model():
    frame = generate_loans()
    return train_model(frame.rename({frame.columns[0]: NAME}), include=NAME)


def test_summary_shows_metrics_and_escapes_names(model):
    html = model._repr_html_()
    assert f"AUC {model.metrics.auc:.3f}" in html
    assert "&lt;i&gt;score" in html
    assert NAME not in html


def test_every_field_has_a_valid_svg_image(model, tmp_path):
    for field in model.fields:
        model.plot_field(field.name).save(tmp_path / "field.svg")
        assert field.name in ElementTree.parse(tmp_path / "field.svg").getroot().itertext()
    with pytest.raises(DataError, match="There is no column nothing"):
        model.plot_field("nothing")


def test_report_names_the_stored_version(model, tmp_path):
    page = model.build_report()
    assert "Validation report: an unsaved model" in page.text
    assert page.data["verdict"]["headline"].startswith("This unsaved model ")
    assert page.data["ranking"]["auc"]["value"] == pytest.approx(model.metrics.auc)
    assert "<script" not in page._repr_html_()
    for _ in range(2):
        TrainedModel(model.artifact).save(tmp_path)
    assert (
        TrainedModel.load(tmp_path, 2).with_reading(decimal=".").build_report().data["version"] == 2
    )


def test_report_of_unsaved_model_has_no_version_number(model):
    frame = pl.concat([generate_loans(), generate_loans(800, seed=1)])
    page = model.build_report(frame.rename({frame.columns[0]: NAME}), incumbent=NAME)
    assert "This model’s lead" in page.text
    assert not re.findall(".{0,40}[Vv]ersion 1.{0,40}", page.text)


def test_report_uses_the_reading_options(model):
    frame = generate_loans(500, seed=1)
    frame = frame.rename({frame.columns[0]: NAME})
    name = next(field.name for field in model.fields if field.kind == "number")
    cells = frame[name].cast(str).scatter(0, "withheld")
    page = model.with_reading(missing=["withheld"]).build_report(frame.with_columns(cells))
    rejected = page.data["file"]["refused"]
    assert not rejected or all("finite number" not in x["message"] for x in rejected["causes"])
