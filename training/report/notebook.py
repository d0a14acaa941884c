"""A model's summary, field plots and report, as objects that a notebook displays."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from markupsafe import Markup

from pdscore.model_store import Artifact, Store, Version
from pdscore.training.evaluation.figures import ReportData
from pdscore.training.io.names import find_column
from pdscore.training.io.reading import Source
from pdscore.training.report.field_plot import build_field_plot
from pdscore.training.report.model_sections import describe_fields
from pdscore.training.report.page import render_template
from pdscore.training.report.validation import validate
from pdscore.training.report.validation_page import render_validation_page


@dataclass(frozen=True, repr=False)
class Document:
    """An HTML page or SVG image, with the values that it shows."""

    text: str
    data: ReportData

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `text` to `path`, replacing any file there."""
        Path(path).write_text(self.text, "utf-8")

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: display it in a notebook, or call save(path)>"


class FieldImage(Document):
    def _repr_svg_(self) -> str:
        return self.text


class ReportPage(Document):
    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and script apart from the notebook's.
        frame = Markup(
            '<iframe title="Validation report" sandbox="allow-scripts" srcdoc="{}" '
            'style="width: 100%; height: 48rem; border: 0; background: white"></iframe>'
        )
        return str(frame.format(self.text))


def render_summary(artifact: Artifact) -> str:
    """Render the metrics, checks and fields of `artifact` as an HTML fragment."""
    return render_template(
        "summary.html", metrics=artifact.metrics, model=artifact.model, fields=_describe(artifact)
    )


def render_field_image(artifact: Artifact, name: str) -> FieldImage:
    fields = {field["field"]: field for field in _describe(artifact)}
    field = fields[find_column(list(fields), name, "a field of the model")]
    svg = render_template("field_image.svg", plot=build_field_plot(field), name=field["field"])
    return FieldImage(svg.strip(), field)


def render_report(
    source: Version | Artifact, data: Source | None, options: Mapping[str, Any]
) -> ReportPage:
    """Validate a stored version, or an unsaved artifact by way of a temporary store."""
    with TemporaryDirectory() as directory:
        version = source if isinstance(source, Version) else Store(directory).save(source)
        report = validate(version, data, **options)
    label = None if isinstance(source, Version) else "an unsaved model"
    if label:
        verdict, subject = report["verdict"], f"Version {version.number}"
        verdict["headline"] = verdict["headline"].replace(subject, "This unsaved model", 1)
    return ReportPage(render_validation_page(report, label), dict(report))


def _describe(artifact: Artifact) -> list[ReportData]:
    return describe_fields(artifact, artifact.evidence.field_bins, artifact.evidence.performance)
