"""Renders the validation report and its plots as HTML, from the values that `--json` prints."""

import math
import sys

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from matplotlib.ticker import MaxNLocator

from pdscore.scoring.stats.drift import PSI_LIMIT
from pdscore.training.data.split import HELD_OUT
from pdscore.training.evaluation.checks import NOT_INDEPENDENT
from pdscore.training.evaluation.figures import ReportData
from pdscore.training.report.audit import MIN_GROUP_ROWS, MIN_REFERENCE_FRACTION
from pdscore.training.report.calculator import MIN_BAND_ROWS, describe_inputs
from pdscore.training.report.field_plot import build_field_plot
from pdscore.training.report.page import format_short_numbers, load_script, render_template
from pdscore.training.report.performance_sections import APPROVAL_PERCENTS
from pdscore.training.report.plots import (
    BLUE,
    FULL_WIDTH,
    GREY,
    HALF_WIDTH,
    INK,
    ORANGE,
    as_image,
    create_percent_formatter,
    format_label,
)
from pdscore.training.report.validation import ValidationReport
from pdscore.training.report.verdict import FOUR_FIFTHS

_MAX_ARROWS = 8
_MAX_BARS = 20
_MAX_PERIOD_TICKS = 4
_RISK_COLORMAP = LinearSegmentedColormap.from_list("risk", ["#9dbbd8", "#ecd9c6", ORANGE])


def render_validation_page(report: ValidationReport, label: str | None = None) -> str:
    """Render `report` as a self-contained HTML document. `label` names an unsaved model."""
    anchors = {field["field"]: f"field-{index}" for index, field in enumerate(report["fields"], 1)}

    def render_link(name: str) -> Markup:
        """Return a link to the plot of the field `name`."""
        return Markup('<a href="#{}">{}</a>').format(anchors.get(name, "fields"), name)

    return render_template(
        "validation.html",
        **report,
        **load_script("calculator.js"),
        approval_percents=APPROVAL_PERCENTS,
        describe_inputs=describe_inputs,
        list_columns=_list_strategy_columns,
        min_band_rows=MIN_BAND_ROWS,
        label=label,
        subject="this model" if label else f"version {report['version']}",
        anchors=anchors,
        render_link=render_link,
        charts=sys.modules[__name__],
        build_field_plot=build_field_plot,
        min_group_rows=MIN_GROUP_ROWS,
        min_reference_fraction=MIN_REFERENCE_FRACTION,
        four_fifths=FOUR_FIFTHS,
        psi_limit=PSI_LIMIT,
        held_out=HELD_OUT,
        log=math.log,
        untested=NOT_INDEPENDENT.detail,
    )


def _list_strategy_columns(has_profit: bool, has_outcomes: bool) -> dict[str, str]:
    """Return the strategy table's headings by key, the most important first."""
    columns = (
        ("approval_rate", "Approval rate", True),
        ("cut_off", "Cut-off PD", True),
        ("expected_profit", "Expected profit", has_profit),
        ("default_rate", "Default rate of the approved", has_outcomes),
        ("realised_profit", "Realised profit", has_profit and has_outcomes),
        ("mean_pd", "Mean PD of the approved", True),
        ("points", "Cut-off points", True),
    )
    return {key: heading for key, heading, is_shown in columns if is_shown}


@as_image(HALF_WIDTH, "ROC curve")
def plot_roc(axes: Axes, ranking: ReportData) -> None:
    axes.plot(ranking["roc"]["false_positive_rate"], ranking["roc"]["recall"], label="Model")
    _draw_baseline(axes, (0, 1), (0, 1), "Chance")
    _set_percent_axes(axes, "Good loans declined", "Defaults declined (recall)", 1)
    axes.legend(loc="lower right")


@as_image(HALF_WIDTH, "Precision-recall curve")
def plot_precision_recall(axes: Axes, ranking: ReportData) -> None:
    axes.plot(ranking["pr"]["recall"], ranking["pr"]["precision"], label="Model")
    _draw_baseline(axes, (0, 1), [ranking["pr_baseline"]] * 2, "Chance: the default rate")
    _set_percent_axes(
        axes, "Defaults declined (recall)", "Defaults among the declined (precision)", 1
    )
    axes.legend(loc="best")


