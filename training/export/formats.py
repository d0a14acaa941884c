"""Exports a model as SQL, a scorecard or a table of terms.

Each format's library is imported lazily, so that it does not slow down the other formats.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pdscore.model_store import Version
from pdscore.model_store.outputs import OutputKind, open_output_path
from pdscore.scoring.fields import CategoryField, Field, normalize_level
from pdscore.scoring.model import Curve, Model
from pdscore.training.export.hazards import iter_parameters

if TYPE_CHECKING:
    import polars as pl

_QUERY = OutputKind("a query from pdscore", (), rb"\A-- pdscore version ", is_private=False)
_TERMS = OutputKind("a table of terms", (".csv",), rb"\Aterm,part,field,", is_private=False)

_COLUMNS = ("term", "part", "field", "at", "x", "level", "value")
_Row = dict[str, str | float | None]


def export_sql(
    version: Version,
    path: Path,
    dialect: str,
    table: str,
    keep: Sequence[str] = (),
    *,
    months: Sequence[int] = (),
    by_month: bool = False,
) -> None:
    from pdscore.training.export.sql import build_scoring_query

    model, provenance = version.model, version.provenance
    inputs = [*version.scorer.names, *(unused.name for unused in model.unused)]
    training_columns = [*inputs, *provenance.kept_out, str(provenance.settings.get("target", ""))]
    query = build_scoring_query(
        model, dialect, table, keep, training_columns, months=months, by_month=by_month
    )
    with open_output_path(path, _QUERY) as temporary_path:
        header = f"-- pdscore version {version.number}, SHA-256 {version.sha256}"
        if dialect.lower().startswith("postgres"):
            header += "\n-- Run SET jit = off first: compiling this takes longer than running it."
        temporary_path.write_bytes(f"{header}\n{query}\n".encode())


def export_scorecard(version: Version, path: Path) -> None:
    from pdscore.training.export.scorecard import SIGNATURE, build_scorecard_workbook

    kind = OutputKind("an unedited scorecard", (".xlsx",), SIGNATURE + rb"\Z", is_private=False)
    with open_output_path(path, kind) as temporary_path:
        temporary_path.write_bytes(build_scorecard_workbook(version))


def export_terms(version: Version, path: Path) -> None:
    import polars as pl

    from pdscore.training.io.writing import write_frames

    schema = {name: pl.Float64 if name in ("x", "value") else pl.String for name in _COLUMNS}
    with open_output_path(path, _TERMS) as temporary_path:
        write_frames(
            iter([pl.DataFrame(list(_iter_term_rows(version.model)), schema)]),
            temporary_path,
            ".csv",
        )


def _iter_term_rows(model: Model) -> Iterator[_Row]:
    fields = {field.name: field for field in model.fields}
    yield {"term": "baseline", "part": "baseline", "value": model.baseline}
    for number, curve in enumerate(model.curves, 1):
        for point in _iter_curve_rows(curve, fields[curve.field]):
            yield {"term": f"curve {number}", "part": "curve", "field": curve.field, **point}
    for number, pair in enumerate(model.pairs, 1):
        term = f"pair {number}"
        yield {"term": term, "part": "weight", "value": pair.weight}
        yield {"term": term, "part": "offset", "value": pair.offset}
        for side_name, side in (("left", pair.left), ("right", pair.right)):
            for point in _iter_curve_rows(side, fields[side.field]):
                yield {"term": term, "part": side_name, "field": side.field, **point}
    if model.term_structure:
        for number, curve in enumerate(model.term_structure.prepayment_curves, 1):
            term = f"prepayment curve {number}"
            for point in _iter_curve_rows(curve, fields[curve.field]):
                yield {"term": term, "part": "curve", "field": curve.field, **point}
        yield from (parameter._asdict() for parameter in iter_parameters(model))


def build_curve_frame(model: Model) -> "pl.DataFrame":
    """Return the rows of every field's own curve, in log-odds and in scorecard points."""
    import polars as pl

    offsets, factor = model.point_offsets, model.scale.points_per_log_odds
    rows = [
        {"field": field.name, **row}
        for field, curve in zip(model.fields, model.curves, strict=True)
        for row in _iter_curve_rows(curve, field)
    ]
    schema = {"field": str, "at": str, "x": float, "level": str, "value": float}
    offset = pl.col("field").replace_strict(offsets, default=0.0, return_dtype=pl.Float64)
    is_slope = pl.col("at").str.starts_with("slope")
    return (
        pl.DataFrame(rows, schema)
        .rename({"value": "log_odds"})
        .with_columns(
            points=pl.when(is_slope).then(0.0).otherwise(offset) - factor * pl.col("log_odds")
        )
    )


def _iter_curve_rows(curve: Curve, field: Field) -> Iterator[_Row]:
    """Yield a row for each value of `field` that has a fitted effect in `curve`."""
    if isinstance(field, CategoryField):
        for level in field.levels:
            yield {"at": "level", "level": level, "value": curve.named.get(level, curve.other)}
        if field.pooled:
            yield {"at": "other", "value": curve.other}
    else:
        for knot, value in zip(curve.knots, curve.values, strict=True):
            yield {"at": "knot", "x": knot, "value": value}
        if curve.slope:
            suffix = {None: "", "below": "_above", "above": "_below"}[curve.flat_side]
            yield {"at": f"slope{suffix}", "value": curve.slope}
        for code in field.special:
            if code not in field.unseen_special:
                value = curve.named.get(normalize_level(code), curve.other)
                yield {"at": "special", "x": code, "value": value}
    if field.nullable:
        yield {"at": "missing", "value": curve.missing}
