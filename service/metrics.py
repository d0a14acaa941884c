"""The service's Prometheus metrics, summed over its workers.

Requests only append to lists, which are aggregated and published every `FLUSH_SECONDS`.
"""

import asyncio
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from pdscore.scoring.status import REJECTED, FieldError, Status
from pdscore.scoring.values import Floats
from pdscore.service.log_writer import log_writer
from pdscore.service.metric_snapshots import Series, Snapshot, SnapshotDirectory

SNAPSHOT_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
"""The environment variable that names the directory for the workers' snapshots."""
FLUSH_SECONDS = 0.05

_LATENCY_BUCKETS = (
    0.0001,
    0.00025,
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    1.0,
    5.0,
)
_PD_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64)

# Each name is exposed with the prefix `pdscore_`.
_COUNTERS = {
    "requests": ("Requests handled.", ("route", "status")),
    "decisions": ("Decisions stored.", ("version", "action")),
    "warnings": ("Warnings given with a PD.", ("version", "code")),
    "refused_applications": ("Applications given no PD.", ("version",)),
    "canary_missing_fields": ("Applications that lack a canary's field.", ("caller", "field")),
    "model_load_failures": ("Versions that failed to load.", ()),
    "log_lines_dropped": ("Log lines that could not be written to stderr.", ()),
}
_HISTOGRAMS = {
    "request_seconds": ("Request latency.", "route", _LATENCY_BUCKETS),
    "pd": ("PDs computed.", "version", _PD_BUCKETS),
}
_GAUGES = {
    "model_version": "The champion being served.",
    "canary_version": "The canary being served, or 0.",
    "canary_share": "The share of applications routed to the canary.",
    "model_stale": "1 while the store's versions cannot be loaded.",
    "key_file_invalid": "1 while the key file is unreadable or has an invalid line.",
}


