"""Tests that the exported query matches the scorer on real databases."""

import re

import numpy as np
import polars as pl
import pytest
import sqlglot

from pdscore.scoring.errors import SettingsError
from pdscore.scoring.fields import CategoryField, NumberField
from pdscore.scoring.model import Curve, Model, Pair
from pdscore.scoring.scale import Grade, Scale
from pdscore.training import train
from pdscore.training.export.sql import DIALECTS, build_scoring_query
from tests.models import APPLICATION, build_small_model

MODEL_CACHE = {}
NAMES = ['a "b"', "it's", "select", "x; DROP TABLE t; --", "50% (é)", "two\nlines", "a.b", "`[$1]`"]
LEVELS = [
    ("O'Brien", 'say "no"', "back\\slash\\", "/* x */", "-- y", "100%", "a\nb"),
    ("Élevé", "Straße", "低", "null"),
    ("0.50", "1", "2", "3+"),
    ("01", "1", "007"),
]


def generate_case(seed, row_count=200):
    """Return a model whose names need escaping, and applications covering every field state."""
    random = np.random.default_rng(seed)
    fields, cells = [], {}
    for name, levels in zip(random.permutation(NAMES).tolist(), [None] * 4 + LEVELS, strict=True):
        common = {"name": name, "nullable": bool(random.random() < 0.7), "missing": ("Withheld",)}
        if levels:
            fields.append(CategoryField(levels=levels, pooled=levels[: seed % 2], **common))
            common_values = [*levels, *(f" {level.upper()}\r" for level in levels)]
            rare_values = [None, "", "withheld", "unheard of", "x" * 300, "2.0", "7", ".5"]
        else:
            limits = {"minimum": -50, "maximum": 60} if random.random() < 0.5 else {}
            codes = {"special": (-9, 0, 999.99), "unseen_special": (-9,)[: seed % 3]}
            fields.append(NumberField(training_range=(-20, 20), **codes, **limits, **common))
            common_values = [*random.normal(0, 8, 40).tolist(), 0.0, 999.99, 1.0, -50.0, 60.0]
            rare_values = [None, np.nan, np.inf, -9.0, -1e6, 61.0, float(np.float32(999.99))]
        pools = [rare_values if random.random() < 0.06 else common_values for _ in range(row_count)]
        cells[name] = [pool[random.integers(len(pool))] for pool in pools]

    def generate_curve(field):
        options = {"field": field.name, "missing": random.normal(), "other": random.normal()}
        if isinstance(field, CategoryField):
            return Curve(named={x: random.normal() for x in field.levels[1:]}, **options)
        knots = np.unique(random.integers(-10, 10, random.integers(1, 6)))
        line = {"knots": knots.tolist(), "values": random.normal(size=len(knots)).tolist()}
        slope = random.choice([0, 0, 0.01])
        return Curve(named={"0": 0.7, "999.99": -0.3}, slope=slope, **line, **options)

    pairs = [
        Pair(
            left=generate_curve(fields[a]),
            right=generate_curve(fields[b]),
            weight=random.normal(),
            offset=0.1,
        )
        for a, b in (random.permutation(len(fields))[:2] for _ in range(4))
    ]
    model = Model(
        fields=fields,
        baseline=-2,
        curves=[generate_curve(field) for field in fields],
        pairs=pairs,
        unknown="average" if seed % 4 > 1 else "refuse",
        scale=Scale(grades=(Grade(name="A'", max_pd=0.1), Grade(name="Ü", max_pd=1))),
    )
    return model, pl.DataFrame(cells)


@pytest.mark.parametrize("seed", range(4))
def test_generated_models_match_scorer(database, seed):
    expected = database.assert_matches_scorer(*generate_case(seed))
    assert 0 < expected["error"].count() < len(expected) / 2


@pytest.mark.parametrize("kind", [pl.Int64, pl.Float64, pl.Float32])
def test_numeric_column_types_match_scorer(database, kind):
    frame = pl.DataFrame([APPLICATION | {"region": x, "months_employed": 7} for x in (1, 2, 9, 5)])
    frame = frame.with_columns(pl.exclude("home").cast(kind))
    assert database.assert_matches_scorer(build_small_model(), frame)["pd"].n_unique() == 3


def test_boolean_column_matches_scorer(database):
    field = CategoryField(name="owner", levels=("false", "true"))
    model = Model(fields=[field], baseline=0, curves=[Curve(field="owner", named={"true": 1})])
    database.assert_matches_scorer(model, pl.DataFrame({"owner": [True, False, None]}))


def test_non_numeric_text_is_rejected(database):
    frame = pl.DataFrame([APPLICATION | {"income": x} for x in ("52000.5", "5O0")])
    if database.dialect == "postgres":
        with pytest.raises(Exception, match="invalid input syntax"):
            database.run_query(build_small_model(), frame)
    else:
        assert database.assert_matches_scorer(build_small_model(), frame)["pd"].count() == 1


