"""Exports a model as a scorecard workbook, from which any score can be calculated manually."""

import io
import math
import textwrap
import zipfile
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xlsxwriter

from pdscore.model_store import Version
from pdscore.scoring.fields import UNSEEN, CategoryField, Field, NumberField
from pdscore.scoring.model import Curve, Model, TermStructure
from pdscore.scoring.odds import logit
from pdscore.scoring.reasons import create_reason_ranker
from pdscore.scoring.scorer import list_interactions
from pdscore.scoring.shapes import infer_shapes
from pdscore.scoring.values import Floats
from pdscore.training.export.grade_curves import iter_grade_curves
from pdscore.training.export.hazards import PART_DESCRIPTIONS, iter_formulas, iter_parameters

SIGNATURE = b"pdscore scorecard"
"""The zip comment. Spreadsheets drop it on save, so an edited workbook is never overwritten."""

_Cell = str | float | None
_Row = Sequence[_Cell]

_Style = dict[str, object]
_Columns = dict[str, tuple[int, _Style]]
"""Maps each heading to its column's width in characters and style."""

_POINTS: _Style = {"num_format": "+0.0;-0.0;0.0", "align": "right"}
_SCORE: _Style = {"num_format": "0.0", "align": "right"}
_PD: _Style = {"num_format": "0.00#%", "align": "right"}
_PROBABILITY: _Style = {"num_format": "0.00%", "align": "right"}
_LOG_ODDS: _Style = {"num_format": "+0.0000;-0.0000;0.0000", "align": "right"}
_EXTRAPOLATED: _Style = {"italic": True, "bg_color": "#FFF4D6"}
_NUMBER: _Style = {"align": "right"}
_TEXT: _Style = {"text_wrap": True, "align": "left", "indent": 1}
_BOLD: _Style = {"bold": True}
_HEADING: _Style = {"bold": True, "bg_color": "#1F3A5F", "font_color": "#FFFFFF"}
_LINE_HEIGHT = 15
_POINTS_TOLERANCE = 1e-10
"""Differences in points up to this value are rounding error."""

_RANGE_COLUMNS: _Columns = {
    "Field": (28, _TEXT),
    "Applies to": (30, _TEXT),
    "From": (13, _NUMBER),
    "To": (13, _NUMBER),
}
_COLUMNS: dict[str, _Columns] = {
    "Read me": {"Scorecard": (30, _TEXT | _BOLD), "": (100, _TEXT)},
    "Points": {
        **_RANGE_COLUMNS,
        "Points": (10, _POINTS),
        "Points at To": (15, _POINTS),
        "Points per unit": (18, _NUMBER),
    },
    "Fields": {
        "Field": (28, _TEXT),
        "Description": (30, _TEXT),
        "Effect on PD": (56, _TEXT),
        "Valid from": (13, _NUMBER),
        "Valid to": (13, _NUMBER),
        "Fewest points": (17, _POINTS),
        "Most points": (15, _POINTS),
    },
    "Reasons": {
        "Field": (28, _TEXT),
        "Code": (10, _TEXT),
        "When its value is": (28, _TEXT),
        "Wording": (70, _TEXT),
    },
    "Grades": {
        "Grade": (14, _TEXT),
        "PD above": (14, _PD),
        "PD up to": (14, _PD),
        "Points at least": (18, _SCORE),
        "Points below": (18, _SCORE),
    },
    "Hazards": {
        "Component": (22, _TEXT),
        "Part": (30, _TEXT),
        "At": (16, _TEXT),
        "Value": (14, _NUMBER),
        "Meaning": (70, _TEXT),
    },
    "Prepayment": {
        **_RANGE_COLUMNS,
        "Score": (10, _LOG_ODDS),
        "Score at To": (15, _LOG_ODDS),
        "Score per unit": (18, _NUMBER),
    },
}