class ServiceMetrics:
    """One worker's metrics. Not thread-safe: call its methods from the event loop's thread."""

    def __init__(self) -> None:
        self._pending_latencies: dict[tuple[str, int], list[float]] = defaultdict(list)
        self._pending_pds: dict[int, list[Sequence[float] | Floats]] = defaultdict(list)
        self._counters: dict[Series, float] = defaultdict(float, {("model_load_failures", ()): 0})
        self._gauges: dict[str, float] = {}
        self._timer: asyncio.TimerHandle | None = None
        path = os.getenv(SNAPSHOT_DIRECTORY_VARIABLE)
        self._directory = SnapshotDirectory(Path(path)) if path else None

    def observe_request(self, route: str, status: int, seconds: float) -> None:
        self._pending_latencies[route, status].append(seconds)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(FLUSH_SECONDS, self._flush)

    def observe_scores(
        self,
        version: int,
        pds: Sequence[float] | Floats,
        warnings: Iterable[FieldError],
        rejected_count: int,
    ) -> None:
        self._pending_pds[version].append(pds)
        for warning in warnings:
            self._counters["warnings", (str(version), warning["code"])] += 1
        if rejected_count:
            self._counters["refused_applications", (str(version),)] += rejected_count

    def observe_decisions(self, version: int, approved_count: int, declined_count: int) -> None:
        if approved_count:
            self._counters["decisions", (str(version), "approve")] += approved_count
        if declined_count:
            self._counters["decisions", (str(version), "decline")] += declined_count

    def observe_missing_canary_fields(self, caller: str, field: str, count: int = 1) -> None:
        """Count applications that went to the champion because they lack a canary's field."""
        self._counters["canary_missing_fields", (caller, field)] += count

    def set_deployment(
        self, champion: int, canary: int | None, canary_fraction: float, *, stale: bool
    ) -> None:
        self._gauges.update(
            model_version=champion,
            canary_version=canary or 0,
            canary_share=canary_fraction,
            model_stale=float(stale),
        )
        # A counter that first appears at 1 has no rate, so these start at 0.
        for version in map(str, filter(None, (champion, canary))):
            self._counters["refused_applications", (version,)] += 0
            for action in ("approve", "decline"):
                self._counters["decisions", (version, action)] += 0
            for status in range(1, REJECTED):
                self._counters["warnings", (version, Status(status).name.lower())] += 0
        self._publish_snapshot()

    def observe_load_failure(self) -> None:
        self._counters["model_load_failures", ()] += 1

    def set_key_file_invalid(self, is_invalid: bool) -> None:
        self._gauges["key_file_invalid"] = float(is_invalid)
        self._publish_snapshot()

    async def render(self) -> bytes:
        """Return the metrics of all workers in the Prometheus text format."""
        self._flush()
        if self._directory is None:
            return generate_latest(_SnapshotCollector([self._build_snapshot()]))
        await asyncio.sleep(2 * FLUSH_SECONDS)  # Let the other workers flush.
        return generate_latest(_SnapshotCollector(await self._directory.read_all()))

    def _flush(self) -> None:
        self._timer = None
        for (route, status), seconds in self._pending_latencies.items():
            self._counters["requests", (route, str(status))] += len(seconds)
            self._observe_values("request_seconds", route, np.array(seconds))
        for version, pds in self._pending_pds.items():
            self._observe_values("pd", str(version), np.concatenate(pds))
        self._pending_latencies.clear()
        self._pending_pds.clear()
        self._publish_snapshot()

    def _observe_values(self, name: str, label: str, values: Floats) -> None:
        """Add `values` to a histogram, stored as one counter per bucket index and one for `sum`."""
        *_, bounds = _HISTOGRAMS[name]
        for index, count in enumerate(np.bincount(np.searchsorted(bounds, values)).tolist()):
            self._counters[name, (label, str(index))] += count
        self._counters[name, (label, "sum")] += float(values.sum())

    def _build_snapshot(self) -> Snapshot:
        self._counters["log_lines_dropped", ()] = log_writer.dropped_line_count
        return Snapshot(os.getpid(), self._counters, self._gauges)

    def _publish_snapshot(self) -> None:
        if self._directory:
            self._directory.write(self._build_snapshot())


@dataclass
class _SnapshotCollector:
    """A prometheus-client collector that sums counters, and labels gauges with the worker's PID."""

    snapshots: Sequence[Snapshot]

    def collect(self) -> Iterator[Metric]:
        totals: dict[str, dict[tuple[str, ...], float]] = defaultdict(lambda: defaultdict(float))
        for snapshot in self.snapshots:
            for (name, labels), value in snapshot.counters.items():
                totals[name][labels] += value
        for name, (description, label_names) in _COUNTERS.items():
            counter = CounterMetricFamily(f"pdscore_{name}", description, labels=label_names)
            for labels, value in totals[name].items():
                counter.add_metric(labels, value)
            yield counter
        for name in _HISTOGRAMS:
            yield _build_histogram(name, totals[name])
        for name, description in _GAUGES.items():
            gauge = GaugeMetricFamily(f"pdscore_{name}", description, labels=["worker"])
            for snapshot in self.snapshots:
                if name in snapshot.gauges:
                    gauge.add_metric([str(snapshot.pid)], snapshot.gauges[name])
            yield gauge


def _build_histogram(name: str, totals: dict[tuple[str, ...], float]) -> Metric:
    description, label_name, bounds = _HISTOGRAMS[name]
    histogram = HistogramMetricFamily(f"pdscore_{name}", description, labels=[label_name])
    upper_bounds = [*map(str, bounds), "+Inf"]
    for label in sorted({label for label, _ in totals}):
        counts = np.cumsum(
            [totals.get((label, str(index)), 0) for index in range(len(upper_bounds))]
        )
        buckets = list(zip(upper_bounds, counts.tolist(), strict=True))
        histogram.add_metric([label], buckets, totals[label, "sum"])
    return histogram
