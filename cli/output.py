"""Printing helpers shared by the commands."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import typer


def print_json(document: object) -> None:
    from pydantic_core import to_jsonable_python

    print(json.dumps(to_jsonable_python(document), indent=2, allow_nan=False))


def print_message(text: str, *, err: bool = False) -> None:
    """Print `text` with control characters escaped, since it may contain untrusted data."""
    escaped = "".join(
        char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text
    )
    typer.echo(escaped, err=err)


@contextmanager
def show_progress() -> Iterator[Callable[[str], None]]:
    """Yield a callback that reports a step on stderr: a spinner on a TTY, otherwise a line."""
    if not sys.stderr.isatty():
        yield lambda step: print_message(step, err=True)
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("") as status:
        yield lambda step: status.update(Text(step))
