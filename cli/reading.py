"""Options of the commands that read a table: column roles and parsing."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pdscore.training.options import OPTIONS, Option

if TYPE_CHECKING:
    from pdscore.training.io.options import ReadOptions

Reading = dict[str, Any]
"""The reading flags that were given, under the names of `ReadOptions`."""


def declare_column_option(help: str, *names: str) -> Any:
    return typer.Option(*names, metavar="COL", help=help)


def _build_option(name: str, option: Option) -> Any:
    flag = f"--{name.replace('_', '-')}"
    return typer.Option(flag, metavar=option.metavar, help=option.format_help())


Data = Annotated[
    Path, typer.Argument(metavar="DATA", help="A CSV, Parquet, xlsx, JSON Lines or SAS file.")
]
TargetOverrideOption = Annotated[
    str | None, declare_column_option("DATA's outcome, if not as in training.")
]
WeightOverrideOption = Annotated[
    str | None, declare_column_option("DATA's weights, if not as in training.")
]
BadOption = Annotated[list[str] | None, _build_option("bad", OPTIONS["bad"])]
GoodOption = Annotated[list[str] | None, _build_option("good", OPTIONS["good"])]
AsOfOption = Annotated[str | None, _build_option("as_of", OPTIONS["as_of"])]
DefaultDateOption = Annotated[str | None, _build_option("default_date", OPTIONS["default_date"])]

_Flags = dict[str, Option]
_Command = Callable[..., None]

_READING: _Flags = {
    "encoding": Option(str, "NAME", "The text's encoding, such as cp1252.  [default: utf-8]"),
    "separator": Option(str, "CHAR", "The cell delimiter: a character, tab or space."),
    "header_row": Option(int, "N", "The row that holds the column names, from 1."),
    "sheet": Option(str, "NAME", "The workbook's sheet."),
    "decimal": Option(str, ".|,", "The mark before decimals."),
    "percent": Option(str, "points|fraction", "Whether 50% is 50 or 0.5."),
    "missing": Option(list[str], "WORD", "A word that means missing in any column. Repeatable."),
    "date_format": Option(str, "FORMAT", "How dates are written, such as %d/%m/%Y."),
}


def add_reading_flags(command: _Command) -> _Command:
    """Replace a command's keyword-only `reading: Reading` parameter with the flags."""
    return _add_flags(command, "reading", _READING)


def add_setting_flags(*names: str) -> Callable[[_Command], _Command]:
    """Replace a command's keyword-only `settings` parameter with the flags `names` of `OPTIONS`."""
    flags = {name: OPTIONS[name] for name in names}
    return lambda command: _add_flags(command, "settings", flags)


def _add_flags(command: _Command, parameter: str, flags: _Flags) -> _Command:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in flags}
        group = {name: value for name, value in values.items() if value not in (None, [])}
        command(**arguments, **{parameter: group})

    command_parameters = [
        p for p in inspect.signature(command).parameters.values() if p.name != parameter
    ]
    parameters = command_parameters + [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[option.value_type | None, _build_option(name, option)],
        )
        for name, option in flags.items()
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run


def build_read_options(reading: Reading) -> "ReadOptions":
    from pdscore.training.settings import load_reading

    return load_reading(reading)
