"""The pricing options of `score` and `report`, derived from the pricing classes."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import typer
from typer.core import TyperCommand
from typer.main import get_command


class PricingCommand(TyperCommand):
    """A command with an option for each pricing key. Read their values with `get_pricing`.

    The options are built on first use, so that `pdscore --help` does not import numpy.
    """

    @cached_property
    def _pricing_options(self) -> list[Any]:
        from pdscore.scoring.pricing import PRICING_KEYS

        return [_build_option(key, info.description) for key, info in PRICING_KEYS.items()]

    def get_params(self, ctx: Any) -> list[Any]:
        parameters, count = super().get_params(ctx), len(self.params)
        return [*parameters[:count], *self._pricing_options, *parameters[count:]]


def _build_option(key: str, description: str | None) -> Any:
    """Build the option for `key` via a stub command, since Typer needs a function signature."""

    def store_term(context: typer.Context, text: str | None) -> None:
        if text is not None:
            context.meta[key] = text
            with suppress(ValueError):
                context.meta[key] = float(text[:-1] + "e-2" if text.endswith("%") else text)

    flag = f"--{key.replace('_', '-')}"
    option = typer.Option(
        None, flag, metavar="NUMBER|COL", help=description, expose_value=False, callback=store_term
    )
    app = typer.Typer(add_completion=False)

    @app.command()
    def declare_option(term: str | None = option) -> None: ...

    (parameter,) = get_command(app).params
    parameter.name = key
    return parameter


def get_pricing(context: typer.Context) -> dict[str, float | str]:
    """Return the pricing options that were given, each a number or a column name."""
    from pdscore.scoring.pricing import PRICING_KEYS

    return {key: context.meta[key] for key in PRICING_KEYS if key in context.meta}
