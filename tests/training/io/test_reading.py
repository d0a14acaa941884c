"""Test that file variants parse like a clean file, or raise an error that names the cause."""

import bz2
import gzip
import json
import lzma
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyreadstat
import pytest
import xlsxwriter

from pdscore.scoring.errors import DataError
from pdscore.scoring.fields import CategoryField, NumberField
from pdscore.training.io import delimited
from pdscore.training.io.coding import encode_table, select_columns
from pdscore.training.io.options import ReadOptions
from pdscore.training.io.reading import read_batches, read_table
from pdscore.training.io.texts import parse_text

FIELDS = (
    NumberField(name="net_income"),
    CategoryField(name="home", levels=("NA", "own", "rent")),
    NumberField(name="ratio"),
)
HEADER = ["id", "net_income", "home", "ratio"]
ROWS = [
    ["007", "52000.5", "rent", "0.25"],
    ["008", "1234567", "NA", ""],
    ["009", "-950", "own", "1.125"],
    ["010", "", "rent", "0.9876543210987"],
]
CODED = [[52000.5, 1234567, -950, np.nan], [2, 0, 1, 2], [0.25, np.nan, 1.125, 0.9876543210987]]


def format_rows(rows=(HEADER, *ROWS), separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


CLEAN = format_rows()
FILE_VARIANTS = {
    "clean": CLEAN,
    "tabs": format_rows(separator="\t"),
    "bars": format_rows(separator="|"),
    "a space after commas": format_rows(separator=", "),
    "quotes": format_rows([[f'"{cell}"' for cell in row] for row in (HEADER, *ROWS)]),
    "spaces before quotes": format_rows(
        [[f'"{cell}"' for cell in row] for row in (HEADER, *ROWS)], ", "
    ),
    "aligned with spaces": format_rows([[x or "?" for x in row] for row in (HEADER, *ROWS)], "   "),
    "decimal commas": format_rows(separator=";").replace(".", ","),
    "thousands points": format_rows(separator=";")
    .replace(".", ",")
    .replace("1234567", "1.234.567"),
    "thousands spaces": format_rows(separator=";")
    .replace(".", ",")
    .replace("52000", "52\u00a0000"),
    "thousands commas": CLEAN.replace("1234567", '"1,234,567"').replace("52000.5", '"52,000.5"'),
    "currency": CLEAN.replace("52000.5", "$52000.50").replace("-950", "($950)"),
    "a trailing minus": CLEAN.replace("-950", "950-"),
    "missing markers": CLEAN.replace("NA,", "NA,n/a").replace("010,", "010,NULL"),
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows line ends": format_rows(end="\r\n"),
    "old Mac line ends": format_rows(end="\r"),
    "no last line end": CLEAN.rstrip(),
    "a title": "Loans, by branch\nExported,2024-01-31\n\n" + CLEAN,
    "a separator hint": "sep=;\n" + format_rows(separator=";"),
    "a header above": ",X1,X2,X3\n" + CLEAN,
    "a header below": format_rows(
        [HEADER, ["Number", "Net income", "Housing", "Debt ratio"], *ROWS]
    ),
    "units": format_rows([HEADER, ["", "EUR", "", "-"], *ROWS]),
    "a rule under the header": format_rows([HEADER, ["--", "----------", "", "-"], *ROWS]),
    "empty rows": format_rows([HEADER, [], *ROWS[:2], [" "], ["", "", "", ""], *ROWS[2:], []]),
    "totals": CLEAN + "Total,1285617.5,,1.5\n",
    "a title and two lines of totals": f"Notes offered by Prospectus\n{CLEAN}\n\n"
    "Total amount funded in policy code 1: 460296150\nTotal amount funded in policy code 2: 0\n",
    "totals, a mean and a source": CLEAN + "Total,5,,1\nAverage,1,,0.2\n,,,\nBy the bank,,,\n",
    "a count of rows": CLEAN + "(4 rows)",
    "two long cells in a line": format_rows(
        [[*HEADER, "a", "b"], *([*row, "x" * 70_000, "y" * 140_000] for row in ROWS), []]
    ),
    "an empty last column": format_rows(end=",\n"),
    "names in another case": format_rows([[" ID", "Net Income ", "HOME", "Ratio"], *ROWS]),
    "levels in another case": CLEAN.replace("rent", " Rent "),
    "columns in another order": format_rows([row[::-1] for row in (HEADER, *ROWS)]),
    "a cell of two lines": format_rows([[*HEADER, "memo"], *([*row, '"a,\nb"'] for row in ROWS)]),
    "inch marks": format_rows([[*HEADER, "memo"], *([*row, '5" nail'] for row in ROWS)]),
}


def write_file(tmp_path, content, name="loans.csv"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def assert_clean(source, **options):
    options = ReadOptions(**options)
    table = read_table(source, options, expect=HEADER)
    np.testing.assert_array_equal(encode_table(table, FIELDS), CODED)
    assert parse_text(table, table.find("id")).to_list() == ["007", "008", "009", "010"]
    batches = read_batches(source, options, select_columns(FIELDS))
    np.testing.assert_array_equal(np.hstack([encode_table(b, FIELDS) for b in batches]), CODED)


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 1, row)
    return path


def build_typed_rows():
    return [[id, float(a) if a else None, home, float(b) if b else None] for id, a, home, b in ROWS]


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_text_variants_match_clean_file(tmp_path, variant):
    assert_clean(write_file(tmp_path, FILE_VARIANTS[variant]))


@pytest.mark.parametrize("variant", ["a title", "a header above", "empty rows", "units"])
def test_header_is_found_without_expected_names(tmp_path, variant):
    table = read_table(write_file(tmp_path, FILE_VARIANTS[variant]))
    assert (table.names, len(table)) == (HEADER, 4)


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files_are_read(tmp_path, suffix, module):
    packed = module.compress(CLEAN.encode())
    assert_clean(write_file(tmp_path, packed, f"loans.CSV.{suffix}"))
    with pytest.raises(DataError, match="Cannot read"):
        read_table(write_file(tmp_path, packed[:-20], f"cut.csv.{suffix}"))


def test_single_file_zip_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "loans.zip", "w") as archive:
        archive.writestr("export/loans.csv", CLEAN)
    assert_clean(tmp_path / "loans.zip")


