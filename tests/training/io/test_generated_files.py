"""Fuzz the readers with valid and corrupt files: no crashes, and no dependence on chunk size.

PDSCORE_FUZZ_CASES sets how many files each test reads.
"""

import io
import json
import os
import random
import zipfile

import numpy as np
import polars as pl
import pytest
import xlsxwriter

from pdscore.scoring.errors import DataError
from pdscore.scoring.fields import CategoryField, NumberField
from pdscore.training.io import delimited
from pdscore.training.io.coding import encode_table, select_columns
from pdscore.training.io.options import ReadOptions
from pdscore.training.io.reading import read_batches, read_table

SEEDS = range(int(os.environ.get("PDSCORE_FUZZ_CASES", "25")))
FIELDS = (
    NumberField(name="income"),
    NumberField(name="ratio", nullable=True),
    CategoryField(name="home", levels=("own", "rent")),
)
NAMES = ["id", "income", "memo", "ratio", "home"]
IRREGULAR_NUMBERS = [
    "",
    "n/a",
    "38.000",
    "0,71",
    "1,234",
    "1.5",
    " 7",
    "007",
    "5%",
    "$5",
    "1e3",
    "inf",
]
IRREGULAR_NUMBERS += ["+5", "5.", ".5", "NaN", "1_0", "0x1", "5 ", "Total", "1e", "\t", "-", "1d2"]
MEMOS = ["", "plain", "a, b; c", "two\nlines", 'say "no"', "Total 5\n\n", '5" nail', "é"]
CORRUPTION_BYTES = [b'"', b'""', b"\n", b"\r", b",", b";", b" ", b"\0", b"\xff", b"\xef\xbb\xbf"]
CORRUPTION_BYTES += [b"{", b"["]
CORRUPTION_BYTES += [
    b"\\ud800",
    b"9" * 30,
    b"<",
    b"/",
    b"XFD",
    b"1048576",
    b' t="e"',
    b' t="s"',
    b"-",
]


def generate_records(rng, count):
    """Return `count` rows, with anomalies rare enough to first occur in a late chunk."""
    default_value = rng.choice(["38", "38.000", "38.25"])
    rate = rng.choice([0, 0.002, 0.02])

    def draw_cell(default, anomalies):
        return rng.choice(anomalies) if rng.random() < rate else default

    return [
        [
            f"A{n}",
            draw_cell(default_value, IRREGULAR_NUMBERS),
            draw_cell("x", MEMOS),
            draw_cell("1", IRREGULAR_NUMBERS),
            "own",
        ]
        for n in range(count)
    ]


def corrupt_bytes(rng, content):
    content = bytearray(content)
    for _ in range(rng.choice([0, 0, 1, 1, 2, 8])):
        start = rng.randrange(len(content) + 1)
        stop = start + rng.choice([0, 0, 1, 5])
        content[start:stop] = rng.choice([*CORRUPTION_BYTES, b"", content[:40]])
    return bytes(content)


def snapshot_file(path):
    """Return what scoring and training read from `path`, with None for each that rejects it."""
    try:
        batches = list(read_batches(path, ReadOptions(), select_columns(FIELDS, carried=["id"])))
        scored = (
            np.hstack([encode_table(batch, FIELDS, {}) for batch in batches]).tolist(),
            [line for batch in batches for line in batch.lines.tolist()],
            [note for batch in batches for note in batch.notes],
        )
    except DataError:
        scored = None
    try:
        table = read_table(path, expect=NAMES, text=["id"])
        frame = table.frame.with_columns(pl.col(pl.String).str.strip_chars().replace("", None))
        trained = frame.rows(), table.names, table.lines.tolist(), table.notes, table.decimal
    except DataError:
        trained = None
    return repr((scored, trained))


@pytest.mark.parametrize("seed", SEEDS)
def test_delimited_text_is_independent_of_chunk_size(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    separator = rng.choice(",,;\t")

    def quote_cell(value):
        needs_quotes = separator in value or "\n" in value or '"no"' in value
        return (
            '"' + value.replace('"', '""') + '"' if needs_quotes or rng.random() < 1e-3 else value
        )

    lines = [
        separator.join(map(quote_cell, row)) + "\n" for row in [NAMES, *generate_records(rng, 700)]
    ]
    lines += rng.choice([[], ["Total: 5\n"], ["\n", "Total: 5\n", *["\n"] * 200]])
    (path := tmp_path / "a.csv").write_bytes(corrupt_bytes(rng, "".join(lines).encode()))
    expected = snapshot_file(path)
    monkeypatch.setattr(delimited, "CHUNK_BYTES", rng.randrange(1, 3_000))
    assert snapshot_file(path) == expected
    monkeypatch.setattr(delimited, "_is_regular", lambda *_: False)
    assert snapshot_file(path) == expected, "polars and the csv module disagree"


@pytest.mark.parametrize("seed", SEEDS)
def test_json_lines_are_independent_of_chunk_size(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    rows = [dict(zip(NAMES, row, strict=True)) for row in generate_records(rng, 120)]
    late_key = rng.choice(NAMES)
    for row in rows[: rng.randrange(120)]:
        del row[late_key]
    rng.choice(rows)["income"] = rng.choice([1.5, None, True, [1], {"a": 1}, 10**400])
    (path := tmp_path / "a.jsonl").write_bytes(
        corrupt_bytes(rng, "\n".join(map(json.dumps, rows)).encode())
    )
    expected = snapshot_file(path)
    monkeypatch.setattr(delimited, "CHUNK_BYTES", rng.randrange(500, 3_000))
    assert snapshot_file(path) == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_corrupt_workbooks_raise_only_data_error(tmp_path, seed):
    """Only DataError may be raised, and no more rows are read than were written."""
    rng, valid_file = random.Random(seed), io.BytesIO()
    with xlsxwriter.Workbook(
        valid_file, {"strings_to_numbers": True, "in_memory": True}
    ) as workbook:
        sheet = workbook.add_worksheet()
        for number, row in enumerate([NAMES, *generate_records(rng, 10)]):
            sheet.write_row(number, 0, row)
        sheet.write(rng.choice([5, 70_000, 1_048_575]), rng.choice([1, 9, 16_383]), " ")
    path = tmp_path / "a.xlsx"
    with (
        zipfile.ZipFile(valid_file) as archive,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as copy,
    ):
        corrupted_name = rng.choice([*archive.namelist(), *["xl/worksheets/sheet1.xml"] * 20])
        for name in archive.namelist():
            content = archive.read(name)
            copy.writestr(name, corrupt_bytes(rng, content) if name == corrupted_name else content)
    if rng.random() < 0.1:
        path.write_bytes(corrupt_bytes(rng, path.read_bytes()))
    try:
        assert len(read_table(path, expect=NAMES)) <= 20
    except DataError as error:
        assert len(str(error)) < 1_000  # noqa: PT017  # Either outcome is allowed.


@pytest.mark.parametrize("file_count", [1, 7, 40])
def test_parquet_directory_has_one_decimal_mark(tmp_path, file_count):
    frame = pl.DataFrame({"income": ["38.000"] * 399 + ["0,71"]})
    for number, chunk in enumerate(frame.iter_slices(400 // file_count)):
        chunk.write_parquet(tmp_path / f"{number}.parquet")
    batches = read_batches(tmp_path, ReadOptions(), select_columns(FIELDS[:1]))
    coded = np.hstack([encode_table(batch, FIELDS[:1]) for batch in batches])
    assert coded[0].tolist() == [38_000] * 399 + [0.71]
