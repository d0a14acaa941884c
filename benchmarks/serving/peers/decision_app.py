"""FastAPI with onnxruntime that also prices, gives four reasons for a decline, and stores.

A response is sent after its decision is durable. Concurrent decisions share one commit.
"""

import asyncio
import queue
import secrets
import sqlite3
import threading
import time

import numpy as np
from fastapi import FastAPI
from onnx_app import NAMES, Features, get_values, session
from pydantic import BaseModel, PositiveFloat

REASON_COUNT = 4
with np.load("linear.npz") as linear:
    MEANS, WEIGHTS = linear["means"], linear["weights"]

app = FastAPI()
pending_rows = queue.SimpleQueue()


class Pricing(BaseModel):
    cost_false_negative: PositiveFloat
    cost_false_positive: PositiveFloat


class DecisionRequest(BaseModel):
    features: Features
    pricing: Pricing
    application_id: str | None = None


class Reason(BaseModel):
    field: str
    contribution: float


class Decision(BaseModel):
    id: str
    application_id: str | None
    pd: float
    threshold: float
    action: str
    reasons: list[Reason]


def resolve_futures(futures):
    for future in futures:
        if not future.done():
            future.set_result(None)


def commit_forever():
    connection = sqlite3.connect("peer.sqlite")
    connection.executescript(
        """PRAGMA journal_mode = WAL;
        PRAGMA synchronous = FULL;
        CREATE TABLE IF NOT EXISTS decisions
        (id TEXT UNIQUE, application_id TEXT, decided_at REAL, request TEXT, response TEXT);
        CREATE INDEX IF NOT EXISTS applications ON decisions (application_id);"""
    )
    while True:
        group = [pending_rows.get()]
        while not pending_rows.empty():
            group.append(pending_rows.get())
        rows, futures = zip(*group, strict=True)
        with connection:
            connection.executemany("INSERT INTO decisions VALUES (?, ?, ?, ?, ?)", rows)
        futures[0].get_loop().call_soon_threadsafe(resolve_futures, futures)


def rank_reasons(values):
    contributions = (values - MEANS) * WEIGHTS
    indexes = np.argsort(-contributions)[:REASON_COUNT].tolist()
    return [Reason(field=NAMES[index], contribution=contributions[index]) for index in indexes]


@app.post("/decide")
async def decide(request: DecisionRequest) -> Decision:
    values = np.array([get_values(request.features)], np.float32)
    pd = float(session.run(["probabilities"], {"X": values})[0][0, 1])
    costs = request.pricing
    threshold = costs.cost_false_positive / (costs.cost_false_positive + costs.cost_false_negative)
    decision = Decision(
        id=f"{time.time_ns():016x}{secrets.token_hex(8)}",  # Ascending ids append to the index.
        application_id=request.application_id,
        pd=pd,
        threshold=threshold,
        action="decline" if pd > threshold else "approve",
        reasons=rank_reasons(values[0]) if pd > threshold else [],
    )
    texts = request.model_dump_json(), decision.model_dump_json()
    committed = asyncio.get_running_loop().create_future()
    pending_rows.put(((decision.id, request.application_id, time.time(), *texts), committed))
    await committed
    return decision


threading.Thread(target=commit_forever, daemon=True).start()
