"""Options shared by the commands."""

from typing import Annotated

import typer

DEFAULT_STORE = "models"

StoreOption = Annotated[
    str,
    typer.Option(
        "--store",
        envvar="PDSCORE_STORE",
        metavar="DIR|URL",
        help="The model's store: a directory, or s3://bucket/prefix.",
    ),
]
VersionOption = Annotated[
    int | None,
    typer.Option("--version", min=1, metavar="N", help="A version instead of the champion."),
]
ForceOption = Annotated[
    str | None,
    typer.Option("--force", metavar="REASON", help="Why it may be used despite a failed check."),
]
AllowBreakingOption = Annotated[
    bool, typer.Option("--allow-breaking", help="Even if it may break callers that work today.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