@pytest.mark.parametrize(
    "levels",
    [
        ("İzmir", "Izmir", "K\u0131r\u0131kkale", "İSTANBUL"),
        ("ΟΔΟΣ", "Σέρρες", "GROẞ", "ǅep", "\u13a0", "ᲐᲑ", "Ⅳ", "Москва"),
    ],
)
def test_levels_match_despite_engine_case_folding(database, levels):
    field = CategoryField(name="city", levels=levels)
    curve = Curve(field="city", named={level: index / 10 for index, level in enumerate(levels)})
    model = Model(fields=[field], baseline=0, curves=[curve])
    cells = [*levels, *map(str.upper, levels), *map(str.lower, levels)]
    expected = database.assert_matches_scorer(model, pl.DataFrame({"city": cells}))
    assert expected["pd"].head(len(levels)).n_unique() == len(levels)


def test_blank_and_missing_marker_are_null(database):
    if database.dialect == "postgres":
        pytest.skip("text in a number column stops a PostgreSQL query")
    frame = pl.DataFrame([APPLICATION | {"months_employed": x} for x in ("", " ", "N/A", "0")])
    assert database.assert_matches_scorer(build_small_model(), frame)["pd"].n_unique() == 2


def test_spark_casts_numbers_with_try_cast():
    query = build_scoring_query(build_small_model(), "spark", "loans")
    assert set(re.findall(r"(\w+)\(\S+`income` AS DOUBLE", query)) == {"TRY_CAST"}


def test_tsql_checks_blank_before_cast():
    query = " ".join(build_scoring_query(build_small_model(), "tsql", "loans").split())
    assert query.index("IN ('') THEN NULL") < query.index("TRY_CAST(")


def test_columns_pass_through_unless_names_collide(database):
    frame = pl.DataFrame([APPLICATION | {"branch": "north"}])
    (row,) = database.run_query(build_small_model(), frame)
    assert (row["branch"], row["grade"]) == ("north", "F")
    frame = frame.rename({"branch": "grade"})
    (row,) = database.run_query(build_small_model(), frame, known=["grade"])
    assert (row["home"], row["grade"]) == ("rent", "F")
    (row,) = database.run_query(build_small_model(), frame, keep=["grade"])
    assert (row["input_grade"], row["grade"]) == ("north", "F")


def test_missing_column_raises(database):
    with pytest.raises(Exception, match="home"):
        database.run_query(build_small_model(), pl.DataFrame([APPLICATION]).drop("home"))


def test_long_names_with_common_prefix_stay_distinct(database):
    names = ["x" * 60 + end for end in "ab"]
    curves = [Curve(field=name, knots=(0,), values=(0,), slope=1) for name in names]
    model = Model(fields=[NumberField(name=name) for name in names], baseline=0, curves=curves)
    (row,) = database.run_query(model, pl.DataFrame({names[0]: [1000], names[1]: [2]}))
    assert (row["log_odds"], row["pd"]) == (1002, 1)


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("taiwan", {"target": "default.payment.next.month"}),
        ("german", {"target": "credit_risk", "bad": ["2"]}),
        ("hmeq", {"target": "BAD"}),
        ("polish", {"target": "class"}),
        ("lendingclub", {"target": "loan_status", "bad": ["Charged Off"], "good": ["Fully Paid"]}),
    ],
)
def test_public_data_matches_scorer(database, public_data, name, settings):
    path = public_data / f"{name}.csv"
    if name not in MODEL_CACHE:
        MODEL_CACHE[name] = train(path, shapes="free", **settings).artifact.model
    model = MODEL_CACHE[name]
    frame = pl.read_csv(path, null_values="?", infer_schema=False).select(
        pl.col(f.name).str.strip_chars("% ").cast(pl.Float64, strict=False)
        if isinstance(f, NumberField)
        else f.name
        for f in model.fields
    )
    expected = database.assert_matches_scorer(model, frame.gather_every(len(frame) // 3_000 + 1))
    assert expected["pd"].count() > 0.99 * len(expected)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialect_escapes_names_and_levels(dialect):
    model, _ = generate_case(0)
    (query,) = sqlglot.parse(build_scoring_query(model, dialect, 'risk."new loans"'), dialect)
    table = next(x for x in query.find_all(sqlglot.exp.Table) if x.alias == "t")
    # BigQuery's parser splits a name at its dots.
    columns = ([chunk.name for chunk in x.parts] for x in query.find_all(sqlglot.exp.Column))
    read = {".".join(rest) for first, *rest in columns if first == "t"}
    texts = {x.name for x in query.find_all(sqlglot.exp.Literal)}
    assert (table.db, table.name, read) == ("risk", "new loans", set(NAMES))
    assert {level.lower() for level in LEVELS[0]} <= texts


def test_invalid_dialect_or_table_raises():
    with pytest.raises(SettingsError, match="Did you mean snowflake"):
        build_scoring_query(build_small_model(), "snowflak", "loans")
    with pytest.raises(SettingsError, match="--table must be"):
        build_scoring_query(build_small_model(), "PostgreSQL", "risk.")
