"""Compares a ledger of a million decisions with an empty one. Needs wrk, and Linux for memory.

    python -m benchmarks.ledger fill DIR      writes and look-ups, as the ledger fills
    python -m benchmarks.ledger routes DIR    the other routes, once it is full
    python -m benchmarks.ledger commands DIR  outcomes, monitoring, replay, export and purge

A store that is already in DIR/models is used as it is. With that and --program, another release
can be measured on the same model.
"""

import argparse
import itertools
import json
import os
import random
import re
import subprocess
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from datetime import date
from pathlib import Path

import numpy as np
import psycopg

from pdscore.model_store import Store
from pdscore.training import train
from pdscore.training.data.synthetic import DATE, ID, TARGET, synthetic_book
from tests.postgres import execute_sql, start_postgres
from tests.serving import PROGRAM, run_server

BATCH_SIZE = 5000
DURATION_SECONDS = 2
PRICING = {"cost_false_negative": 10_000, "cost_false_positive": 1000}
JSON = {"Content-Type": "application/json"}
ACTIVITY = """SELECT backend_type || ': ' || coalesce(wait_event, 'running') FROM pg_stat_activity
WHERE pid != pg_backend_pid() AND coalesce(wait_event_type, '') NOT IN ('Activity', 'Client')"""

LUA = """
local lines, sent = {{}}, 0
for line in io.lines("{file}") do lines[#lines + 1] = line end
wrk.headers["Content-Type"] = "application/json"
function request()
  sent = sent + 1
  local line = lines[sent % #lines + 1]
  return {request}
end
"""
DECIDE = (
    """wrk.format("POST", "/v1/decisions", nil, '{{"application_id":"' .. {id} .. '",' .. line)"""
)
KEYED = """wrk.format("POST", "/v1/decisions",
  {["Content-Type"] = "application/json", ["Idempotency-Key"] = os.time() .. "-" .. sent},
  "{" .. line)"""
OVERRIDE = """wrk.format("POST", "/v1/decisions/" .. line .. "/overrides", nil,
  '{"action":"approve","reason":"Income verified","by":"u-204"}')"""
IDS = {
    "rising": 'string.format("Z-%d-%09d", os.time(), sent)',
    "random": 'string.format("%08x%08x", math.random(2^31), os.time() + sent)',
}


def run_wrk(server, directory, lines, request, connections=32):
    (directory / "lines").write_text("\n".join(lines))
    (directory / "load.lua").write_text(LUA.format(file=directory / "lines", request=request))
    command = ["wrk", "-t1", f"-c{connections}", f"-d{DURATION_SECONDS}s", "--latency", "-s"]
    output = subprocess.check_output([*command, directory / "load.lua", server.url], text=True)
    if "Non-2xx" in output:
        raise RuntimeError(f"Some requests failed: {request}")
    rate, p99 = re.search(r"Requests/sec: *(\S+)", output)[1], re.search(r"99% *(\S+)", output)[1]
    return f"{float(rate):,.0f}/s, p99 {p99}"


def format_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return f"{int(re.search(r'VmRSS:[^0-9]*([0-9]+)', status)[1]) // 1024} MB"


@contextmanager
def sample_activity(postgres):
    """Sample pg_stat_activity, and print the most frequent states."""
    state_counts, samples, done = Counter(), itertools.count(), threading.Event()

    def poll_states():
        with psycopg.connect(postgres, autocommit=True) as connection:
            while not done.wait(0.02):
                state_counts.update(state for (state,) in connection.execute(ACTIVITY))
                next(samples)

    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(poll_states)
        try:
            yield
        finally:
            done.set()
    sampling.result()
    total = next(samples)
    print("   ", "; ".join(f"{state} {n / total:.0%}" for state, n in state_counts.most_common(6)))


def generate_features(store):
    return synthetic_book(BATCH_SIZE, seed=1).frame.select(store.load().scorer.names).to_dicts()


def fill_ledger(options, store, postgres=None):
    if not store.versions():
        dataset = synthetic_book().frame.drop(ID, DATE)
        store.save(train(dataset, TARGET, horizon_months=12).artifact)
    # Each is a request without its opening brace, to follow an application id.
    body_suffixes = [
        json.dumps({"features": row, "pricing": PRICING})[1:] for row in generate_features(store)
    ]
    decision_ids = []

    def send_batch(start):
        rising = options.ids == "rising"
        names = (f"A-{start + n:09}" if rising else uuid.uuid4().hex for n in range(BATCH_SIZE))
        rows = ",".join(
            f'{{"application_id":"{name}",{body_suffixes[n]}' for n, name in enumerate(names)
        )
        body = f'{{"applications":[{rows}]}}'
        response = server.client.post("/v1/decisions/batch", content=body, headers=JSON)
        decision_ids.extend(re.findall(r'"id":"(\w+)"', response.raise_for_status().text))

    def measure_throughput(label):
        print(f"{label}:")
        with sample_activity(postgres) if postgres else nullcontext():
            writes = run_wrk(
                server, options.directory, body_suffixes, DECIDE.format(id=IDS[options.ids])
            )
        ids = random.sample(decision_ids, BATCH_SIZE)
        lookups = run_wrk(
            server, options.directory, ids, 'wrk.format("GET", "/v1/decisions/" .. line)'
        )
        print(f"    writes {writes}; look-ups {lookups}; memory {format_memory(server.process)}")

    server_flags = ("--no-access-log", *(("--ledger", postgres) if postgres else ()))
    with (
        run_server(store, *server_flags, program=options.program) as server,
        ThreadPoolExecutor(2) as pool,
    ):
        send_batch(0)
        measure_throughput("Nearly empty")
        for quarter in np.array_split(np.arange(BATCH_SIZE, options.decisions, BATCH_SIZE), 4):
            started = time.perf_counter()
            list(pool.map(send_batch, quarter.tolist()))
            rate = len(quarter) * BATCH_SIZE / (time.perf_counter() - started)
            print(f"{len(decision_ids):,} in batches, at {rate:,.0f}/s")
            if postgres or quarter[-1] + BATCH_SIZE >= options.decisions:
                measure_throughput("  at once")
            if postgres:  # Separates the cost of table size from that of a fast bulk load.
                execute_sql(postgres, "VACUUM ANALYZE")
                execute_sql(postgres, "CHECKPOINT")
                measure_throughput("  after a vacuum and a checkpoint")
    with (options.directory / "outcomes.csv").open("w") as file:
        file.write("id,outcome,date\n")
        outcomes = random.choices(["default", "repaid"], [1, 19], k=len(decision_ids))
        today = date.today()
        if options.ids == "random":  # A servicing system lists loans in arbitrary order.
            random.shuffle(decision_ids)
        file.writelines(
            f"{id},{outcome},{today}\n" for id, outcome in zip(decision_ids, outcomes, strict=True)
        )


