"""Write loans of `benchmarks.known_hazards` to a ledger, with their requests and reports."""

import json
from datetime import date

import numpy as np

from pdscore.scoring.outcomes import Report, Reports
from pdscore.service.ledger import Entry, Ledger, Write, decisions, generate_ids, locate
from pdscore.service.ledger.outcomes import record_outcomes
from pdscore.service.monitoring.findings import Query
from pdscore.service.monitoring.monitor import monitor
from tests.lender import Clock, add_calendar_months

FIRST_DAY = date(2020, 1, 15)
_OUTCOMES = {"default": "default", "prepaid": "repaid", "matured": "repaid", "open": "performing"}


class SimulatedLedger:
    def __init__(self, store):
        self.version, self.clock = store.load(), Clock(FIRST_DAY)
        self.store = store
        self.location = locate(None, store.location)

    def decide(self, requests, month, approved=True, application_id=None):
        """Record a decision for each dict of features in `requests`, and return the ids."""
        self.clock.today, version = add_calendar_months(FIRST_DAY, month), self.version
        ids, entries = generate_ids(len(requests)), []
        for id, features in zip(ids, requests, strict=True):
            coded = np.array([x.encode(features.get(x.name)) for x in version.model.fields])
            stored = json.dumps({"features": features}), "{}", coded.tobytes()
            model = version.number, version.sha256
            pd = float(version.scorer.score(coded[:, None]).pd[0])
            entries.append(Entry(id, "local", application_id, *model, pd, int(approved), *stored))
        with Ledger(self.location, self.clock, create=True) as ledger:
            assert decisions.commit(ledger, [Write(entries)], {}) == [None]
        return ids

    def report(self, ids, outcomes, months):
        reports = [
            Report(id, outcome, add_calendar_months(FIRST_DAY, month))
            for id, outcome, month in zip(ids, outcomes, months, strict=True)
        ]
        with Ledger(self.location) as ledger:
            assert not record_outcomes(ledger, "servicing", Reports.from_rows(reports))["errors"]

    def run_monitor(self, month):
        self.clock.today = add_calendar_months(FIRST_DAY, month)
        with Ledger(self.location, self.clock) as ledger:
            return monitor(ledger, self.store, Query())

    def lend(self, loans, month, age, performing_age=None):
        """Book `loans` in `month`, and report them at `age`; open ones at `performing_age`."""
        ids = self.decide(loans.drop("status", "months").to_dicts(), month)
        is_open = ((loans["months"] > age) | (loans["status"] == "open")).to_numpy()
        outcomes = np.where(is_open, "performing", loans["status"].replace(_OUTCOMES).to_list())
        ages = np.where(is_open, performing_age or age, loans["months"])
        self.report(ids, outcomes.tolist(), (month + ages).tolist())
        return ids