def test_json_lines_preserve_number_text_and_accept_nan(tmp_path):
    content = '{"a": 1.50, "b": 12345678901234567890123}\n{"a": NaN, "b": 1e2}\n'
    frame = read_table(write_file(tmp_path, content, "a.jsonl")).frame
    assert frame.rows() == [("1.50", "12345678901234567890123"), ("NaN", "1e2")]


def test_typed_sources_match_clean_file(tmp_path):
    frame = pl.DataFrame(build_typed_rows(), schema=HEADER, orient="row")
    frame.write_parquet(tmp_path / "loans [1].parquet")
    records = [{k: v for k, v in row.items() if v is not None} for row in frame.to_dicts()]
    from_pandas = pd.DataFrame(build_typed_rows(), columns=HEADER)
    assert_clean(tmp_path / "loans [1].parquet")
    assert_clean(write_file(tmp_path, "\n".join(map(json.dumps, records)), "loans.jsonl"))
    assert_clean(frame.cast({"home": pl.Categorical, "net_income": pl.Decimal(12, 2)}))
    assert_clean(from_pandas)
    assert_clean(from_pandas.convert_dtypes())
    assert_clean(from_pandas.astype(object))
    assert_clean(from_pandas.astype({"home": "category"}))


def test_partitioned_directory_gives_columns_in_natural_order(tmp_path):
    for number, row in zip((2, 9, 10, 11), build_typed_rows(), strict=True):
        directory = tmp_path / f"part={number}" / f"home={row[2]}"
        directory.mkdir(parents=True)
        pl.DataFrame([row], schema=HEADER, orient="row").drop("home").write_parquet(
            directory / "0.pq"
        )
    (tmp_path / "_SUCCESS").touch()
    assert_clean(tmp_path)


def test_workbook_preserves_precision_and_selects_sheet(tmp_path):
    rows = [["Loan book"], [], HEADER, *build_typed_rows()]
    assert_clean(write_workbook(tmp_path / "a.xlsx", notes=[["Made in January"]], loans=rows))
    twice = write_workbook(tmp_path / "b.xlsx", january=rows, february=rows)
    with pytest.raises(DataError, match=r"january, february. Give --sheet"):
        assert_clean(twice)
    assert_clean(twice, sheet="February")


def test_workbook_mixes_numbers_and_decimal_commas(tmp_path):
    rows = build_typed_rows()
    rows[0][3] = "0,25"
    assert_clean(write_workbook(tmp_path / "a.xlsx", loans=[HEADER, *rows]))


