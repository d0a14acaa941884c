"""The databases on which exported queries run."""

import sqlite3
from contextlib import closing

import duckdb
import numpy as np
import polars as pl
import pytest

from pdscore.training.export.sql import build_scoring_query
from pdscore.training.model import TrainedModel
from tests.models import build_artifact
from tests.postgres import start_postgres

TABLE = "new loans; --"


def quote_identifier(name):
    return '"' + name.replace('"', '""') + '"'


class Database:
    def __init__(self, dialect, connection):
        self.dialect, self.connection = dialect, connection

    def run_query(self, model, frame, **options):
        """Load `frame` into a table, run the scoring query, and return its rows as dicts."""
        sql_types = {
            pl.String: "TEXT",
            pl.Int64: "BIGINT",
            pl.Float32: "REAL",
            pl.Boolean: "BOOLEAN",
        }
        frame = frame.with_row_index("n").cast({"n": pl.Int64})
        columns = (
            f"{quote_identifier(x.name)} {sql_types.get(x.dtype, 'DOUBLE PRECISION')}"
            for x in frame
        )
        cursor, table = self.connection.cursor(), quote_identifier(TABLE)
        cursor.execute(f"DROP TABLE IF EXISTS {table}")
        cursor.execute(f"CREATE TABLE {table} ({', '.join(columns)})")
        placeholders = f"({', '.join(['%s' if self.dialect == 'postgres' else '?'] * frame.width)})"
        for chunk in frame.iter_slices(200):
            values = [cell for row in chunk.rows() for cell in row]
            cursor.execute(
                f"INSERT INTO {table} VALUES {', '.join([placeholders] * len(chunk))}", values
            )
        cursor.execute(build_scoring_query(model, self.dialect, TABLE, **options))
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    def assert_matches_scorer(self, model, frame):
        expected = TrainedModel(build_artifact(model)).explain(frame)
        rows = sorted(self.run_query(model, frame, keep=["n"]), key=lambda row: row["n"])
        for column in expected.drop("baseline", "warnings", "grade", "error", "horizon_months"):
            name = column.name.encode()[:63].decode() if self.dialect == "postgres" else column.name
            actual = np.array([row[name] for row in rows], float)
            np.testing.assert_allclose(
                actual, column.to_numpy(), rtol=1e-11, atol=1e-11, err_msg=name
            )
        assert [row["grade"] for row in rows] == expected["grade"].to_list()
        for row, errors in zip(rows, expected["error"], strict=True):
            assert errors.startswith(row["error"]) if errors else row["error"] is None
        return expected


@pytest.fixture(
    scope="module", params=["duckdb", "sqlite", pytest.param("postgres", marks=pytest.mark.system)]
)
def database(request):
    if request.param == "postgres":
        import psycopg

        with start_postgres() as server, psycopg.connect(server.create_database()) as connection:
            connection.autocommit = True
            yield Database("postgres", connection)
    else:
        library = duckdb if request.param == "duckdb" else sqlite3
        with closing(library.connect(":memory:")) as connection:
            yield Database(request.param, connection)
