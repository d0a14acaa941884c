"""Times `pdscore score`, scoring in Python and the SQL export, against optbinning and others.

python -m benchmarks.scoring [--rows 2000000] [--directory DIR] [--only files|frames|sql|nothing]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.peers import ensure_peer_python
from benchmarks.scoring_jobs import MODELS, PEERS

PDSCORE = [sys.executable, "-m", "pdscore.cli"]
PRICING = ["--exposure", "loan_amount", "--lgd", "0.45", "--profit", "500"]


def build_job_command(python, name, *arguments):
    return [python, "-m", "benchmarks.scoring_jobs", name, *arguments]


def measure_process(command, repeats=1):
    """Return the median wall-clock seconds of `command` and its peak memory in MB.

    A child's peak starts at its parent's size, which is why this process loads no data.
    """
    seconds, peaks = [], []
    for _ in range(repeats):
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
            errors = child.stderr.read()
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(errors.decode())
        seconds.append(time.perf_counter() - start)
        peaks.append(usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))
    return statistics.median(seconds), max(peaks)


def measure_files(directory, rows, peer):
    print("\n| Format | Job | Rows | Seconds | Peak MB | Speed against the peer |")
    print("|---|---|--:|--:|--:|--:|")
    for kind in ("csv", "parquet"):

        def build_score_command(count, version, *flags, kind=kind):
            paths = [directory / f"{count}.{kind}", "--output", directory / f"scored.{kind}"]
            model = ["--store", directory / "models", "--version", str(version)]
            return [*PDSCORE, "score", *paths, *model, *flags]

        jobs = [
            (
                "pandas + optbinning",
                rows,
                build_job_command(peer, "score_peer_file", directory, f"{rows}.{kind}"),
            ),
            *(
                (f"pdscore, {name}", rows, build_score_command(rows, version))
                for version, name in MODELS.items()
            ),
            ("The same, with decisions and reasons", rows, build_score_command(rows, 2, *PRICING)),
            (f"pdscore, {MODELS[2]}", rows // 10, build_score_command(rows // 10, 2)),
        ]
        peer_seconds = None
        for name, count, command in jobs:
            seconds, peak = measure_process(command, 3)
            ratio = f"{peer_seconds / seconds:.1f}×" if peer_seconds and count == rows else ""
            peer_seconds = peer_seconds or seconds
            cells = f"{count:,} | {seconds:.1f} | {peak:,.0f} | {ratio}"
            print(f"| {kind} | {name} | {cells} |", flush=True)


def measure_frames(directory, rows, peer):
    times = {}
    for python, name in ((peer, "measure_peer_frames"), (sys.executable, "measure_pdscore_frames")):
        times |= json.loads(
            subprocess.check_output(build_job_command(python, name, directory, str(rows)))
        )
    print(f"\n| Model | 1 row, µs | Against optbinning | {rows:,} rows, s | Against it |")
    print("|---|--:|--:|--:|--:|")
    peer_row_seconds, peer_frame_seconds = times["optbinning"]
    for name, (row_seconds, frame_seconds) in times.items():
        print(
            f"| {name} | {row_seconds * 1e6:,.0f} | {peer_row_seconds / row_seconds:.1f}× "
            f"| {frame_seconds:.2f} | {peer_frame_seconds / frame_seconds:.1f}× |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--directory", type=Path, help="keep the data and models here, for reuse")
    parser.add_argument("--only", choices=["files", "frames", "sql", "nothing"])
    options, peer = parser.parse_args(), ensure_peer_python("models")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, rows = options.directory or Path(temporary_directory), options.rows
        directory.mkdir(exist_ok=True)
        if not (directory / f"{rows}.csv").exists() or not (directory / "models").exists():
            sizes = str(rows), str(rows // 10)
            subprocess.run(
                build_job_command(sys.executable, "prepare", directory, *sizes), check=True
            )
        if not (directory / f"{PEERS[-1]}.pickle").exists():
            subprocess.run(build_job_command(peer, "fit_peers", directory), check=True)
        if options.only in (None, "files"):
            measure_files(directory, rows, peer)
            print(f"\n`pdscore --help`: {measure_process([*PDSCORE, '--help'], 9)[0]:.2f} s")
        if options.only in (None, "frames"):
            measure_frames(directory, rows, peer)
        if options.only in (None, "sql"):
            subprocess.run(
                build_job_command(sys.executable, "measure_sql", directory, str(rows)), check=True
            )


if __name__ == "__main__":
    main()
