"""`pdscore check`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pdscore.cli.options import JsonOption, VersionOption
from pdscore.cli.output import print_json, print_message
from pdscore.scoring.errors import SettingsError

if TYPE_CHECKING:
    from pdscore.cli.client import Findings

app = typer.Typer()


@app.command()
def check(
    url: Annotated[str, typer.Argument(metavar="URL", help="The service's address.")],
    spec: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The typed spec that callers were written for."),
    ] = None,
    store: Annotated[
        str | None,
        typer.Option(metavar="DIR|URL", help="Also expect the PDs of this store's champion."),
    ] = None,
    version: VersionOption = None,
    key: Annotated[
        str | None,
        typer.Option(envvar="PDSCORE_API_KEY", metavar="SECRET", help="An API key's secret."),
    ] = None,
    json: JsonOption = False,
) -> None:
    """Test a running service against a pinned spec and a version's scores.

    Exits with 1 on a breaking difference or a changed score. Nothing is written to the ledger.
    Without --spec, the spec is that of the version in --store.
    """
    from pdscore.cli.client import check_deployment, read_spec
    from pdscore.cli.client.reason_codes import add_reason_codes, get_reason_codes
    from pdscore.model_store import Store

    if store == "":  # An unset variable in a CI script must not disable the PD comparison.
        raise SettingsError("--store is empty.")
    if version and not store:
        raise SettingsError("--version needs --store.")
    expected_version = Store(store).load(version) if store else None
    pinned_spec = read_spec(spec) if spec else None
    if pinned_spec and store:
        add_reason_codes(pinned_spec, Store(store))
    if pinned_spec and not get_reason_codes(pinned_spec):
        print_message(
            f"Warning: {spec} lists no reason codes to compare. Pin the spec again.", err=True
        )
    if expected_version and not pinned_spec:
        from pdscore.service.openapi import build_spec

        pinned_spec = build_spec(expected_version)
    findings = check_deployment(url, pinned_spec, expected_version, key)
    if json:
        print_json(findings)
    else:
        print_message("\n".join(_format_findings(findings)))
    raise typer.Exit(0 if findings.passed else 1)


def _format_findings(findings: "Findings") -> list[str]:
    model, breaking, changed = findings.model, findings.breaking, findings.changed
    lines = [f"Serving  version {model['version']} ({model['sha256'][:12]})"]
    if breaking:
        lines += [
            "Spec     breaking differences:",
            *(f"  - {difference}" for difference in breaking),
        ]
    elif not findings.routes:
        lines.append("Spec     not compared: give --spec FILE. The service's own examples work")
    else:
        counts = f"{findings.routes} routes compared, {findings.examples} examples sent"
        lines.append(f"Spec     no breaking difference ({counts})")
    if changed:
        lines.append(
            f"PDs      differences from the version and its {findings.cases} reference cases:"
        )
        lines += [f"  - {difference}" for difference in changed]
    elif findings.cases:
        lines.append(f"PDs      all {findings.cases} reference cases match")
    return [*lines, "Passed." if findings.passed else "Failed."]
