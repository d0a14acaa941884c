"""`pdscore openapi`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from pdscore.cli.options import DEFAULT_STORE, StoreOption, VersionOption

app = typer.Typer()


@app.command()
def openapi(
    store: StoreOption = DEFAULT_STORE,
    version: VersionOption = None,
    generic: Annotated[
        bool, typer.Option("--generic", help="Name no model's fields. Needs no store.")
    ] = False,
    openapi: Annotated[
        Literal["3.1.0", "3.0.3"], typer.Option(help="Some generators need 3.0.3.")
    ] = "3.1.0",
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a file instead of printing.")
    ] = None,
    _: Annotated[bool, typer.Option("--json", hidden=True)] = False,
) -> None:
    """Print the OpenAPI spec, typed to a model's fields, as JSON."""
    import json

    from pdscore.model_store import Store
    from pdscore.model_store.outputs import OPENAPI_SPEC, open_output_path
    from pdscore.service.openapi import build_spec

    if generic:
        spec = build_spec(None, openapi)
    else:
        model_store = Store(store)
        deployed = model_store.load_deployed_models(model_store.read_deployment())
        spec = build_spec(model_store.load(version), openapi, deployed=deployed)
    text = json.dumps(spec, indent=2)
    if output:
        with open_output_path(output, OPENAPI_SPEC) as temporary_path:
            temporary_path.write_text(f"{text}\n", "utf-8")
    else:
        print(text)