def test_spreadsheet_error_is_not_missing(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column("C2", ["ratio", 0.5])
        for row, value in enumerate(["#DIV/0!", "#N/A", 0.25], 4):
            sheet.write_formula(f"C{row}", "=A1/B1", None, value)
    coded = encode_table(read_table(tmp_path / "a.xlsx"), FIELDS[2:])
    np.testing.assert_array_equal(coded, [[0.5, np.inf, np.nan, 0.25]])


def test_workbook_fractions_are_rejected_as_percent_points(tmp_path):
    field = NumberField(name="used", unit="%", training_range=(0, 99.9))
    with pytest.raises(DataError, match=r'"0.837" looks like a fraction'):
        encode_table(
            read_table(write_workbook(tmp_path / "a.xlsx", s=[["used"], [0.837]])), [field]
        )
    table = read_table(write_workbook(tmp_path / "b.xlsx", s=[["used"], [0.837], [83.7]]))
    assert encode_table(table, [field]).tolist() == [[0.837, 83.7]]


def test_non_utf8_encoding_must_be_declared(tmp_path):
    for encoding in ("cp1252", "utf-16", "utf-16-le"):
        path = write_file(tmp_path, ("Prêts\n" + CLEAN).encode(encoding))
        with pytest.raises(DataError, match="--encoding"):
            read_table(path)
        assert_clean(path, encoding=encoding)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (CLEAN + "011,5\n", "a.csv", "Line 6 has 2 cells, but the header has 4"),
        (CLEAN + "011,5,000,own,1\n", "a.csv", "Line 6 has 5 cells"),
        (CLEAN + '"0,1",5,own\n', "a.csv", "Line 6 has 3 cells"),
        (CLEAN + '011,5,"own,1\n', "a.csv", "Line 6 has a misplaced quote"),
        ('a,b\n1,"x\ny"\n\n2\n', "a.csv", "Line 5 has 1 cell"),
        ("a,b,a\n1,2,3\n", "a.csv", "More than one column is named a"),
        ("\n\n", "a.csv", "empty"),
        (CLEAN + "011\n", "a.csv", "Line 6 has 1 cell"),
        (CLEAN + CLEAN, "a.csv", "Line 6 repeats the header"),
        (CLEAN + CLEAN.upper(), "a.csv", "Line 6 repeats the header"),
        (
            CLEAN + format_rows(row[::-1] for row in (HEADER, *ROWS)),
            "a.csv",
            "Line 6 repeats the header",
        ),
        ('{"a": 1, "b": 2}\n{"a": "a", "b": "b"}\n', "a.jsonl", "Line 2 repeats the header"),
        (CLEAN + "\ufeff" + CLEAN, "a.csv", "Line 6 repeats the header"),
        pytest.param(
            (CLEAN + format_rows(ROWS) * 300 + "011,5,São Paulo,1\n").encode("cp1252"),
            "a.csv",
            "Line 1206 is not utf-8 text.*--encoding",
            id="a stray byte",
        ),
        ('{"a": 1}\n{"a": "é"}\n'.encode("cp1252"), "a.jsonl", "Line 2 is not utf-8 text"),
        pytest.param("a," * 30_000, "a.csv", "may have 20,000 columns", id="too wide"),
        ('[{"a": 1}]', "a.json", "each record on a line of its own"),
        ("@relation loans\n", "a.arff", r"The .arff format is not supported. Save it as CSV"),
        (CLEAN, "a.sas7bdat", "not a valid .sas7bdat file"),
        ('{"a": 1}\n[2]\n', "a.jsonl", "Line 2 is not one JSON object"),
        ('{"a": 1}\n{"A": 2}\n', "a.jsonl", "Line 2 spells the key a as A"),
        (CLEAN, "a.parquet", "Cannot read"),
        (CLEAN, "a.xlsx", "not a valid xlsx"),
        (CLEAN, "a.xls", "Save it as .xlsx"),
        (CLEAN, "a.csv.gz", "Not a gzipped file"),
    ],
)
def test_corrupt_file_error_names_cause(tmp_path, content, name, message):
    with pytest.raises(DataError, match=message):
        read_table(write_file(tmp_path, content, name))


def test_reordered_header_is_detected_with_column_selection(tmp_path):
    path = write_file(tmp_path, "a,b,c\n1,2,3\nc,a,b\n3,1,2\n")
    selection = select_columns([NumberField(name="a"), NumberField(name="b")])
    with pytest.raises(DataError, match="Line 3 repeats the header"):
        list(read_batches(path, ReadOptions(), selection))