@as_image(HALF_WIDTH, "Observed default rates against mean PDs")
def plot_reliability(axes: Axes, bands: list[ReportData], pd: str) -> None:
    low, high = np.array([band["interval"] for band in bands]).T
    top = 1.08 * max(*high, *(band[key] for band in bands for key in ("mean_pd", "mean_pd_before")))
    mean_pds = [band[pd] for band in bands]
    # Square-root axes spread out the low PDs, where most loans are, and still show a rate of zero.
    for scale in (axes.set_xscale, axes.set_yscale):
        scale("function", functions=(lambda x: np.sqrt(np.abs(x)), np.square))
    _draw_baseline(axes, (0, top), (0, top), "Perfect calibration")
    axes.vlines(mean_pds, low, high, color=BLUE, linewidth=0.9)
    axes.plot(mean_pds, [band["observed_rate"] for band in bands], "o", color=BLUE)
    ticks = sorted({float(f"{top * (step / 5.5) ** 2:.1g}") for step in range(6)})
    axes.set(xticks=ticks, yticks=ticks)
    _set_percent_axes(axes, "Mean PD", "Observed default rate", top)
    axes.legend(loc="upper left")


@as_image(HALF_WIDTH, "The model's mean curve beside the observed one")
def plot_curve(axes: Axes, section: ReportData, key: str) -> None:
    model, observed = section[f"mean_{key}"], section[f"observed_{key}"]
    months, last_month = np.arange(len(model)), section["observed_months"]
    axes.plot(observed, color=ORANGE, drawstyle="steps-post", label="Observed (Aalen–Johansen)")
    axes.plot(months[: last_month + 1], model[: last_month + 1], color=BLUE, label="Model")
    if len(model) > last_month + 1:
        axes.plot(months[last_month:], model[last_month:], ":", color=BLUE, label="Extrapolated")
    if key == "pd":
        for horizon in section["horizons"]:
            axes.vlines(horizon["months"], *horizon["interval"], color=ORANGE, linewidth=0.9)
    axes.set(xlabel="Months on book", xlim=(0, None), ylim=(0, None))
    axes.yaxis.set_major_formatter(create_percent_formatter())
    axes.legend(loc="lower right")


@as_image(HALF_WIDTH, "Eigenvalues, largest first")
def plot_scree(axes: Axes, pca: ReportData) -> None:
    _draw_by_component(axes, pca["eigenvalues"], pca["kept"])
    axes.set(ylabel="Eigenvalue", ylim=(0, None))
    axes.legend(loc="upper right")