def build_scorecard_workbook(version: Version) -> bytes:
    model, content = version.model, io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True}) as workbook:
        _SheetWriter(workbook, "Read me").write_table(_iter_readme_rows(version))
        _SheetWriter(workbook, "Points").write_table(_iter_point_rows(model))
        if model.pairs:
            _write_pairs(_SheetWriter(workbook, "Pairs"), model)
        _SheetWriter(workbook, "Fields").write_table(_iter_field_rows(model))
        _SheetWriter(workbook, "Reasons").write_table(_iter_reason_rows(version))
        _SheetWriter(workbook, "Grades").write_table(_iter_grade_rows(model))
        if structure := model.term_structure:
            _write_grade_curves(_SheetWriter(workbook, "Term structure"), version, structure)
            _SheetWriter(workbook, "Hazards").write_table(_iter_hazard_rows(model))
            if structure.prepayment_curves:
                rows = _iter_curve_rows(model.fields, structure.prepayment_curves, 1.0, {})
                _SheetWriter(workbook, "Prepayment").write_table(rows)
    with zipfile.ZipFile(content, "a") as archive:
        archive.comment = SIGNATURE
    return content.getvalue()


class _SheetWriter:
    """Appends rows to a worksheet. Strings are always written as text, never as formulas."""

    def __init__(self, workbook: Any, name: str) -> None:
        self._workbook, self._row_index = workbook, 0
        self._formats: dict[str, Any] = {}
        self.sheet = workbook.add_worksheet(name)
        self.sheet.hide_gridlines(2)
        self.sheet.set_landscape()
        self.sheet.fit_to_pages(1, 0)

    def write_row(self, cells: _Row = (), styles: Iterable[_Style] = ()) -> None:
        for column, (cell, style) in enumerate(zip(cells, styles, strict=False)):
            if isinstance(cell, str) and cell:
                self.sheet.write_string(self._row_index, column, cell, self._get_format(style))
            elif isinstance(cell, float | int) and math.isfinite(cell):
                number_style = style if "num_format" in style else style | _build_number_style(cell)
                self.sheet.write_number(
                    self._row_index, column, cell, self._get_format(number_style)
                )
            else:
                self.sheet.write_blank(self._row_index, column, None, self._get_format(style))
        self._row_index += 1

    def write_table(self, rows: Iterable[_Row]) -> None:
        """Write a frozen header and `rows`, with a top border wherever the first cell changes."""
        columns = _COLUMNS[self.sheet.name]
        widths, styles = zip(*columns.values(), strict=True)
        for index, width in enumerate(widths):
            self.sheet.set_column(index, index, width)
        self.write_row(list(columns), [style | _HEADING for style in styles])
        self.sheet.freeze_panes(1, 0)
        self.sheet.repeat_rows(0)
        group = None
        for row in rows:
            # Not every spreadsheet fits a row's height to its wrapped text.
            texts = ((x, width) for x, width in zip(row, widths, strict=True) if isinstance(x, str))
            line_count = max(len(textwrap.wrap(text, int(0.85 * width))) for text, width in texts)
            self.sheet.set_row(self._row_index, _LINE_HEIGHT * max(line_count, 1) + 1)
            border = {"top": 1, "top_color": "#A0A8B4"} if row[0] != group else {}
            self.write_row(row, [style | border for style in styles])
            group = row[0]

    def _get_format(self, style: _Style) -> Any:
        if (key := repr(style)) not in self._formats:
            self._formats[key] = self._workbook.add_format({"valign": "top", **style})
        return self._formats[key]


def _build_number_style(number: float) -> _Style:
    decimals = _format_number(number).partition(".")[2]
    return {"num_format": f"#,##0.{'0' * len(decimals)}".rstrip(".")}


