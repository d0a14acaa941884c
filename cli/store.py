"""The model store commands: `versions`, `promote`, `canary` and `rollback`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from pdscore.cli.options import (
    DEFAULT_STORE,
    AllowBreakingOption,
    ForceOption,
    JsonOption,
    StoreOption,
)
from pdscore.cli.output import print_json, print_message
from pdscore.scoring.errors import SettingsError, StoreError

if TYPE_CHECKING:
    from pdscore.model_store import Deployment, Store
    from pdscore.model_store.history import Change

app = typer.Typer()


@app.command()
def versions(store: StoreOption = DEFAULT_STORE, json: JsonOption = False) -> None:
    """List the versions, and every change of champion or canary."""
    from pdscore.model_store import Deployment, Store

    model_store = Store(store)
    history = model_store.history()
    deployment = Deployment.apply_changes(history)
    rows = [_describe_version(model_store, deployment, number) for number in model_store.versions()]
    if json:
        canary = deployment.canary and {"version": deployment.canary, "share": deployment.share}
        roles = {"champion": deployment.champion, "canary": canary}
        print_json({**roles, "versions": rows, "history": history})
    elif not rows:
        print_message(f"{store} holds no model. Run `pdscore train`, or give --store.")
    else:
        print_message(f"{'Version':18}{'Trained':27}{'Fields':8}{'AUC':8}{'Checks':8}SHA-256")
        lines = [_format_version(row, deployment.share) for row in rows]
        print_message("\n".join([*lines, "", *map(_format_change, history)]))


@app.command()
def promote(
    version: Annotated[int, typer.Argument(metavar="N", help="The version.")],
    force: ForceOption = None,
    allow_breaking: AllowBreakingOption = False,
    store: StoreOption = DEFAULT_STORE,
    json: JsonOption = False,
) -> None:
    """Make a version the champion, and end any canary. Running services follow within seconds."""
    from pdscore.model_store import Store

    model_store = Store(store)
    _print_change(
        model_store.promote(version, force=force, allow_breaking=allow_breaking), model_store, json
    )


@app.command()
def canary(
    version: Annotated[int | None, typer.Argument(metavar="N", help="The version.")] = None,
    share: Annotated[
        float | None,
        typer.Option(metavar="S", help="The share of applications that it scores, from 0 to 1."),
    ] = None,
    stop: Annotated[bool, typer.Option("--stop", help="End the canary.")] = False,
    force: ForceOption = None,
    allow_breaking: AllowBreakingOption = False,
    store: StoreOption = DEFAULT_STORE,
    json: JsonOption = False,
) -> None:
    """Route a share of applications to a version other than the champion.

    A share of 0 is a shadow: the version serves no request, but its fields are accepted and stored,
    so that `pdscore replay --version N` can compare it with the champion.
    """
    from pdscore.model_store import Store

    model_store = Store(store)
    if stop and share is None:
        if version is not None and version != model_store.read_deployment().canary:
            raise SettingsError(f"Version {version} is not the canary. See `pdscore versions`.")
        change = model_store.stop_canary()
    elif not stop and version is not None and share is not None:
        change = model_store.start_canary(
            version, share, force=force, allow_breaking=allow_breaking
        )
    else:
        raise SettingsError("Pass either N and --share, as in `canary 2 --share 0.1`, or --stop.")
    _print_change(change, model_store, json)


@app.command()
def rollback(store: StoreOption = DEFAULT_STORE, json: JsonOption = False) -> None:
    """End the canary if there is one, and otherwise return to the previous champion."""
    from pdscore.model_store import Store

    model_store = Store(store)
    _print_change(model_store.rollback(), model_store, json)


def _print_change(change: "Change", store: "Store", json: bool) -> None:
    """Print the champion and canary after `promote`, `rollback` or `canary`."""
    for difference in change.breaking:
        print_message(f"Warning: callers may now break, since {difference}.", err=True)
    champion = store.champion()
    if json:
        print_json({"champion": champion, "change": change})
        return
    if change.action == "stop_canary":
        print_message(f"Version {change.version} is no longer the canary.")
    elif change.share:
        print_message(
            f"Version {change.version} is the canary, for {change.share * 100:g}% of applications."
        )
    elif change.action == "canary":
        print_message(
            f"Version {change.version} is a shadow: its fields are stored, but it scores nothing."
        )
    print_message(f"Version {champion} is the champion.")


def _describe_version(store: "Store", deployment: "Deployment", number: int) -> dict[str, Any]:
    row = {
        "version": number,
        "champion": number == deployment.champion,
        "canary": number == deployment.canary,
    }
    try:
        version = store.load(number)
    except StoreError as error:
        return {**row, "error": str(error)}
    return {
        **row,
        "sha256": version.sha256,
        "trained_at": version.provenance.trained_at,
        "fields": len(version.model.fields),
        "metrics": version.metrics,
    }


def _format_version(row: dict[str, Any], canary_fraction: float) -> str:
    role = (
        "champion"
        if row["champion"]
        else f"canary {canary_fraction * 100:g}%"
        if row["canary"]
        else ""
    )
    name = f"{row['version']} {role}"
    if "error" in row:
        return f"{name:18}{row['error']}"
    checks = "passed" if all(check.passed for check in row["metrics"].checks) else "FAILED"
    cells = f"{row['fields']:<8}{row['metrics'].auc:<8.4f}{checks:8}"
    return f"{name:18}{row['trained_at']:27}{cells}{row['sha256'][:12]}"


def _format_change(change: "Change") -> str:
    version = f"version {change.version}"
    action = {
        "promote": f"promoted {version}",
        "rollback": f"rolled back to {version}",
        "canary": f"made {version} the canary for {(change.share or 0) * 100:g}% of applications",
        "stop_canary": f"stopped the canary, {version}",
    }[change.action]
    reason = f": {change.reason}" if change.reason else ""
    forced = " despite failed checks" if change.failed_checks else ""
    return f"{change.at}  {change.by} {action}{forced}{reason}"
