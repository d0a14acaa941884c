"""Seeded random operations, through HTTP and the CLI, compared with an in-memory model."""

import json
import random
import uuid
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import date, timedelta

import polars as pl
import pytest
from typer.testing import CliRunner

from pdscore.cli.main import app
from pdscore.scoring.errors import SettingsError
from tests.lender import Clock
from tests.postgres import execute_sql
from tests.service.ledger.helpers import build_request
from tests.serving import open_client

OUTCOMES = ["not_taken", "performing", "repaid", "default"]
APPLICATION_IDS = [f"A-{index}" for index in range(5)]


@dataclass
class ModelDecision:
    application_id: str
    decided_on: date
    action: str
    last_activity: date
    reports: set = field(default_factory=set)
    """Tuples of date, correction number and outcome."""

    def compute_outcome(self):
        ranked = sorted(self.reports, key=lambda row: (*row[:2], OUTCOMES.index(row[2])))
        by_date = {day: outcome for day, _, outcome in ranked}
        for outcomes, select in ((OUTCOMES[3:], min), (OUTCOMES[1:], max), (OUTCOMES, max)):
            if days := [day for day, outcome in by_date.items() if outcome in outcomes]:
                return by_date[select(days)], select(days)
        return None, None


@dataclass
class Model:
    decisions: dict = field(default_factory=dict)
    sent_reports: list = field(default_factory=list)
    """Pairs of a decision id and a report that was sent for it."""

    def build_rows(self):
        return {id: (row.action, *row.compute_outcome()) for id, row in self.decisions.items()}

    def match_quotes(self, application_id, outcome):
        """Apply the documented rule to a report that is later than all quotes and reports."""
        quotes = {i: d for i, d in self.decisions.items() if d.application_id == application_id}
        states = {id: quote.compute_outcome()[0] for id, quote in quotes.items()}
        ids = [i for i in quotes if quotes[i].action == "approve" or states[i] in OUTCOMES[1:]]
        ids = ids or list(quotes)
        if outcome == "not_taken":
            preferences = [None], ["not_taken"]
        else:
            preferences = ["performing", "default"], ["repaid", None]
        matches = ([id for id in ids if states[id] in allowed] for allowed in preferences)
        return next(filter(None, matches), ids)