def _format_number(number: float) -> str:
    """Format `number` to five significant digits, without truncating its integer part."""
    decimals = min(max(4 - math.floor(math.log10(abs(number) or 1)), 0), 15)
    text = f"{number:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def _iter_readme_rows(version: Version) -> Iterator[_Row]:
    model, provenance, scale = version.model, version.provenance, version.model.scale
    yield "Version", f"{version.number}, trained on {provenance.trained_at[:10]}"
    yield "Model's SHA-256", version.sha256
    if provenance.default_definition:
        yield "Default means", provenance.default_definition
    if provenance.horizon_months:
        yield "Horizon", f"{provenance.horizon_months} months"
    yield "Base points", model.base_points
    yield (
        "To score an application",
        "Start from the base points, and add the points of each field from the Points sheet"
        + (", and those of each grid on the Pairs sheet" if model.pairs else "")
        + ". More points are safer. Points are shown rounded, and the cells hold them in full.",
    )
    yield (
        "Numbers",
        "A special code has a row of its own. Within a range, points run in a straight line: take "
        "Points, and add Points per unit for each unit above From (or, without a From, above To).",
    )
    if model.pairs:
        yield (
            "Pairs",
            "Each grid holds extra points for two fields together. Between two listed numbers, "
            "interpolate in a straight line; beyond the first or the last, use that one. A level "
            "that a grid does not list takes its entry for any other level.",
        )
    unknown = "adds no points" if model.unknown == "average" else "is refused, and gets no score"
    if model.unknown == "average" and model.point_offsets:
        unknown = (
            "takes the field's row for any unlisted value if it has one, or else adds no points"
        )
    yield (
        "Values that have no row",
        f"A level, a code or a missing value without a row {unknown}. A number outside the valid "
        "range on the Fields sheet is refused.",
    )
    yield (
        "From points to PD",
        f"PD = 1 / (1 + {scale.base_odds:g} × 2 ^ ((points − {scale.base_points:g}) / "
        f"{scale.points_to_double:g})). The Grades sheet gives the grade.",
    )
    yield (
        "Reasons",
        "A decline lists up to four fields that cost the applicant most. The Reasons sheet has "
        "every wording.",
    )
    if model.term_structure:
        yield (
            "Term structure",
            "The Term structure sheet gives the cumulative PD and prepayment by month for each "
            "grade. Each column is one loan, whose PD at the horizon is the midpoint of the grade, "
            "and whose prepayment score is the average for its term. Months after "
            f"{model.term_structure.observed_months} are extrapolated: too few training loans "
            "reached them. The steps below give the curves of any loan.",
        )
        yield from iter_formulas(model.term_structure)


def _iter_point_rows(model: Model) -> Iterator[_Row]:
    factor = -model.scale.points_per_log_odds
    return _iter_curve_rows(
        model.fields, model.curves, factor, model.point_offsets, model.unknown == "average"
    )


def _iter_curve_rows(
    fields: Sequence[Field],
    curves: Sequence[Curve],
    factor: float,
    offsets: Mapping[str, float],
    scores_unknown: bool = False,
) -> Iterator[_Row]:
    """Yield a row for each range and state of each field, as `factor` × curve + offset.

    If `scores_unknown`, a field with an offset also has a row for values unseen in training.
    """
    for field, curve in zip(fields, curves, strict=True):
        offset = offsets.get(field.name, 0.0)
        if isinstance(field, NumberField):
            knots = np.array(curve.knots or (0.0,))
            points = factor * _evaluate_numeric_curve(curve, knots) + offset
            below_slope, above_slope = (factor * slope or None for slope in curve.outer_slopes)
            # Omit knots in the interior of a constant segment.
            is_sloped = np.pad(
                np.abs(np.diff(points)) > _POINTS_TOLERANCE, 1, constant_values=bool(curve.slope)
            )
            is_needed = is_sloped[:-1] | is_sloped[1:] if is_sloped.any() else knots == knots[0]
            knots, points = knots[is_needed], points[is_needed]
            yield (
                field.name,
                f"below {_format_number(knots[0])}",
                None,
                knots[0],
                points[0],
                None,
                below_slope,
            )
            for low, high, start, end in zip(knots, knots[1:], points, points[1:], strict=False):
                label, slope = (
                    f"{_format_number(low)} to {_format_number(high)}",
                    (end - start) / (high - low),
                )
                line = (end, slope) if abs(end - start) > _POINTS_TOLERANCE else (None, None)
                yield field.name, label, low, high, start, *line
            label = f"{_format_number(knots[-1])} or more"
            yield field.name, label, knots[-1], None, points[-1], None, above_slope
        labels, coded = _list_states(field)
        for label, state_points in zip(labels, factor * curve.evaluate(field, coded), strict=True):
            yield field.name, label, None, None, state_points + offset, None, None
        if offset and scores_unknown:  # The average effect is 0 only before the offset.
            yield field.name, "(any unlisted value)", None, None, offset, None, None