@pytest.mark.parametrize("grades", ["AB", "ABC"])
def test_levels_matching_column_names_are_not_header(tmp_path, grades):
    rows = [(first, second) for first in grades for second in grades]
    assert read_table(write_file(tmp_path, format_rows([("A", "B"), *rows]))).frame.rows() == rows


def test_missing_field_or_file_is_named(tmp_path):
    table = read_table(write_file(tmp_path, CLEAN.replace("ratio", "ration")))
    with pytest.raises(DataError, match=r"lacks 1 field of the model: ratio. Did you mean ration"):
        encode_table(table, FIELDS)
    with pytest.raises(DataError, match="No such file"):
        read_table(tmp_path / "absent.csv")


def test_misspelled_key_is_rejected(tmp_path):
    path = write_file(tmp_path, '{"ratio": 1}\n{"ratio_2": 1}\n{"raatio": 2}\n', "a.jsonl")
    with pytest.raises(DataError, match="Line 3 has raatio but no ratio"):
        list(read_batches(path, ReadOptions(), select_columns(FIELDS[2:])))


def test_invalid_first_row_is_not_second_header(tmp_path):
    content = format_rows([HEADER, ["x", "lots", "rent", "some"], *ROWS])
    assert len(read_table(write_file(tmp_path, content))) == 5


@pytest.mark.parametrize(
    ("variant", "note"),
    [
        ("a title", "Took row 4 for the header, and skipped what is above it."),
        ("units", "Skipped row 2, which holds units or a second header."),
        ("empty rows", "Skipped 4 empty rows."),
        ("totals", "Skipped line 6, which holds totals or a footnote."),
    ],
)
def test_skipped_rows_are_noted(tmp_path, variant, note):
    assert read_table(write_file(tmp_path, FILE_VARIANTS[variant])).notes == (note,)


def test_missing_option_applies_to_categories_and_numbers(tmp_path):
    path = write_file(tmp_path, CLEAN.replace("-950", "withheld"))
    coded = encode_table(read_table(path, ReadOptions(missing=("na", "Withheld"))), FIELDS)
    assert np.isnan([coded[0, 2], coded[1, 1]]).all()


def test_yes_no_cell_does_not_match_column_y(tmp_path):
    path = write_file(tmp_path, "age,car,home,y\n31,N,Y,0\n45,Y,Y,1\n52,Y,N,0\n")
    table = read_table(path, expect=["y"])
    assert (table.names, len(table)) == (["age", "car", "home", "y"], 3)
    without_y = read_table(write_file(tmp_path, "age,car\n31,N\n45,Y\n"), expect=["y"])
    assert without_y.names == ["age", "car"]


def test_missing_header_is_rejected(tmp_path):
    with pytest.raises(DataError, match="no header: row 1 looks like data"):
        read_table(write_file(tmp_path, "0.5,0,0,t,t\n1.5,0,1,t,f\n"), expect=["y"])


def test_level_named_total_is_not_footer(tmp_path):
    assert len(read_table(write_file(tmp_path, "cover,amount\nTotal,5\nPartial,6\nTotal,7\n"))) == 3


def test_last_row_with_one_value_is_not_footnote(tmp_path):
    assert len(read_table(write_file(tmp_path, "status,income\nNo,5\nSource Verified,\n"))) == 2


def test_row_with_only_unselected_columns_is_retained(tmp_path):
    path = write_file(tmp_path, "memo,ratio\na,1\nb,\n,\n")
    (batch,) = read_batches(path, ReadOptions(), select_columns(FIELDS[2:]))
    np.testing.assert_array_equal(encode_table(batch, FIELDS[2:]), [[1, np.nan]])


def test_pipe_is_read_as_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        pool.submit(pipe.write_text, CLEAN)
        np.testing.assert_array_equal(encode_table(read_table(pipe), FIELDS), CODED)


@pytest.mark.parametrize("suffix", ["dta", "sav", "xpt"])
def test_stata_spss_and_sas_files_are_read(tmp_path, suffix):
    frame, path = pd.DataFrame(build_typed_rows(), columns=HEADER), tmp_path / f"loans.{suffix}"
    if suffix == "dta":  # Stata stores a category as numbers with labels.
        frame.astype({"home": "category"}).to_stata(path, write_index=False)
    else:
        {"sav": pyreadstat.write_sav, "xpt": pyreadstat.write_xport}[suffix](frame, str(path))
    assert_clean(path)