class Simulation:
    def __init__(self, seed, step_count, store, url, directory):
        self.step_count = step_count
        self.random, self.store, self.url = random.Random(seed), store, url
        self.directory, self.clock, self.model = directory, Clock(), Model()
        self.client = self.cursor = None
        self.warehouse = {}
        self.may_reject_cursor = False

    def run_command(self, *arguments):
        options = ["--store", self.store.path, "--ledger", self.url, "--json"]
        result = CliRunner().invoke(
            app, [*map(str, (*arguments, *options))], catch_exceptions=False
        )
        return json.loads(result.stdout)

    async def post_json(self, path, body):
        return (await self.client.post(path, json=body)).raise_for_status().json()

    async def run_session(self):
        operations = [self.add_quote] * 3 + [self.report_decisions, self.report_application] * 3
        operations += [self.add_override, self.resend_reports] * 2
        operations += [self.purge_decisions, self.update_warehouse]
        async with open_client(self.store, clock=self.clock, ledger=self.url) as self.client:
            for _ in range(self.step_count):
                self.clock.today += timedelta(3)
                await self.random.choice(operations if self.model.decisions else operations[:1])()
            await self.update_warehouse()

    async def add_quote(self):
        application_id, today = self.random.choice(APPLICATION_IDS), self.clock.today
        threshold, action = self.random.choice([(0, "decline"), (1, "approve"), (1, "approve")])
        body = build_request(application_id, pricing={"threshold": threshold})
        id = (await self.post_json("/v1/decisions", body))["id"]
        self.model.decisions[id] = ModelDecision(application_id, today, action, today)

    async def add_override(self):
        id, decision = self.random.choice(list(self.model.decisions.items()))
        decision.action = self.random.choice(["approve", "decline"])
        decision.last_activity = self.clock.today
        body = {"action": decision.action, "reason": str(self.clock.today), "by": "u-1"}
        for _ in range(2):
            await self.post_json(f"/v1/decisions/{id}/overrides", body)

    async def send_reports(self, reports):
        """Send `reports` in random order, by HTTP or as a file, and return the receipt."""
        reports = self.random.sample(reports, len(reports))
        if self.random.random() < 0.7:
            return await self.post_json("/v1/outcomes", {"outcomes": reports})
        pl.DataFrame(reports).write_csv(path := self.directory / "outcomes.csv")
        return self.run_command("outcomes", path)

    def record_report(self, id, report):
        decision, day = self.model.decisions[id], date.fromisoformat(report["date"])
        number = report["correction"] * report["correction_number"]
        decision.reports.add((day, number, report["outcome"]))
        decision.last_activity = max(decision.last_activity, day)
        self.model.sent_reports.append((id, report))

    def build_report(self, id, day, correction_number=0):
        return {
            "id": id,
            "outcome": self.random.choice(OUTCOMES),
            "date": str(day),
            "correction": correction_number > 0,
            "correction_number": correction_number or 1,
        }

    async def report_decisions(self):
        reports = []
        for id, decision in self.random.choices(list(self.model.decisions.items()), k=3):
            days = [decision.decided_on, *sorted(row[0] for row in decision.reports)]
            day = self.random.choice([*days, self.clock.today])
            reports.append(self.build_report(id, day, self.random.choice([0, 0, 1, 2])))
            self.record_report(id, reports[-1])
        receipt = await self.send_reports(reports)
        assert all("conflicts_with" in error for error in receipt["errors"])

    async def report_application(self):
        application_id = self.random.choice(list(self.model.decisions.values())).application_id
        report = self.build_report(application_id, self.clock.today)
        ids = self.model.match_quotes(application_id, report["outcome"])
        errors = (await self.send_reports([report]))["errors"]
        assert [error["decision_ids"] for error in errors] == ([ids] if len(ids) > 1 else [])
        if not errors:
            self.record_report(ids[0], report)

    async def resend_reports(self):
        reports = [report for id, report in self.model.sent_reports if id in self.model.decisions]
        if reports:
            receipt = await self.send_reports(self.random.choices(reports, k=8))
            assert (receipt["recorded"], receipt["corrected"]) == (0, 0)

    async def purge_decisions(self):
        decisions = self.model.decisions
        id, target = self.random.choice(list(decisions.items()))
        same_application = [
            i for i in decisions if decisions[i].application_id == target.application_id
        ]
        inactive = [i for i in decisions if decisions[i].last_activity < target.decided_on]
        option, value, purged_ids = self.random.choice(
            [
                ("--decision-id", id, [id]),
                ("--application-id", target.application_id, same_application),
                ("--before", target.decided_on, inactive),
            ]
        )
        assert self.run_command("purge", option, value)["decisions"] == len(purged_ids)
        for id in purged_ids:
            del decisions[id]

    def export_rows(self, warehouse, *options):
        """Apply an export to `warehouse`, and return its cursor."""
        path = self.directory / "decisions.parquet"
        cursor = self.run_command("decisions", "--output", path, *options)["cursor"]
        for row in pl.read_parquet(path).to_dicts():
            if row["purged_at"]:
                warehouse.pop(row["id"], None)
            else:
                warehouse[row["id"]] = row["final_action"], row["outcome"], row["outcome_date"]
        return cursor

    async def update_warehouse(self):
        snapshot = {}
        snapshot_cursor = self.export_rows(snapshot)
        assert snapshot == self.model.build_rows()
        options = ["--after", self.cursor, "--updates"] if self.cursor else []
        try:
            self.cursor = self.export_rows(self.warehouse, *options)
        except SettingsError as error:
            if not (self.may_reject_cursor and "Export everything again" in str(error)):
                raise
            self.warehouse, self.cursor = snapshot, snapshot_cursor
        self.may_reject_cursor = False
        assert self.warehouse == self.model.build_rows()

    def create_backup(self):
        if self.url.startswith("postgresql:"):
            server_url, database = self.url.rsplit("/", 1)
            name = f"backup_{uuid.uuid4().hex}"
            execute_sql(f"{server_url}/postgres", f"CREATE DATABASE {name} TEMPLATE {database}")
            return f"{server_url}/{name}", deepcopy(self.model)
        self.run_command("backup", "--output", path := self.directory / f"{uuid.uuid4()}.sqlite")
        return path, deepcopy(self.model)

    def restore_backup(self, location, model):
        if self.url.startswith("postgresql:"):
            self.url = location
        else:
            self.run_command("restore", location)
        self.model, self.may_reject_cursor = model, True


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("database", "seed", "step_count"),
    [("sqlite", 0, 5)]
    + [pytest.param("sqlite", seed, 25, marks=pytest.mark.system) for seed in range(8)]
    + [pytest.param("postgres", seed, 25, marks=pytest.mark.system) for seed in range(8, 10)],
)
async def test_warehouse_converges_to_the_ledger(
    database, seed, step_count, store, tmp_path, request
):
    url = str(tmp_path / "ledger.sqlite")
    if database == "postgres":
        url = request.getfixturevalue("postgres").create_database()
    simulation = Simulation(seed, step_count, store, url, tmp_path)
    await simulation.run_session()
    for _ in range(2):
        backup = simulation.create_backup()
        if simulation.random.random() < 0.75:  # Otherwise the restore loses nothing.
            await simulation.run_session()
        simulation.restore_backup(*backup)
        await simulation.run_session()
