"""Times pdscore's routes against FastAPI + onnxruntime, mosec and MLServer. Needs Linux and wrk."""

import argparse
import os
import re
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from pathlib import Path
from statistics import median

import httpx

from benchmarks.serving import datasets, tables
from benchmarks.serving.cases import ONNX, PDSCORE, build_cases
from benchmarks.serving.load import Load
from benchmarks.serving.servers import LOAD_CORE, start_server
from tests.postgres import start_postgres

_QUICK = r"^(FastAPI \+ ONNX|score|score, with a canary|decision)$"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with the public datasets")
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run, by name")
    parser.add_argument("--seconds", type=int, default=1, help="the length of each run")
    parser.add_argument("--runs", type=int, default=7, help="the runs that a median is taken of")
    parser.add_argument("--postgres", action="store_true", help="also time a private PostgreSQL")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep and reuse the models here")
    parser.add_argument("--quick", action="store_true", help="only single scores and decisions")
    parser.add_argument("--targets", action="store_true", help="only the cases that have a target")
    parser.add_argument(
        "--earlier", metavar="PROGRAM", help="also time this earlier release, and its model"
    )
    options = parser.parse_args()
    only = _QUICK if options.quick else options.only
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)

    # Keep the ledger out of /tmp, which may be a tmpfs, where fsync is free.
    with (
        tempfile.TemporaryDirectory(
            prefix=".serving-", dir=options.keep or Path.cwd()
        ) as temporary_directory,
        httpx.Client(timeout=60, trust_env=False) as client,
        start_postgres() if options.postgres else nullcontext() as postgres,
    ):
        all_cases = build_cases(postgres and postgres.create_database, options.earlier)
        selected = [case for case in all_cases if re.search(only, case.name)]
        if options.targets:
            selected = [case for case in selected if case.name in tables.TARGET_CASES]
        directory = Path(temporary_directory).resolve()
        prepared = {}
        for name in sorted({case.server.store or "taiwan" for case in selected}):
            stores = options.keep or directory
            prepared[name] = datasets.prepare_dataset(
                name, options.data, stores, directory, options.earlier
            )
            print(f"{name}: {prepared[name].shape}")
        loads = [Load(c, prepared[c.server.store or "taiwan"], directory, client) for c in selected]
        os.sched_setaffinity(0, {LOAD_CORE})
        metrics = _measure_loads(loads, directory, options.runs, options.seconds)
    print(f"\n{tables.format_comparisons(metrics)}\n\n{tables.format_timings(metrics)}")
    if options.earlier and not options.targets:
        print(f"\n{tables.format_releases(metrics)}")
    print(f"\n{tables.format_targets(metrics)}")


def _measure_loads(loads: list[Load], directory: Path, runs: int, seconds: int) -> tables.Metrics:
    """Run `loads` round-robin, so that drift in machine speed affects all cases equally."""
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    first_loads = {load.case.server: load for load in reversed(loads)}
    with ExitStack() as stack:
        running = {}
        for server, load in first_loads.items():
            running[server] = stack.enter_context(start_server(server, directory))
            load.wait_until_ready(running[server])
        for load in loads:
            load.verify(running[load.case.server])
        for run in range(1, runs + 1):
            for load in loads:
                print(f"Run {run} of {runs}: {load.case.name}", file=sys.stderr)
                timing = load.measure(running[load.case.server], seconds)
                for metric, value in timing._asdict().items():
                    samples[load.case.name][metric].append(value)
    for server in [server for server in (ONNX, PDSCORE) if server in first_loads] * runs:
        with start_server(server, directory) as restarted:
            samples[server.name]["start"].append(first_loads[server].wait_until_ready(restarted))
            first_loads[server].measure(restarted, 1)
            samples[server.name]["megabytes"].append(restarted.measure_memory_mb())
    return {
        name: {metric: median(values) for metric, values in case_samples.items()}
        for name, case_samples in samples.items()
    }


if __name__ == "__main__":
    main()
