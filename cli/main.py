"""The `pdscore` command."""

import gc
import sys
from importlib import import_module
from typing import Annotated

import typer

from pdscore.cli.output import print_json, print_message
from pdscore.scoring.errors import PDScoreError

_COMMANDS = (
    *("demo", "init", "train", "report", "score", "export"),
    *("store", "serve", "openapi", "check"),
    *("monitoring", "recalibrate", "decisions", "replay", "maintenance"),
)
"""Modules of `pdscore.cli`, in the order that `--help` lists them."""

app = typer.Typer(
    help="Calibrated probabilities of default, and priced decisions, from a lender's table.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name in _COMMANDS:
    app.add_typer(import_module(f"pdscore.cli.{name}").app)


def _print_release(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_message(f"pdscore {version('pdscore')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_release, help="Show pdscore's release.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # Imports and ledger pages allocate many objects but few cycles: default GC adds 20% run time.
    gc.set_threshold(200_000)
    try:
        app()
    except SystemExit as system_exit:
        # typer has already shown a usage error on stderr, and exits while handling it.
        if isinstance(usage_error := system_exit.__context__, typer.TyperException):
            _print_json_error(usage_error.format_message())
        raise
    except PDScoreError as error:
        _exit_with_error(str(error))
    except ModuleNotFoundError as error:  # As in the serving image, which has no training library.
        _exit_with_error(f"This command needs {error.name}, which is not installed.")
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _exit_with_error(message: str) -> None:
    print_message(f"Error: {message}", err=True)
    _print_json_error(message)
    sys.exit(1)


def _print_json_error(message: str) -> None:
    if "--json" in sys.argv:
        print_json({"error": message})
