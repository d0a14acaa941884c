"""Lays out a field's plot: its effect, default rate and loan count per bin.

A template renders it as SVG, because Matplotlib takes about 0.1 s per field and a model may have
hundreds. Bins have equal widths, so a heavy tail does not compress the other bins.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from matplotlib.ticker import MaxNLocator

from pdscore.training.evaluation.figures import ReportData
from pdscore.training.report.page import format_short_numbers
from pdscore.training.report.plots import estimate_text_width, format_label

LEFT, RIGHT = 52, 412
_MAX_BINS = 24
_LINE_HEIGHT = 12
"""The minimum distance between two labels, in SVG units."""
_DIGIT_WIDTH = 6
_LABEL_ANGLE = math.radians(55)
_MIN_EFFECT_RANGE = math.log(1.3)
"""The odds axis extends at least this far in both directions, so that a weak field looks flat."""
_ROUND_RATIOS = (2, 10, 5, 100, 20, 50, 3, 1.5, 1.2, 1.1, *(10**n for n in (3, 4, 6, 9, 12)))

Point = tuple[float, float]


@dataclass
class Panel:
    """One of the stacked plots. Coordinates are in SVG units, with y increasing downwards."""

    title: str
    top: float
    bottom: float
    ticks: list[tuple[float, str]] = field(default_factory=list)
    model_line: list[Point] = field(default_factory=list)
    model_dots: list[Point] = field(default_factory=list)
    observed_line: list[Point] = field(default_factory=list)
    observed_dots: list[Point] = field(default_factory=list)
    band: list[Point] = field(default_factory=list)
    whiskers: list[tuple[float, float, float]] = field(default_factory=list)
    bars: list[Point] = field(default_factory=list)

    def build_y_scale(self, low: float, high: float) -> Callable[[float], float]:
        """Return a function that maps a value in [`low`, `high`] to a y coordinate."""
        return lambda value: round(float(np.interp(value, (low, high), (self.bottom, self.top))), 1)


@dataclass(frozen=True)
class FieldPlot:
    """Panels with a shared x axis of bins, whose ticks are `labels`."""

    panels: list[Panel]
    labels: list[tuple[float, str]]
    tilted: bool
    bin_width: float
    height: float
    omitted_bin_count: int
    """The number of smallest levels or codes omitted to stay within `_MAX_BINS`."""
    left: float = LEFT
    right: float = RIGHT


def build_field_plot(field_data: ReportData) -> FieldPlot:
    """Lay out `field_data`, an element of the report's `fields`."""
    ranges = [row for row in field_data["bins"] if row["kind"] == "range"]
    states = [row for row in field_data["bins"] if row["kind"] != "range"]
    largest = sorted(range(len(states)), key=lambda index: -states[index]["loans"])
    states = [states[index] for index in sorted(largest[: _MAX_BINS - len(ranges)])]
    gap = 0.5 * bool(ranges and states)
    width = (RIGHT - LEFT) / (len(ranges) + gap + len(states))
    positions = [*range(len(ranges)), *(len(ranges) + gap + index for index in range(len(states)))]
    bins = [
        row | {"x": round(LEFT + (position + 0.5) * width, 1)}
        for row, position in zip((*ranges, *states), positions, strict=True)
    ]
    panels = [_build_effect_panel(field_data, bins, width)]
    if any(row["loans"] for row in bins):
        panels += [_build_rate_panel(bins), _build_loans_panel(bins)]

    edges = format_short_numbers([row["high"] for row in ranges[:-1]])
    labels = [(round(LEFT + position * width, 1), text) for position, text in enumerate(edges, 1)]
    labels += [(row["x"], format_label(row["label"], 15)) for row in bins[len(ranges) :]]
    longest = _DIGIT_WIDTH * max((estimate_text_width(text) for _, text in labels), default=0)
    tilted = longest > width - _DIGIT_WIDTH / 2
    height = panels[-1].bottom + 1.6 * _LINE_HEIGHT + tilted * longest * math.sin(_LABEL_ANGLE)
    return FieldPlot(
        panels, labels, tilted, width, round(height), len(field_data["bins"]) - len(bins)
    )


