"""Formats the metrics as the Markdown tables of docs/serving-speed.md."""

from collections.abc import Iterable, Iterator

from benchmarks.serving.load import Timing
from benchmarks.serving.servers import STORING_PEER

Metrics = dict[str, dict[str, float]]
"""Metric values by case or server name."""

_ONNX = "FastAPI + ONNX"
_RATE, _P50, _P99, _ = Timing._fields

# Row label, pdscore case, peer case, and metric.
_COMPARISONS = (
    ("`/v1/score`, requests/s", "score", _ONNX, _RATE),
    ("`/v1/score` with a canary, requests/s", "score, with a canary", _ONNX, _RATE),
    ("`/v1/score` with a term structure, requests/s", "term structure: score", _ONNX, _RATE),
    ("`/v1/score`, requests/s", "score", "mosec", _RATE),
    ("`/v1/score`, p50 ms", "score, 1 connection", f"{_ONNX}, 1 connection", _P50),
    ("`/v1/decisions`, requests/s", "decision", STORING_PEER, _RATE),
    ("`/v1/decisions`, requests/s", "decision", _ONNX, _RATE),
    ("`/v1/decisions`, each with its own terms", "decision, own terms", _ONNX, _RATE),
    ("`/v1/decisions`, p99 ms", "decision", _ONNX, _P99),
    ("`/v1/score/batch`, rows/s", "batch", f"{_ONNX}, batch", _RATE),
    ("`/v1/score/table` as JSON, rows/s", "table, JSON", "MLServer, tensor", _RATE),
    ("`/v1/score/table` as Arrow, rows/s", "table, Arrow", "MLServer, tensor", _RATE),
    ("… with 10,000 rows", "table, Arrow, 10,000 rows", "MLServer, 10,000 rows", _RATE),
    ("Memory, MB", "pdscore", _ONNX, "megabytes"),
    ("Time to the first answer, s", "pdscore", _ONNX, "start"),
)


# Case, the case that it is compared with, and the target for the ratio of their rates.
_TARGETS = (
    ("score", _ONNX, 3.5),
    ("score", "mosec", 1.5),
    ("term structure: score", _ONNX, 3.5),
    ("term structure: score", "mosec", 1.5),
    ("decision", STORING_PEER, 4),
    ("decision, own terms", _ONNX, 1.6),
    ("batch of decisions", "earlier release: batch of decisions", 1.5),
    ("look-up, PostgreSQL", "earlier release: look-up, PostgreSQL", 3),
    ("term structure: decision, own loan", "term structure: decision, own costs", 0.7),
)
TARGET_CASES = {name for *names, _ in _TARGETS for name in names}


def format_targets(metrics: Metrics) -> str:
    rows = []
    for case, baseline, target in _TARGETS:
        if case in metrics and baseline in metrics:
            rate, baseline_rate = metrics[case][_RATE], metrics[baseline][_RATE]
            cells = case, _format_number(rate), baseline, _format_number(baseline_rate)
            rows.append((*cells, f"{rate / baseline_rate:.2f}", f"{target:g}"))
    heading = ("Case", "Applications/s", "Baseline", "Its rate", "Ratio", "Target")
    return _format_table(heading, "-:-:::", rows)


def format_comparisons(metrics: Metrics) -> str:
    heading = ("Measure", "pdscore", "Peer", "Its figure", "Ratio")
    return _format_table(heading, "-:-::", _iter_comparison_rows(metrics))


def _iter_comparison_rows(metrics: Metrics) -> Iterator[tuple[str, ...]]:
    for label, case, peer, metric in _COMPARISONS:
        if case in metrics and metric in metrics.get(peer, ()):
            pdscore_value, peer_value = metrics[case][metric], metrics[peer][metric]
            yield (
                label,
                _format_number(pdscore_value),
                peer,
                _format_number(peer_value),
                f"{pdscore_value / peer_value:.2f}",
            )


def format_releases(metrics: Metrics) -> str:
    """Compare the earlier release with this one, on the earlier model and on a retrained one."""
    prefixes = ("earlier release: ", "earlier model: ", "")
    rows = []
    for case in [name.removeprefix(prefixes[0]) for name in metrics if prefixes[0] in name]:
        if all(prefix + case in metrics for prefix in prefixes):
            earlier_rate, *current_rates = (metrics[prefix + case][_RATE] for prefix in prefixes)
            rows.append(
                (
                    case,
                    _format_number(earlier_rate),
                    *(f"{_format_number(x)} ({x / earlier_rate:.2f}×)" for x in current_rates),
                )
            )
    heading = ("Applications/s", "Earlier release", "This one, same model", "This one, own model")
    return _format_table(heading, "-:::", rows)


def format_timings(metrics: Metrics) -> str:
    rows = (
        (name, *(_format_number(values[metric]) for metric in Timing._fields))
        for name, values in metrics.items()
        if _RATE in values and (not name.startswith("earlier") or "canary" in name)
    )
    return _format_table(
        ("Case", "Applications/s", "p50 ms", "p99 ms", "Processor µs each"), "-::::", rows
    )


def _format_number(number: float) -> str:
    rounded = float(f"{number:.3g}")
    return f"{rounded:,.0f}" if rounded >= 1000 else f"{rounded:g}"


def _format_table(heading: tuple[str, ...], alignment: str, rows: Iterable[tuple[str, ...]]) -> str:
    rule = tuple(f"--{side}" for side in alignment)
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, rule, *rows))
