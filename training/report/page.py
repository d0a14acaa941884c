"""Renders templates into self-contained HTML pages, with autoescaping."""

import base64
import hashlib
import math
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup


def render_template(template: str, **values: Any) -> str:
    """Render `template` from `templates/`, with `values` as its context."""
    return _get_environment().get_template(template).render(values)


def load_script(name: str) -> dict[str, str]:
    """Return the template values `script`, from `templates/`, and `script_hash`, for the CSP."""
    source = (files("pdscore.training.report") / "templates" / name).read_text("utf-8")
    digest = hashlib.sha256(source.encode()).digest()
    return {"script": Markup(source), "script_hash": base64.b64encode(digest).decode()}


def format_amount(number: float) -> str:
    """Format `number` to about three significant digits, with no exponent in [1e-4, 1e15)."""
    if not 1e-4 <= abs(number) < 1e15:
        return f"{number:z.3g}"
    decimals = max(0, 2 - math.floor(math.log10(abs(number)))) if number % 1 else 0
    return f"{number:,.{decimals}f}"


def format_short_numbers(numbers: Sequence[float]) -> list[str]:
    """Return labels such as 1.25bn, with enough digits (at least 3) to keep `numbers` distinct."""

    def abbreviate(number: float, digits: int) -> str:
        rounded = float(f"{number:.{digits}g}")
        unabbreviated = f"{rounded:z,.15g}"
        for size, unit in ((1e12, "tn"), (1e9, "bn"), (1e6, "m"), (1e3, "k")):
            if max(size, 1e4) <= abs(rounded) < 1e15:
                return min(unabbreviated, f"{rounded / size:.15g}{unit}", key=len)
        return unabbreviated

    for digits in range(3, 18):
        labels = [abbreviate(number, digits) for number in numbers]
        if len(set(labels)) == len(set(numbers)):
            break
    return labels


def _make_null_safe(formatter: Callable[..., str]) -> Callable[..., str]:
    return lambda value, *options: "–" if value is None else formatter(value, *options)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("pdscore.training.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "integer": _make_null_safe(lambda number: f"{number:,.0f}"),
        "fixed": _make_null_safe(
            lambda number, digits=3: f"{number:z,.{digits}f}".replace("-", "−")
        ),
        "signed": _make_null_safe(
            lambda number, digits=0: f"{number:+z,.{digits}f}".replace("-", "−")
        ),
        "percent": _make_null_safe(lambda fraction, digits=1: f"{fraction:.{digits}%}"),
        "amount": _make_null_safe(
            lambda number: format_amount(number).replace("-", "−", number < 0)
        ),
        "p_value": _make_null_safe(
            lambda p: "<\N{NO-BREAK SPACE}0.001" if p < 0.001 else f"{p:.3f}"
        ),
    }
    return environment