def _build_effect_panel(field_data: ReportData, bins: list[ReportData], width: float) -> Panel:
    panel = Panel("Odds of default, as a multiple of the average applicant’s", 20, 180)
    line = _compute_curve_points(field_data, [row for row in bins if row["kind"] == "range"], width)
    point_bins = [row for row in bins if row["kind"] != "range" or not line]
    dots = [(row["x"], math.log(row["odds_ratio"])) for row in point_bins]
    effects = [-_MIN_EFFECT_RANGE, _MIN_EFFECT_RANGE, *(effect for _, effect in (*line, *dots))]
    margin = 0.06 * (max(effects) - min(effects))
    low, high = min(effects) - margin, max(effects) + margin
    y = panel.build_y_scale(low, high)
    for ratio in (
        1,
        *(
            r
            for round_ratio in _ROUND_RATIOS
            for r in (round_ratio, float(f"{1 / round_ratio:.1g}"))
        ),
    ):
        height = y(math.log(ratio))
        if low <= math.log(ratio) <= high and all(
            abs(height - t) >= _LINE_HEIGHT for t, _ in panel.ticks
        ):
            panel.ticks.append((height, f"×{ratio:.4g}"))
    panel.model_line = [(round(x, 1), y(effect)) for x, effect in line]
    panel.model_dots = [(x, y(effect)) for x, effect in dots]
    return panel


def _compute_curve_points(
    field_data: ReportData, ranges: list[ReportData], width: float
) -> list[Point]:
    """Return (x, log-odds) points. Within each range, x is linear in the field's value."""
    if not field_data["curve"]:
        return []
    values, ratios = np.array(field_data["curve"]).T
    edges = [row["high"] for row in ranges[:-1]]
    ends = [min([values[0], *edges]), *edges, max([values[-1], *edges])]
    line: list[Point] = []
    for row, low, high in zip(ranges, ends, ends[1:], strict=False):
        if low == high and field_data["odds_ratio_per_unit"]:
            continue  # A linear term extrapolates past its last point; a curve is constant.
        inside = values[(values > low) & (values < high)]
        fractions = np.r_[0, (inside - low) / (high - low or 1), 1]
        effects = np.interp(np.r_[low, inside, high], values, np.log(ratios))
        line += zip(row["x"] + (fractions - 0.5) * width, np.atleast_1d(effects), strict=True)
    return line


def _build_rate_panel(bins: list[ReportData]) -> Panel:
    panel = Panel("Default rate", 210, 310)
    bins = [row for row in bins if row["loans"]]
    max_rate = max(max(row["observed_rate"], row["mean_pd"]) for row in bins)
    # Clip the wide intervals of small bins, which would otherwise dominate the y axis.
    top = min(max(row["interval"][1] for row in bins), 1.5 * max_rate)
    ticks = [float(tick) for tick in MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(0, top)]
    y = panel.build_y_scale(0, min(ticks[-1], 1.0))
    panel.ticks = [(y(tick), f"{100 * tick:.4g}%") for tick in ticks if tick <= 1]
    ranges = [row for row in bins if row["kind"] == "range"]
    ranges = ranges if len(ranges) > 1 else []
    panel.band = [(row["x"], y(row["interval"][1])) for row in ranges]
    panel.band += [(row["x"], y(row["interval"][0])) for row in reversed(ranges)]
    panel.whiskers = [
        (row["x"], y(row["interval"][0]), y(row["interval"][1])) for row in bins[len(ranges) :]
    ]
    panel.observed_dots = [(row["x"], y(row["observed_rate"])) for row in bins]
    panel.observed_line = panel.observed_dots[: len(ranges)]
    pds = [(row["x"], y(row["mean_pd"])) for row in bins]
    panel.model_line, panel.model_dots = pds[: len(ranges)], pds[len(ranges) :]
    return panel


def _build_loans_panel(bins: list[ReportData]) -> Panel:
    panel = Panel("Loans", 336, 366)
    max_loans = max(row["loans"] for row in bins)
    y = panel.build_y_scale(0, max_loans)
    panel.ticks = [(y(0), "0"), (y(max_loans), *format_short_numbers([max_loans]))]  # type: ignore[list-item]
    panel.bars = [(row["x"], y(row["loans"])) for row in bins]
    return panel
