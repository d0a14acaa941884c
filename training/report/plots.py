"""The shared plot style, and embedding of plots in HTML."""

import base64
import io
import unicodedata
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter

INK, BLUE, ORANGE, GREY = "#1f2933", "#24598f", "#c2601d", "#8a949e"
HALF_WIDTH, FULL_WIDTH = (3.7, 2.7), (7.6, 3.0)
"""Figure sizes in inches."""

_STYLE: Any = {
    # Emit text elements, so the browser picks a font for any script; do not parse `$x$` as math.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "svg.hashsalt": "pdscore",
    # Padding for browser fonts that are slightly wider than the font used for layout.
    "figure.constrained_layout.w_pad": 0.07,
    "figure.constrained_layout.h_pad": 0.05,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 8,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": GREY,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=[BLUE, ORANGE, GREY]),
    "grid.color": "#e8ebee",
    "grid.linewidth": 0.6,
    "legend.edgecolor": "none",
    "legend.framealpha": 1,
    "lines.linewidth": 1.5,
    "lines.markersize": 3.5,
    "xtick.color": "#56616c",
    "ytick.color": "#56616c",
    "xtick.major.pad": 6,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}

_P = ParamSpec("_P")


def as_image(
    size: tuple[float, float], description: str
) -> Callable[[Callable[Concatenate[Axes, _P], None]], Callable[_P, Markup]]:
    """Decorate a function that draws on axes, so that it returns an `<img>` element."""

    def decorate(draw: Callable[Concatenate[Axes, _P], None]) -> Callable[_P, Markup]:
        @wraps(draw)
        def render_image(*args: _P.args, **kwargs: _P.kwargs) -> Markup:
            svg = io.BytesIO()
            with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
                axes = Figure(size, layout="constrained").add_subplot()
                draw(axes, *args, **kwargs)
                axes.figure.canvas.print_figure(svg, format="svg", metadata={"Date": None})
            source = base64.b64encode(svg.getvalue()).decode()
            tag = Markup('<img class="plot" alt="{}" src="data:image/svg+xml;base64,{}">')
            return tag.format(description, source)

        return render_image

    return decorate


def format_label(text: str, max_width: int = 24) -> str:
    """Truncate `text` to `max_width`, replacing unprintable characters, which XML may forbid."""
    printable = "".join(c if c.isprintable() else " " for c in text)
    if estimate_text_width(printable) <= max_width:
        return printable
    # Names often differ only at their ends, so elide the middle.
    character_count = max(
        n for n in range(max_width) if estimate_text_width(_elide_middle(printable, n)) <= max_width
    )
    return _elide_middle(printable, character_count)


def estimate_text_width(text: str) -> float:
    """Estimate the width of `text` in digits. Capitals, M, W and East Asian glyphs are wider."""
    wide_count = sum(c in "MWmw" or unicodedata.east_asian_width(c) == "W" for c in text)
    return len(text) + 0.7 * wide_count + 0.3 * sum(c.isupper() for c in text)


def create_percent_formatter() -> FuncFormatter:
    """Return a tick formatter that shows fractions as percentages."""
    return FuncFormatter(lambda fraction, _: f"{100 * fraction:.4g}%")


def _elide_middle(text: str, count: int) -> str:
    return f"{text[: count - count // 3]}…{text[len(text) - count // 3 :]}"