def measure_routes(options, store):
    body_suffixes = [
        json.dumps({"features": row, "pricing": PRICING})[1:] for row in generate_features(store)
    ]
    lines = (options.directory / "outcomes.csv").read_text().splitlines()[1:]
    ids = [line.partition(",")[0] for line in random.sample(lines, 10 * BATCH_SIZE)]
    names = [f"A-{n:09}" for n in random.sample(range(len(lines)), BATCH_SIZE)]
    report = f'{{"id":"%s","outcome":"performing","date":"{date.today()}"}}'
    reports = [f'{{"outcomes":[{report % id}]}}' for id in ids]
    report_batches = [
        f'{{"outcomes":[{",".join(report % id for id in ids[n::50])}]}}' for n in range(50)
    ]
    post_outcomes = 'wrk.format("POST", "/v1/outcomes", nil, line)'
    cases = {
        "POST /v1/decisions, keyed": (body_suffixes, KEYED),
        "GET /v1/decisions/{id}": (ids, 'wrk.format("GET", "/v1/decisions/" .. line)'),
        "GET /v1/decisions": (names, 'wrk.format("GET", "/v1/decisions?application_id=" .. line)'),
        "POST /v1/decisions/{id}/overrides": (ids, OVERRIDE),
        "POST /v1/outcomes, one report": (reports, post_outcomes),
        "POST /v1/outcomes, 1,000 reports": (report_batches, post_outcomes),
    }
    for path in ("/v1/model", "/healthz", "/readyz", "/metrics", "/openapi.json", "/docs"):
        cases[f"GET {path}"] = [path], 'wrk.format("GET", line)'
    with run_server(store, "--no-access-log", program=options.program) as server:
        for name, (lines, request) in cases.items():
            try:
                print(
                    f"{name}: {run_wrk(server, options.directory, lines, request, connections=8)}"
                )
            except RuntimeError:
                print(f"{name}: failed, or is not in this release")


def measure_commands(options, store):
    def run(*arguments):
        started = time.perf_counter()
        line = [*options.program, *arguments, "--store", store.path]
        with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
            output = process.stdout.read().partition("\n")[0]
            _, _, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        print(f"pdscore {arguments[0]}: {seconds:.1f} s, {usage.ru_maxrss // 1024} MB. {output}")

    run("outcomes", options.directory / "outcomes.csv")
    run("monitor")
    bodies = [json.dumps({"features": row}) for row in generate_features(store)]
    score = 'wrk.format("POST", "/v1/score", nil, line)'
    with (
        run_server(store, "--no-access-log", program=options.program) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        print("Scores on one connection:", run_wrk(server, options.directory, bodies, score, 1))
        monitoring = pool.submit(server.client.get, "/v1/monitoring")
        print("While monitoring runs:", run_wrk(server, options.directory, bodies, score, 1))
        seconds = monitoring.result().raise_for_status().elapsed.total_seconds()
        print(f"GET /v1/monitoring: {seconds:.1f} s; memory {format_memory(server.process)}")
    run("replay")
    for name in ("decisions.parquet", "decisions.csv"):
        run("decisions", "--output", options.directory / name)
    run("purge", "--application-id", "A-000000017")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["fill", "routes", "commands"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--decisions", type=int, default=1_000_000, help="at least 25,000")
    parser.add_argument("--ids", choices=IDS, default="rising", help="the kind of application id")
    parser.add_argument("--postgres", action="store_true", help="fill a temporary PostgreSQL")
    parser.add_argument("--program", nargs="+", default=PROGRAM, help="the pdscore to run")
    options = parser.parse_args()
    store = Store(options.directory / "models")
    if options.step == "commands":
        measure_commands(options, store)
    elif options.step == "routes":
        measure_routes(options, store)
    elif options.postgres:
        with start_postgres() as server:
            fill_ledger(options, store, server.create_database())
    else:
        fill_ledger(options, store)


if __name__ == "__main__":
    main()
