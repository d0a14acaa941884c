"""Options and helpers shared by the ledger commands."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pdscore.cli.output import print_message

if TYPE_CHECKING:
    from pdscore.service.ledger import Ledger

DEFAULT_LIST_LIMIT = 20

LedgerOption = Annotated[
    str | None,
    typer.Option(
        "--ledger",
        envvar="PDSCORE_LEDGER",
        metavar="URL",
        help="A SQLite file or a postgresql:// URL. By default, the file beside the store.",
    ),
]
CallerOption = Annotated[
    list[str] | None,
    typer.Option("--caller", metavar="NAME", help="Only this caller's decisions. Repeatable."),
]


def declare_date_option(help: str) -> Any:
    return typer.Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help=help)


SinceOption = Annotated[
    datetime | None, declare_date_option("Only decisions from this day on, in UTC.")
]


def open_ledger(url: str | None, store: str) -> "Ledger":
    from pdscore.service.ledger import Ledger, locate

    return Ledger(locate(url, store))


def print_omitted_count(count: int, hint: str = "--limit lists more") -> None:
    if count > 0:
        print_message(f"  and {count:,} more: {hint}.")
