"""Read one sheet of an xlsx workbook."""

import io
import zipfile
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

import fastexcel
import numpy as np
import polars as pl

from pdscore.scoring.errors import DataError
from pdscore.scoring.values import Bools, Floats
from pdscore.training.io.frames import merge_numbers
from pdscore.training.io.layout import (
    FOOT_ROWS,
    HEAD_ROWS,
    describe_footer,
    find_footer,
    find_layout,
)
from pdscore.training.io.names import filter_matching_names, find_matching_column, format_list
from pdscore.training.io.numbers import find_decimal
from pdscore.training.io.options import ReadOptions
from pdscore.training.io.table import ColumnSelection, Table, is_mostly_empty

MAX_UNPACKED_BYTES = 2**31

_TAG = r"(?:\w+:)?"
"""The optional namespace before an XML tag's name."""
_FILLED_CELL = rf"<{_TAG}c(?:\s[^>]*[^>/])?>"
_ERROR_TYPE = rf"""(<{_TAG}c\s[^>]*\bt=["'])e(["'])"""
_UNSAVED_FORMULA = (
    rf"""(<({_TAG})c\s(?:[^>]*\s)?r=["']\w+["'])(?:\s+(?:s=["']\d+["']|t=["']n["']))*>"""
    rf"<{_TAG}f\b[^<]*(?:</{_TAG}f>)?(?:<{_TAG}v ?/>|<{_TAG}v></{_TAG}v>)?(</{_TAG}c>)"
)
_TEXT_REPLACEMENTS = {
    _ERROR_TYPE: "${1}str${2}",
    _UNSAVED_FORMULA: '${1} t="str"><${2}v>(a formula with no saved value)</${2}v>${3}',
}


def read_workbook(path: Path, options: ReadOptions, selection: ColumnSelection) -> Table:
    try:
        workbook = fastexcel.read_excel(_sanitize_workbook(path, options.sheet))
        sheet = _find_sheet(workbook, options, selection)
        text, numbers = _read_cells(workbook, sheet)
    except (
        fastexcel.FastExcelError,
        zipfile.BadZipFile,
        ElementTree.ParseError,
        LookupError,
        RuntimeError,
    ) as error:
        raise DataError(f"It is not a valid xlsx workbook, or has a password: {error}") from error
    is_filled = text.select(pl.any_horizontal(False, pl.all().str.strip_chars() != "")).to_series()
    rows = is_filled.arg_true().to_numpy().astype(np.intp)
    head = _to_rows(text.head(HEAD_ROWS + (options.header_row or 0)))
    layout = find_layout(head, selection.names, options.header_row)
    notes = [f"Read the sheet {sheet}."] * (len(workbook.sheet_names) > 1) + list(layout.notes)
    end = int(rows[-1]) + 1
    foot = max(end - FOOT_ROWS, layout.start)
    footer = foot + find_footer(_to_rows(text[foot:end]), text.width)
    if footer < end:
        notes.append(describe_footer("row", footer + 1, end - footer))
    rows = rows[(rows >= layout.start) & (rows < footer)]
    text, numbers = text[rows], numbers[rows]
    text_cells = pl.DataFrame(
        [cells.set(numbers[cells.name].is_not_null(), None) for cells in text]
    )
    decimal = find_decimal([text_cells], options, assume_point=False)
    merged = [merge_numbers(cells, numbers[cells.name], decimal) for cells in text_cells]
    frame = pl.DataFrame(dict(zip(layout.names, merged, strict=True)))
    return Table(frame, rows + 1, "row {}", options, decimal, tuple(notes), from_workbook=True)