def _write_pairs(writer: _SheetWriter, model: Model) -> None:
    """Write one grid per field pair, summing all of the pair's terms."""
    writer.sheet.set_column(0, 0, 20)
    writer.sheet.set_column(1, 200, 10)
    for interaction in list_interactions(model):
        row_field, column_field = interaction.field.name, interaction.partner.name
        rows, x = _build_axis(interaction.field, interaction.curves)
        columns, y = _build_axis(interaction.partner, interaction.partner_curves)
        log_odds = interaction.evaluate(x[:, None], y) - interaction.offset
        writer.write_row([f"Points for {row_field} (down) with {column_field} (across)"], [_BOLD])
        writer.write_row([None, *columns], [_NUMBER | _HEADING] * (len(columns) + 1))
        for label, points in zip(rows, -model.scale.points_per_log_odds * log_odds, strict=True):
            writer.write_row([label, *points], [_NUMBER | _BOLD, *[_POINTS] * len(points)])
        writer.write_row()


def _build_axis(field: Field, curves: list[Curve]) -> tuple[list[_Cell], Floats]:
    """Return the labels of one grid axis, and their coded values."""
    knots = sorted({knot for curve in curves for knot in curve.knots})
    if isinstance(field, NumberField) and not knots:
        knots = [0.0]
    labels, coded = _list_states(
        field, listed_levels={level for curve in curves for level in curve.named}
    )
    numbers = np.array(knots)
    if isinstance(field, NumberField):  # A knot equal to a special code is an ordinary number.
        numbers = np.where(np.isin(numbers, field.special), np.nextafter(numbers, np.inf), numbers)
    return [*knots, *labels], np.r_[numbers, coded]


def _iter_field_rows(model: Model) -> Iterator[_Row]:
    shapes, points = infer_shapes(model), defaultdict(list)
    for name, _, _, _, row_points, *_ in _iter_point_rows(model):
        points[name].append(row_points)
    offsets, factor = model.point_offsets, -model.scale.points_per_log_odds
    for field, curve in zip(model.fields, model.curves, strict=True):
        if isinstance(field, NumberField):
            extremes = factor * _evaluate_sloped_ends(field, curve) + offsets.get(field.name, 0.0)
            points[field.name].extend(extremes)
        valid_range = (
            (field.minimum, field.maximum) if isinstance(field, NumberField) else (None, None)
        )
        field_points = np.array(points[field.name])
        description = shapes[field.name].words
        yield (
            field.name,
            field.description,
            description,
            *valid_range,
            field_points.min(),
            field_points.max(),
        )


def _evaluate_sloped_ends(field: NumberField, curve: Curve) -> Floats:
    """Evaluate `curve` at each end of the valid range where it slopes. No limit gives infinity."""
    ends = zip(curve.outer_slopes, (field.minimum, field.maximum), (-np.inf, np.inf), strict=True)
    return np.array(
        [
            slope * infinity if limit is None else _evaluate_numeric_curve(curve, np.r_[limit])[0]
            for slope, limit, infinity in ends
            if slope
        ]
    )


