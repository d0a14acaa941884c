"""Benchmark cases: a server, a route, a request builder and a parser of response PDs."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from zlib import crc32

import polars as pl

from benchmarks.serving.datasets import DURATIONS
from benchmarks.serving.servers import EARLIER, STORING_PEER, Server
from pdscore.service.routing import ARROW

PRICING = {"cost_false_negative": 5_000, "cost_false_positive": 1_000}


@dataclass(frozen=True)
class RequestFormat:
    path: str
    body: Callable[[pl.DataFrame], object]
    pds: Callable[[bytes], list[float]] | None
    rows: int = 1
    media_type: str = "application/json"
    status: int = 200

    def encode(self, rows: pl.DataFrame) -> bytes:
        body = self.body(rows)
        return body if isinstance(body, bytes) else json.dumps(body).encode()


@dataclass(frozen=True)
class Case:
    name: str
    server: Server
    request_format: RequestFormat
    connections: int = 32
    background: RequestFormat | None = None
    """A request that another caller sends repeatedly during the measurement."""
    is_lookup: bool = False
    """Whether the requests are sent once, and the measurement reads their stored decisions."""


def _create_single_builder(**extra_keys: object) -> Callable[[pl.DataFrame], object]:
    return lambda rows: {"features": rows.row(0, named=True), **extra_keys}


def _create_unique_builder(
    build_pricing: Callable[[dict[str, Any], int], object],
) -> Callable[[pl.DataFrame], object]:
    """Return a builder of requests that each have their own application id and pricing."""

    def build_request(rows: pl.DataFrame) -> object:
        features = rows.row(0, named=True)
        number = crc32(repr(features).encode())
        pricing = build_pricing(features, number)
        return {"features": features, "pricing": pricing, "application_id": f"A-{number}"}

    return build_request


def _build_exposure_pricing(_: dict[str, Any], number: int) -> object:
    return {"exposure": 1_000 + number % 2_000_000 / 100, "lgd": 0.6, "profit": 1_300}


def _build_cost_pricing(loan: dict[str, Any], _: int) -> object:
    return {
        "cost_false_negative": 0.6 * loan["loan_amnt"],
        "cost_false_positive": 0.04 * loan["loan_amnt"],
    }


def _build_loan_pricing(loan: dict[str, Any], _: int) -> object:
    return {
        "amount": loan["loan_amnt"],
        "term_months": loan["term_months"],
        "annual_rate": loan["int_rate"] / 100,
        "lgd": 0.6,
        "discount_rate": 0.04,
        "cost": 150,
    }


def _create_batch_builder(**extra_keys: object) -> Callable[[pl.DataFrame], object]:
    return lambda rows: {
        "applications": [{"features": row, **extra_keys} for row in rows.to_dicts()]
    }


def _build_tensor_request(rows: pl.DataFrame) -> object:
    data = [value for row in rows.iter_rows() for value in row]
    tensor = {"name": "x", "shape": rows.shape, "datatype": "FP64", "data": data}
    return {"inputs": [tensor], "outputs": [{"name": "predict_proba"}]}


SCORE = RequestFormat(
    "/v1/score", _create_single_builder(), lambda text: [json.loads(text)["score"]["pd"]]
)
DECISION = replace(
    SCORE, path="/v1/decisions", body=_create_single_builder(pricing=PRICING, application_id="A-17")
)
OWN_TERMS, OWN_COSTS, OWN_LOAN = (
    replace(DECISION, body=_create_unique_builder(build_pricing))
    for build_pricing in (_build_exposure_pricing, _build_cost_pricing, _build_loan_pricing)
)
INVALID = RequestFormat("/v1/score", _create_single_builder(misspelt=1), None, status=422)
BATCH = RequestFormat(
    "/v1/score/batch",
    _create_batch_builder(),
    lambda text: [result["score"]["pd"] for result in json.loads(text)["results"]],
    1_000,
)
DECISIONS = replace(BATCH, path="/v1/decisions/batch", body=_create_batch_builder(pricing=PRICING))
TABLE = RequestFormat(
    "/v1/score/table",
    lambda rows: {"columns": rows.to_dict(as_series=False)},
    lambda text: json.loads(text)["columns"]["pd"],
    1_000,
)
STREAM = replace(
    TABLE,
    body=lambda rows: rows.write_ipc_stream(None).getvalue(),
    pds=lambda stream: pl.read_ipc_stream(stream)["pd"].to_list(),
    media_type=ARROW.decode(),
)
STREAM_WITHOUT_VIEWS = replace(
    STREAM,
    body=lambda rows: rows.write_ipc_stream(None, compat_level=pl.CompatLevel.oldest()).getvalue(),
)
"""Uses pyarrow's string layout instead of polars' string views."""
PEER = RequestFormat(
    "/score", lambda rows: rows.row(0, named=True), lambda text: [json.loads(text)["pd"]]
)
PEER_DECISION = replace(PEER, path="/decide", body=DECISION.body)
PEER_BATCH = RequestFormat(
    "/batch",
    lambda rows: {"applications": rows.to_dicts()},
    lambda text: json.loads(text)["pd"],
    1_000,
)
TENSOR = RequestFormat(
    "/v2/models/pd/infer",
    _build_tensor_request,
    lambda text: json.loads(text)["outputs"][0]["data"][1::2],
)

PDSCORE, ONNX, MLSERVER = Server("pdscore", "taiwan"), Server("FastAPI + ONNX"), Server("MLServer")


def build_cases(create_database: Callable[[], str] | None, earlier: str | None) -> list[Case]:
    """`create_database` returns the URL of an empty PostgreSQL database."""
    monthly = Server("monthly", DURATIONS)
    small, wide = Server("small", "synthetic-5"), Server("wide", "synthetic-200")
    mixed, workers = Server("mixed", "lendingclub"), Server("two", "taiwan", ("--workers", "2"))
    cases = [
        Case("uvicorn, constant body", Server("constant"), replace(PEER, pds=None)),
        Case("FastAPI + ONNX", ONNX, PEER),
        Case("FastAPI + ONNX, 1 connection", ONNX, PEER, 1),
        Case("FastAPI + ONNX, batch", ONNX, PEER_BATCH, 4),
        Case(STORING_PEER, Server(STORING_PEER), PEER_DECISION),
        Case("mosec", Server("mosec"), replace(PEER, path="/inference")),
        Case("MLServer", MLSERVER, TENSOR),
        Case("MLServer, tensor", MLSERVER, replace(TENSOR, rows=1_000), 4),
        Case("MLServer, 10,000 rows", MLSERVER, replace(TENSOR, rows=10_000), 4),
        Case("score", PDSCORE, SCORE),
        Case("score, 1 connection", PDSCORE, SCORE, 1),
        Case(
            "score, explained", PDSCORE, replace(SCORE, body=_create_single_builder(explain=True))
        ),
        Case("score, with a canary", Server("canary", "taiwan", canary=True), SCORE),
        Case("score, invalid", PDSCORE, INVALID),
        Case("score, 2 workers", workers, SCORE),
        Case("decision", PDSCORE, DECISION),
        Case("decision, own terms", PDSCORE, OWN_TERMS),
        Case("decision, 1 connection", PDSCORE, DECISION, 1),
        Case("batch", PDSCORE, BATCH, 4),
        Case("batch of decisions", PDSCORE, DECISIONS, 4),
        Case("table, JSON", PDSCORE, TABLE, 4),
        Case("table, Arrow", PDSCORE, STREAM, 4),
        Case("table, JSON, 10,000 rows", PDSCORE, replace(TABLE, rows=10_000), 4),
        Case("table, Arrow, 10,000 rows", PDSCORE, replace(STREAM, rows=10_000), 4),
        Case("score beside 10,000 scores", PDSCORE, SCORE, 1, replace(BATCH, rows=10_000)),
        Case("score beside 10,000 decisions", PDSCORE, SCORE, 1, replace(DECISIONS, rows=10_000)),
        Case("score beside 100,000 rows", PDSCORE, SCORE, 1, replace(TABLE, rows=100_000)),
        Case("term structure: score", monthly, SCORE),
        Case(
            "term structure: score with curves",
            monthly,
            replace(SCORE, body=_create_single_builder(term_structure=True)),
        ),
        Case("term structure: decision, own costs", monthly, OWN_COSTS),
        Case("term structure: decision, own loan", monthly, OWN_LOAN),
        Case("small model: score", small, SCORE),
        Case("wide model: score", wide, SCORE),
        Case("wide model: batch", wide, BATCH, 4),
        Case("categories and nulls: score", mixed, SCORE),
        Case("categories and nulls: batch", mixed, BATCH, 4),
        Case("categories and nulls: table, Arrow", mixed, STREAM, 4),
        Case(
            "categories and nulls: table, Arrow without string views",
            mixed,
            STREAM_WITHOUT_VIEWS,
            4,
        ),
    ]
    if create_database:
        server = Server("postgres", "taiwan", ("--ledger", create_database()))
        cases.append(Case("decision, PostgreSQL", server, DECISION))
        servers = {"": server}
        if earlier:
            for name, program in (("release", earlier), ("model", None)):
                options = ("--ledger", create_database())
                servers[f"earlier {name}: "] = Server(
                    f"postgres {name}", EARLIER, options, program=program
                )
        cases += [
            Case(f"{prefix}look-up, PostgreSQL", server, OWN_TERMS, is_lookup=True)
            for prefix, server in servers.items()
        ]
    if earlier:
        release = Server("release", EARLIER, ("--ledger", "release.sqlite"), program=earlier)
        for name, server in (("release", release), ("model", Server("model", EARLIER))):
            cases += [
                Case(f"earlier {name}: score", server, SCORE),
                Case(f"earlier {name}: decision", server, DECISION),
                Case(f"earlier {name}: batch", server, BATCH, 4),
                Case(f"earlier {name}: batch of decisions", server, DECISIONS, 4),
                Case(f"earlier {name}: table, JSON", server, TABLE, 4),
                Case(f"earlier {name}: table, Arrow", server, STREAM, 4),
            ]
        with_canary = Server("model and canary", EARLIER, canary=True)
        cases.append(Case("earlier model: score, with a canary", with_canary, SCORE))
    return cases