def _read_cells(workbook: fastexcel.ExcelReader, sheet: str) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return every cell as text, and numeric cells as floats, since text keeps only 9 decimals."""
    text = _load_sheet(workbook, sheet, "string")
    used = [cells.name for cells in text if cells.count()]
    if not used:
        raise DataError("It is empty.")
    floats, flags = (_load_sheet(workbook, sheet, kind) for kind in ("float", "boolean"))
    # Read as booleans, cells that hold text are null, even if the text is a number.
    numbers = [
        floats[x].set(flags[x].is_null() | text[x].cast(pl.Float64, strict=False).is_null(), None)
        for x in used
    ]
    return text[used], pl.DataFrame(numbers)


def _load_sheet(
    workbook: fastexcel.ExcelReader,
    sheet: str,
    kind: Literal["string", "float", "boolean"],
    rows: int | None = None,
) -> pl.DataFrame:
    cells = workbook.load_sheet(sheet, header_row=None, skip_rows=0, n_rows=rows, dtypes=kind)
    return cells.to_polars()


def _to_rows(text: pl.DataFrame) -> list[list[str]]:
    return [[(cell or "").strip() for cell in row] for row in text.rows()]


def _find_sheet(
    workbook: fastexcel.ExcelReader, options: ReadOptions, selection: ColumnSelection
) -> str:
    """Return `options.sheet`, or else the one sheet with the most names in `selection`."""
    sheets = workbook.sheet_names
    if options.sheet is not None:
        if sheet := find_matching_column(sheets, options.sheet):
            return sheet
        raise DataError(f"It has no sheet {options.sheet}. Its sheets are {format_list(sheets)}.")
    if len(sheets) <= 1:
        return sheets[0]

    def score_sheet(sheet: str) -> tuple[int, bool]:
        rows = _to_rows(_load_sheet(workbook, sheet, "string", HEAD_ROWS))
        match_count = max(
            (len(set(filter_matching_names(row, selection.names))) for row in rows), default=0
        )
        return match_count, sum(sum(map(bool, row)) > 2 for row in rows) > 1

    scores = {sheet: score_sheet(sheet) for sheet in sheets}
    best = [sheet for sheet in sheets if scores[sheet] == max(scores.values())]
    if len(best) > 1:
        raise DataError(
            f"The table could be on any of the sheets {format_list(best)}. Give --sheet."
        )
    return best[0]


def _sanitize_workbook(path: Path, only_sheet: str | None) -> bytes:
    """Return the workbook, rewritten where fastexcel would misread it or run out of memory.

    fastexcel reads errors and uncalculated formulas as empty, which would score #DIV/0! as a
    missing value, so they become text. It also allocates every cell up to the furthest one.
    """
    copy = io.BytesIO()
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(copy, "w") as rewritten:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise DataError("Unpacked, it is larger than 2 GiB. Save the sheet as CSV.")
        sheets = _map_sheet_paths(archive)
        for member in dict.fromkeys(archive.namelist()):
            content = archive.read(member)
            sheet = sheets.get(member)
            if sheet is not None and filter_matching_names([sheet], [only_sheet or sheet]):
                xml = pl.Series([content.decode()])
                for pattern, replacement in _TEXT_REPLACEMENTS.items():
                    if xml.str.contains(pattern)[0]:  # Searching is far quicker than replacing.
                        xml = xml.str.replace_all(pattern, replacement)
                content = _remove_distant_cells(xml, sheet, archive)[0].encode()
            rewritten.writestr(member, content)
    return copy.getvalue()


def _map_sheet_paths(archive: zipfile.ZipFile) -> dict[str, str]:
    """Return each sheet's name, by the path of its XML in `archive`."""
    workbook, links = (
        ElementTree.fromstring(archive.read(f"xl/{name}"))
        for name in ("workbook.xml", "_rels/workbook.xml.rels")
    )
    targets = {link.get("Id"): link.attrib["Target"] for link in links}
    sheet_by_path = {}
    for sheet in workbook.iterfind(".//{*}sheet"):
        links_to = [targets[x] for key, x in sheet.attrib.items() if key.endswith("}id")]
        sheet_by_path["xl/" + links_to[0].lstrip("/").removeprefix("xl/")] = sheet.attrib["name"]
    return sheet_by_path


def _remove_distant_cells(xml: pl.Series, sheet: str, archive: zipfile.ZipFile) -> pl.Series:
    """Remove blank cells from a sparse sheet's `xml`. Raise DataError if it is still sparse."""
    if _find_distant_cell(xml) is None:
        return xml
    blanks = ["none"]
    if "xl/sharedStrings.xml" in archive.namelist():
        strings = ElementTree.fromstring(archive.read("xl/sharedStrings.xml"))
        blanks += [
            str(n) for n, element in enumerate(strings) if not "".join(element.itertext()).strip()
        ]
    shared = rf"""\bt=["']s["'][^>]*><{_TAG}v>(?:{"|".join(blanks[:1_000])})</{_TAG}v>"""
    inline = rf"><{_TAG}is><{_TAG}t[^>]*>\s*</{_TAG}t></{_TAG}is>"
    xml = xml.str.replace_all(rf"<{_TAG}c\s[^>]*(?:{shared}|{inline})</{_TAG}c>", "")
    if reference := _find_distant_cell(xml):
        raise DataError(
            f"The cell {reference} of the sheet {sheet} lies far from the others. Delete it or, "
            "if the table is on another sheet, give --sheet."
        )
    return xml


def _find_distant_cell(xml: pl.Series) -> str | None:
    """Return the reference of the furthest cell, if the range up to it is mostly empty."""
    tags = xml.str.extract_all(rf"{_FILLED_CELL}|<{_TAG}row\b[^>]*>").explode().drop_nulls()
    is_cell = tags.str.contains(rf"^<{_TAG}c").to_numpy()
    if not is_cell.any():
        return None
    letters = tags.str.extract(r"""\sr=["']([A-Za-z]+)""").set(pl.Series(~is_cell), "")
    digits = tags.str.extract(r"""\sr=["'][A-Za-z]*(\d+)""")
    distinct = letters.drop_nulls().unique()
    numbers = pl.Series([_parse_column_letters(x) for x in distinct], dtype=pl.Float64)
    columns = _fill_positions(letters.replace_strict(distinct, numbers, default=None), is_cell)
    rows = _fill_positions(digits.cast(pl.Float64, strict=False), ~is_cell)
    columns, rows = columns[is_cell], rows[is_cell]
    # Even an empty column costs about as much as a hundred cells.
    if not is_mostly_empty(columns.max() * (rows.max() + 100), len(rows)):
        return None
    furthest = int(np.flatnonzero(is_cell)[np.argmax(columns * rows)])
    return f"{letters[furthest] or ''}{digits[furthest] or ''}"[:20] or "at the end"


def _fill_positions(positions: pl.Series, advances: Bools) -> Floats:
    """Return each tag's row or column. A null in `positions` continues from the previous tag."""
    steps = np.cumsum(advances)
    offsets = (positions.cast(pl.Float64) - steps).forward_fill().fill_null(0)
    return (offsets + steps).to_numpy()


def _parse_column_letters(letters: str) -> float:
    """Convert `letters` to a column number: A is 1, and AA is 27."""
    return sum((ord(x) - 64) * 26.0**power for power, x in enumerate(letters.upper()[:8][::-1]))