def _iter_reason_rows(version: Version) -> Iterator[_Row]:
    for reason in create_reason_ranker(version.scorer).texts:
        yield reason.field, reason.code, reason.state, reason.text


def _iter_grade_rows(model: Model) -> Iterator[_Row]:
    bounds = np.array([0.0, *(grade.max_pd for grade in model.scale.grades)])
    points = model.scale.compute_points(logit(bounds))
    for index, grade in enumerate(model.scale.grades):
        yield grade.name, bounds[index], bounds[index + 1], points[index + 1], points[index]


def _write_grade_curves(writer: _SheetWriter, version: Version, structure: TermStructure) -> None:
    """Write a grid of months × grades for each common term."""
    grades = [grade.name for grade in version.model.scale.grades]
    measures = ["Cumulative PD", "Cumulative prepayment"][: 2 if structure.prepayment else 1]
    headings = ["Month", "Evidence", *grades * len(measures)]
    writer.sheet.set_column(0, 1, 14)
    writer.sheet.set_column(2, len(headings) - 1, max(9, *(len(name) + 2 for name in grades)))
    writer.sheet.freeze_panes(0, 2)
    borders: list[_Style] = [{} if index else {"left": 1} for index in range(len(grades))]
    borders = [{}, {}, *borders * len(measures)]
    padding = [None] * (len(grades) - 1)
    for curves in iter_grade_curves(version):
        title = f"Term of {curves.terms[0]} months" if structure.term else "Any term"
        captions = [cell for measure in measures for cell in (f"{measure}, by grade", *padding)]
        writer.write_row([title, None, *captions], [_BOLD | border for border in borders])
        writer.write_row(headings, [_NUMBER | _HEADING | border for border in borders])
        probabilities = np.hstack([curves.default, curves.prepayment][: len(measures)])
        for month in range(1, len(probabilities)):
            is_extrapolated = month > structure.observed_months
            highlight = _EXTRAPOLATED if is_extrapolated else {}
            styles = [_NUMBER | _BOLD, _NUMBER, *[_PROBABILITY] * probabilities.shape[1]]
            writer.write_row(
                [month, "extrapolated" if is_extrapolated else "observed", *probabilities[month]],
                [style | border | highlight for style, border in zip(styles, borders, strict=True)],
            )
        writer.write_row()


def _iter_hazard_rows(model: Model) -> Iterator[_Row]:
    for parameter in iter_parameters(model):
        yield (
            parameter.term,
            parameter.part,
            parameter.level or parameter.x,
            parameter.value,
            PART_DESCRIPTIONS[parameter.part],
        )


def _list_states(
    field: Field, listed_levels: Container[str] | None = None
) -> tuple[list[str], Floats]:
    """Return the labels and coded values of the levels, special codes and null with an effect.

    If `field` has pooled levels, "(any other level)" also covers those not in `listed_levels`.
    """
    if isinstance(field, CategoryField):
        level_codes = {level: float(code) for code, level in enumerate(field.levels)}
        states = [
            (level, level_codes[level]) for level in dict.fromkeys([*field.order, *level_codes])
        ]
        if field.pooled:
            states = [
                state for state in states if listed_levels is None or state[0] in listed_levels
            ]
            states.append(("(any other level)", UNSEEN))
    else:
        known = (code for code in field.special if code not in field.unseen_special)
        states = [(f"code {code:.15g}", code) for code in known]
    if field.nullable:
        states.append(("(missing)", math.nan))
    return [label for label, _ in states], np.array([coded for _, coded in states], np.float64)


def _evaluate_numeric_curve(curve: Curve, numbers: Floats) -> Floats:
    """Evaluate `curve` at `numbers`, without treating any of them as a special code."""
    return curve.evaluate(NumberField(name=curve.field), numbers)
