"""`pdscore serve`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pdscore.cli.ledger import LedgerOption
from pdscore.cli.options import DEFAULT_STORE, StoreOption
from pdscore.cli.output import print_message

if TYPE_CHECKING:
    from pdscore.model_store import Version
    from pdscore.service.ledger import Location

app = typer.Typer()


def _declare_option(help: str, metavar: str | None = None, **limits: Any) -> Any:
    """Declare an option whose default, None, defers to the environment and `ServiceSettings`."""
    return typer.Option(help=help, metavar=metavar, show_default=False, **limits)


@app.command()
def serve(
    store: StoreOption = DEFAULT_STORE,
    version: Annotated[
        int | None, _declare_option("Serve this version alone, whatever is promoted.", "N", min=1)
    ] = None,
    host: Annotated[
        str | None, _declare_option("The address to listen on.  [default: 127.0.0.1]")
    ] = None,
    port: Annotated[
        int | None,
        _declare_option("0 takes any free port.  [default: 8000]", "P", min=0, max=65535),
    ] = None,
    workers: Annotated[
        int | None, _declare_option("Processes, up to one a core.  [default: 1]", "N", min=1)
    ] = None,
    ledger: LedgerOption = None,
    api_keys_file: Annotated[
        Path | None, _declare_option("API keys, one a line. Changes need no restart.", "FILE")
    ] = None,
    behind_gateway: Annotated[
        bool | None,
        typer.Option(
            "--behind-gateway",
            help="Allow any --host without API keys, because a gateway checks every caller.",
        ),
    ] = None,
    access_log: Annotated[
        bool | None, _declare_option("Log a line for each request.  [default: access-log]")
    ] = None,
    request_timeout: Annotated[
        float | None, _declare_option("The time to send one request.  [default: 30]", "SECONDS")
    ] = None,
) -> None:
    """Serve PDs and decisions over HTTP.

    Each option can also be set by a variable: PDSCORE_PORT for --port, and so on. API keys are
    read from PDSCORE_API_KEYS, as caller:secret pairs separated by commas, or from a file.
    """
    options = {name: value for name, value in locals().items() if value is not None}

    from pdscore.service import server
    from pdscore.service.settings import ServiceSettings

    server.serve(ServiceSettings(**options), _print_startup)


def serve_demo(store: str, port: int, temporary_directory: str) -> None:
    """Serve `store` on loopback regardless of PDSCORE_HOST, and print example requests."""
    import json
    import shlex

    from pdscore.service import server
    from pdscore.service.settings import ServiceSettings

    # A bucket store has no local directory from which to derive the ledger path.
    ledger = str(Path(temporary_directory, "ledger.sqlite")) if "://" in store else None
    settings = ServiceSettings(
        store=store, version=None, host="127.0.0.1", port=port, workers=1, ledger=ledger
    )

    def print_instructions(url: str, version: "Version", ledger: "Location") -> None:
        _print_startup(url, version, ledger)
        pricing = {"cost_false_negative": 10_000, "cost_false_positive": 500}
        headers = "-H 'Content-Type: application/json'"
        if settings.api_keys or settings.api_keys_file:
            headers += " -H 'Authorization: Bearer YOUR_SECRET'"
        for description, route, keys in (
            ("From another terminal, ask for a decision", "decisions", {"pricing": pricing}),
            ("Or ask for the PD in every month of the loan", "score", {"term_structure": True}),
        ):
            body = json.dumps({"features": version.cases[0].features, **keys})
            print_message(f"\n{description}:\n")
            print_message(f"curl {url}/v1/{route} {headers} -d {shlex.quote(body)}")
        print_message("\nPress Ctrl+C to stop.")

    server.serve(settings, print_instructions)


def _print_startup(url: str, version: "Version", ledger: "Location") -> None:
    print_message(f"Serving version {version.number} at {url} (try it at {url}/docs)")
    print_message(f"Decisions are stored in {ledger}")
