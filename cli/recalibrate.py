"""`pdscore recalibrate`."""

from datetime import date, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pdscore.cli.ledger import LedgerOption, SinceOption, open_ledger
from pdscore.cli.options import DEFAULT_STORE, JsonOption, StoreOption, VersionOption
from pdscore.cli.output import print_json, print_message, show_progress
from pdscore.cli.reading import (
    AsOfOption,
    BadOption,
    DefaultDateOption,
    GoodOption,
    Reading,
    TargetOverrideOption,
    WeightOverrideOption,
    add_reading_flags,
    add_setting_flags,
    declare_column_option,
)
from pdscore.scoring.errors import SettingsError
from pdscore.training.io.names import format_count

if TYPE_CHECKING:
    from pdscore.model_store import Artifact, Store, Version
    from pdscore.service.ledger import Ledger
    from pdscore.training.recalibration.approvals import ApprovalChange

app = typer.Typer()

_REPLAY_WINDOW = timedelta(days=30)
_MIN_APPROVAL_SAMPLE = 100
"""With fewer applications, an approval rate's 95% interval can exceed ±10 percentage points."""


@app.command()
@add_reading_flags
@add_setting_flags("duration", "end_date", "prepaid")
def recalibrate(
    data: Annotated[
        Path | None,
        typer.Argument(metavar="DATA", help="Later loans with outcomes. By default, the ledger's."),
    ] = None,
    *,
    level_only: Annotated[
        bool, typer.Option("--level-only", help="Refit the intercept, and keep the slope.")
    ] = False,
    base_rate: Annotated[
        float | None, typer.Option(metavar="R", help="A long-run default rate to shift PDs to.")
    ] = None,
    version: VersionOption = None,
    store: StoreOption = DEFAULT_STORE,
    ledger: LedgerOption = None,
    since: SinceOption = None,
    target: TargetOverrideOption = None,
    bad: BadOption = None,
    good: GoodOption = None,
    weight: WeightOverrideOption = None,
    date_column: Annotated[
        str | None, declare_column_option("DATA's dates, if not as in training.", "--date")
    ] = None,
    as_of: AsOfOption = None,
    default_date: DefaultDateOption = None,
    one_loan_a_row: Annotated[
        bool,
        typer.Option("--one-loan-a-row", help="Go on if DATA seems to hold weights or copies."),
    ] = False,
    json: JsonOption = False,
    settings: dict[str, Any],
    reading: Reading,
) -> None:
    """Refit the champion's level and slope to later loans, and save the result as a new version."""
    from pdscore.cli.summary import build_summary_document
    from pdscore.model_store import Store
    from pdscore.training.recalibration.approvals import compare_approval_rates
    from pdscore.training.recalibration.dataset import RecalibrationDataset, select_ledger_loans
    from pdscore.training.recalibration.fit import fit_recalibration
    from pdscore.training.settings import load_evaluation_settings

    if data and since:
        raise SettingsError("--since filters the ledger's loans and cannot be used with DATA.")
    overrides: dict[str, object] = {"target": target, "weight": weight, "date": date_column}
    overrides |= {"as_of": as_of, "default_date": default_date, **settings}
    if bad or good:
        overrides |= {"bad": bad or (), "good": good or ()}
    data_options = overrides | {"one_loan_a_row": one_loan_a_row}
    if not data and (flags := [name for name, value in data_options.items() if value]):
        raise SettingsError(f"--{flags[0].replace('_', '-')} requires DATA.")
    model_store = Store(store)
    parent = model_store.load(version)
    with show_progress() as report_step:
        report_step("Reading the loans")
        if data:
            data_settings = load_evaluation_settings(
                parent.provenance.settings, reading=reading, **overrides
            )
            dataset = RecalibrationDataset.from_file(
                data, parent, data_settings, one_loan_a_row=one_loan_a_row
            )
        else:
            from pdscore.service.monitoring.findings import Query
            from pdscore.service.monitoring.ledger_loans import read_ledger_loans

            query = Query(since=since and since.date())
            with_durations = bool(parent.model.term_structure and not base_rate)
            with open_ledger(ledger, store) as connection:
                loans = read_ledger_loans(
                    connection, model_store, parent, query, with_durations=with_durations
                )
            dataset = select_ledger_loans(parent, loans, all_periods=bool(since or base_rate))
        report_step("Recalibrating")
        artifact = fit_recalibration(parent, dataset, level_only=level_only, base_rate=base_rate)
        saved = model_store.save(artifact)
        report_step("Comparing approval rates")
        if data:
            approvals = compare_approval_rates(parent, saved, dataset)
        else:
            with open_ledger(ledger, store) as connection:
                approvals = _compare_ledger_approvals(
                    connection, model_store, saved, loans.last_decision - _REPLAY_WINDOW
                )
    if json:
        document = build_summary_document(artifact, saved, model_store.champion())
        assert isinstance(document, dict)
        recalibrated = {"recalibration": artifact.provenance.recalibration, "approvals": approvals}
        print_json(document | recalibrated)
    else:
        print_message(_format_summary(artifact, saved, model_store.champion(), approvals))


def _compare_ledger_approvals(
    ledger: "Ledger", store: "Store", child: "Version", since: date
) -> list["ApprovalChange"]:
    from pdscore.service.ledger.replay import replay_with_version

    result = replay_with_version(ledger, store, child.number, since=since)
    before, after = result.recorded.approval_rate, result.challenger.approval_rate
    if before is None or after is None:
        return []
    return [{"threshold": None, "applications": result.compared, "before": before, "after": after}]


def _format_summary(
    artifact: "Artifact", saved: "Version", champion: int | None, approvals: list["ApprovalChange"]
) -> str:
    from pdscore.cli.summary import build_evaluation_sections, format_sections

    recalibration, split = artifact.provenance.recalibration, artifact.provenance.split
    assert recalibration
    sections = {
        "Parent": [f"version {recalibration.parent}, whose fields, shapes and ranking are kept"],
        "Loans": [
            f"{split.training_rows:,} for fitting, with {split.training_defaults:,} defaults",
            f"{split.held_out_rows:,} held out, with {split.held_out_defaults:,} defaults",
        ],
        "Log-odds": [f"{recalibration.slope:.3f} × the parent's, {recalibration.intercept:+.3f}"],
        "Approvals": _describe_approvals(approvals),
    }
    return format_sections({**sections, **build_evaluation_sections(artifact)}, saved, champion)


def _describe_approvals(approvals: list["ApprovalChange"]) -> list[str]:
    if not approvals:
        return ["no application can be compared"]
    lines = [_format_approval_change(change) for change in approvals]
    if (count := approvals[0]["applications"]) < _MIN_APPROVAL_SAMPLE:
        lines.append(f"With only {format_count(count, 'application')}, these rates are unreliable.")
    return lines


def _format_approval_change(change: "ApprovalChange") -> str:
    rates = f"the approval rate goes from {change['before']:.1%} to {change['after']:.1%}"
    if change["threshold"] is None:
        decisions = format_count(change["applications"], "decision")
        recent = f"the ledger's last {_REPLAY_WINDOW.days} days ({decisions})"
        return f"on {recent}, each at its own pricing, {rates}"
    return f"at a PD threshold of {change['threshold']:.0%}, {rates}"