def test_sas_file_matches_csv_equivalent(public_data):
    sas, csv_table = (read_table(public_data / f"hmeq.{x}") for x in ("sas7bdat", "csv"))
    fields = [NumberField(name="DEBTINC"), CategoryField(name="JOB", levels=("Mgr", "Other"))]
    np.testing.assert_allclose(
        encode_table(sas, fields), encode_table(csv_table, fields), rtol=1e-8
    )


@pytest.mark.parametrize(
    ("log", "directory", "name"),
    [
        ("t/_delta_log/0.json", "t", "Delta Lake"),
        ("t/_delta_log/0.json", "t/data", "Delta Lake"),
        ("t/_delta_log/0.json", ".", "Delta Lake"),
        ("t/metadata/v1.metadata.json", "t", "Iceberg"),
        ("t/.hoodie/hoodie.properties", "t", "Hudi"),
    ],
)
def test_table_formats_are_rejected(tmp_path, log, directory, name):
    for path in (tmp_path / log, tmp_path / "t/data/0.parquet"):
        path.parent.mkdir(parents=True)
        pl.DataFrame({"a": [1]}).write_parquet(path)
    with pytest.raises(DataError, match=f"{name} table, a table format"):
        read_table(tmp_path / directory)


@pytest.mark.parametrize("cell", ["XFD1048576", "A1048576", "XFD1"])
def test_distant_cell_is_ignored_if_blank_and_otherwise_rejected(tmp_path, cell):
    def write_stray_cell(value):
        with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
            sheet = workbook.add_worksheet()
            for number, row in enumerate([HEADER, *build_typed_rows()]):
                sheet.write_row(number, 0, row)
            sheet.write(cell, value)
        return tmp_path / "a.xlsx"

    assert_clean(write_stray_cell(" "))
    with pytest.raises(DataError, match=f"The cell {cell} of the sheet Sheet1 lies far"):
        read_table(write_stray_cell("x"))


def test_spill_error_and_unsaved_formula_are_read_as_text(tmp_path):
    workbook = openpyxl.Workbook()
    for value in ("ratio", 0.5, "#SPILL!", "=A2*2"):
        workbook.active.append([value])
    workbook.active["A3"].data_type = "e"
    workbook.save(tmp_path / "a.xlsx")
    table = read_table(tmp_path / "a.xlsx")
    assert table.get_cells("ratio").to_list() == [
        "0.5",
        "#SPILL!",
        "(a formula with no saved value)",
    ]
    assert table.describe_row(1) == "row 3"


def test_workbook_totals_are_skipped_and_repeated_header_rejected(tmp_path):
    rows = [HEADER, *build_typed_rows()]
    assert_clean(
        write_workbook(tmp_path / "a.xlsx", s=[*rows, [], ["Total", 5], ["Source: the bank"]])
    )
    with pytest.raises(DataError, match="Row 6 repeats the header"):
        read_table(write_workbook(tmp_path / "b.xlsx", s=rows * 2))


def test_object_column_numbers_stay_numeric():
    cells = {"a": [1.234, 2], "b": [Decimal("1.234"), None], "c": [1.234, "2,5"]}
    table = read_table(pd.DataFrame(cells, dtype=object))
    assert table.frame.dtypes[:2] == [pl.Float64, pl.Float64]
    coded = encode_table(table, [NumberField(name=name) for name in cells])
    np.testing.assert_array_equal(coded, [[1.234, 2], [1.234, np.nan], [1.234, 2.5]])


@pytest.mark.parametrize("late_cell", ["007", " 007", '"007"', "12%", "Inf"])
def test_late_text_keeps_a_numeric_column_as_text(late_cell, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 2_000)
    rows = [f"{index}.5,{index},{index % 2}" for index in range(1, 30_000)]
    path = tmp_path / "loans.csv"
    path.write_text("\n".join(["amount,code,y", *rows, f",{late_cell},1", *rows[:500]]))
    frame = read_table(path, text=["y"]).frame
    assert frame["code"][len(rows) - 1 : len(rows) + 1].to_list() == ["29999", late_cell.strip('"')]
    assert frame["amount"][len(rows) - 1 : len(rows) + 1].to_list() == pytest.approx(
        [29999.5, float("nan")], nan_ok=True
    )