@as_image(HALF_WIDTH, "Cumulative shares of variance and of signal")
def plot_cumulative(axes: Axes, pca: ReportData) -> None:
    signal = np.cumsum(pca["signal_shares"])
    _draw_by_component(axes, np.cumsum(pca["variance_shares"]).tolist(), pca["kept"], "Variance")
    axes.plot(1 + np.arange(len(signal)), signal, ".-" if len(signal) < 40 else "-", label="Signal")
    axes.set(ylabel="Cumulative share", ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(create_percent_formatter())
    axes.legend(loc="lower right")


@as_image(HALF_WIDTH, "Validation log-loss against components kept")
def plot_validation_loss(axes: Axes, pca: ReportData) -> None:
    _draw_losses(axes, pca["validation"], "components", pca["kept"])


@as_image(HALF_WIDTH, "Each leading component's share of variance and of signal")
def plot_variance_and_signal(axes: Axes, pca: ReportData) -> None:
    for name, offset in (("variance", -0.2), ("signal", 0.2)):
        fractions = pca[f"{name}_shares"][:_MAX_BARS]
        axes.bar(1 + offset + np.arange(len(fractions)), fractions, 0.4, label=name.capitalize())
    axes.set(xlabel="Component", ylabel="Share")
    axes.xaxis.set_major_locator(MaxNLocator(10, integer=True))
    axes.yaxis.set_major_formatter(create_percent_formatter())
    axes.grid(False, axis="x")
    axes.legend(loc="best")


@as_image(FULL_WIDTH, "Training rows and fields on the first two components")
def plot_biplot(axes: Axes, pca: ReportData) -> None:
    x, y, rows, pd = (
        np.array([cell[key] for cell in pca["biplot"]])
        for key in ("first", "second", "rows", "mean_pd")
    )
    sizes = 5 + 90 * rows / rows.max()
    axes.scatter(x, y, sizes, pd, cmap=_RISK_COLORMAP, norm=PowerNorm(0.5), linewidths=0)
    x_limit, y_limit = 1.1 * np.abs(x).max(), 1.1 * np.abs(y).max()
    longest = sorted(pca["loadings"].items(), key=lambda item: -math.hypot(*item[1][:2]))[
        :_MAX_ARROWS
    ]
    tips = np.array([loadings[:2] for _, loadings in longest])
    tips *= 0.85 / np.abs(tips / (x_limit, y_limit)).max()
    # Stack labels in the margins, ordered by the y of their arrow tips, to avoid overlap.
    label_y = {-1: y_limit, 1: y_limit}
    for index in np.argsort(-tips[:, 1]):
        tip, side = tuple(tips[index]), 1 if tips[index, 0] >= 0 else -1
        label_y[side] = min(tip[1], label_y[side] - 0.13 * y_limit)
        axes.annotate("", tip, (0, 0), arrowprops={"arrowstyle": "->", "color": INK, "shrinkB": 0})
        axes.plot([tip[0], side * x_limit], [tip[1], label_y[side]], ":", color=GREY, linewidth=0.7)
        name, align = format_label(longest[index][0], 22), "left" if side > 0 else "right"
        axes.text(1.02 * side * x_limit, label_y[side], name, ha=align, va="center")
    left, right = (x_limit * (1.7 if label_y[side] < y_limit else 1.0) for side in (-1, 1))
    bottom = min(-y_limit, min(label_y.values()) - 0.1 * y_limit)
    axes.set(
        xlabel="Component 1", ylabel="Component 2", xlim=(-left, right), ylim=(bottom, y_limit)
    )
    axes.grid(False)


@as_image(HALF_WIDTH, "Validation log-loss against the number of fields")
def plot_loss_by_fields(axes: Axes, selection: ReportData) -> None:
    _draw_losses(axes, selection["losses"], "fields", selection["kept"])


@as_image(HALF_WIDTH, "Default rate among the approved, by approval rate")
def plot_risk_by_approval(axes: Axes, strategy: ReportData) -> None:
    _draw_by_approval(axes, strategy, {"mean_pd": "Mean PD", "default_rate": "Observed"})
    axes.set(ylabel="Default rate among the approved", ylim=(0, None))
    axes.yaxis.set_major_formatter(create_percent_formatter())


@as_image(HALF_WIDTH, "Profit per application, by approval rate")
def plot_profit_by_approval(axes: Axes, strategy: ReportData) -> None:
    _draw_by_approval(
        axes, strategy, {"expected_profit": "Expected", "realised_profit": "Realised"}
    )
    axes.axhline(0, color=GREY, linewidth=0.8)
    axes.set(ylabel="Profit per application")
    low, high = axes.get_ylim()
    ticks = [tick for tick in axes.get_yticks().tolist() if low <= tick <= high]
    axes.set_yticks(ticks, format_short_numbers([round(tick, 12) for tick in ticks]))


@as_image(HALF_WIDTH, "Default rate by vintage")
def plot_vintage_rates(axes: Axes, vintages: list[ReportData]) -> None:
    rates = np.array([vintage["default_rate"] for vintage in vintages])
    axes.plot(rates, ".-", clip_on=False)
    if immature := [index for index, vintage in enumerate(vintages) if vintage["immature"]]:
        axes.plot(immature, rates[immature], "o", label="Looks immature", clip_on=False)
        axes.legend(loc="lower left")
    axes.set(ylabel="Default rate", ylim=(0, 1.1 * rates.max() or 1))
    axes.yaxis.set_major_formatter(create_percent_formatter())
    _set_vintage_ticks(axes, vintages)


@as_image(HALF_WIDTH, "Loans by vintage")
def plot_vintage_loans(axes: Axes, vintages: list[ReportData]) -> None:
    loans, held_out, unresolved = (
        np.array([vintage[key] for vintage in vintages])
        for key in ("loans", "held_out", "unresolved")
    )
    series = {"Training": loans - held_out, "Held out": held_out, "No outcome": unresolved}
    edges, below = np.arange(len(loans) + 1) - 0.5, np.zeros(len(loans))
    for (name, counts), colour in zip(series.items(), (BLUE, ORANGE, GREY), strict=True):
        if counts.any():
            axes.stairs(below + counts, edges, baseline=below, fill=True, color=colour, label=name)
        below = below + counts
    axes.set(ylabel="Loans", ylim=(0, 1.2 * below.max()))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.legend(loc="upper left", ncols=3, columnspacing=1, handlelength=1)
    _set_vintage_ticks(axes, vintages)


def _set_vintage_ticks(axes: Axes, vintages: list[ReportData]) -> None:
    indices = range(0, len(vintages), math.ceil(len(vintages) / _MAX_PERIOD_TICKS))
    axes.set_xticks(indices, [format_label(vintages[index]["period"], 12) for index in indices])
    axes.set_xlim(-0.5, len(vintages) - 0.5)


def _draw_by_approval(axes: Axes, strategy: ReportData, lines: dict[str, str]) -> None:
    rows = [row for row in strategy["rows"] if row["cut_off"] is not None and row["approval_rate"]]
    for key, name in lines.items():
        if rows[0][key] is not None:
            axes.plot([r["approval_rate"] for r in rows], [r[key] for r in rows], ".-", label=name)
    for row in strategy["rows"]:
        if row["priced"]:
            _draw_marker(axes, row["approval_rate"], "Priced threshold")
    axes.set(xlabel="Approval rate", xlim=(0, 1.02))
    axes.xaxis.set_major_formatter(create_percent_formatter())
    axes.legend(loc="best")


def _draw_losses(axes: Axes, trials: list[ReportData], count_key: str, selected_count: int) -> None:
    counts, losses = ([trial[key] for trial in trials] for key in (count_key, "log_loss"))
    axes.plot(counts, losses, "o-" if len(counts) < 40 else "-")
    _mark_selected_count(axes, selected_count, count_key.capitalize())
    axes.set(ylabel="Validation log-loss")
    axes.ticklabel_format(axis="y", style="plain", useOffset=False)
    axes.legend(loc="best")


def _mark_selected_count(axes: Axes, selected_count: int, xlabel: str) -> None:
    _draw_marker(axes, selected_count, "Kept")
    axes.set(xlabel=xlabel, xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def _draw_marker(axes: Axes, x: float, name: str) -> None:
    axes.axvline(x, color=GREY, linestyle="--", linewidth=1, label=name)


def _draw_baseline(
    axes: Axes, x: tuple[float, float], y: list[float] | tuple[float, float], name: str
) -> None:
    axes.plot(x, y, "--", color=GREY, linewidth=1, label=name)


def _set_percent_axes(axes: Axes, xlabel: str, ylabel: str, top: float) -> None:
    axes.set(xlabel=xlabel, ylabel=ylabel, xlim=(0, top), ylim=(0, 1.01 * top))
    axes.xaxis.set_major_formatter(create_percent_formatter())
    axes.yaxis.set_major_formatter(create_percent_formatter())


def _draw_by_component(
    axes: Axes, values: list[float], selected_count: int, name: str | None = None
) -> None:
    axes.plot(1 + np.arange(len(values)), values, ".-" if len(values) < 40 else "-", label=name)
    _mark_selected_count(axes, selected_count, "Component")
