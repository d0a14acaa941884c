"""A simulated lender with a fake clock, whose borrowers' true PDs are known."""

from dataclasses import replace
from datetime import UTC, date, datetime, timedelta

import numpy as np

from pdscore.model_store.evidence import Evidence
from pdscore.scoring.outcomes import Report, Reports
from pdscore.scoring.reference import describe_population
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.target import add_months
from pdscore.service.ledger import Entry, Ledger, decisions, generate_ids
from pdscore.service.ledger.decisions import Write
from pdscore.service.ledger.outcomes import record_outcomes
from pdscore.service.ledger.overrides import Override, record_override
from pdscore.service.monitoring.findings import Query
from pdscore.service.monitoring.monitor import monitor
from pdscore.training.data.dataset import Outcomes
from pdscore.training.data.synthetic import DATE, ID, TARGET
from pdscore.training.evaluation.metrics import ScoredLoans, compute_performance
from tests.models import build_artifact, build_small_model

START = date(2024, 1, 15)
THRESHOLD = 0.12
SCORER = Scorer(build_small_model())


def add_calendar_months(day, months):
    return add_months(np.array([day], "M8[D]"), months).item()


class Clock:
    def __init__(self, today=START):
        self.today = today

    def __call__(self):
        return datetime(*self.today.timetuple()[:3], 12, tzinfo=UTC).timestamp()


def generate_applicants(count, random):
    """Generate a coded sample for which `build_small_model` gives the true PD."""
    months_employed = np.where(random.random(count) < 0.1, np.nan, random.integers(0, 120, count))
    return np.array(
        [
            random.uniform(1e4, 1.5e5, count),
            random.integers(0, 3, count),
            months_employed,
            random.choice([-9, -7, 0, 0, 0, 1, 2, 5], count),
            random.integers(0, 4, count),
        ]
    )


def build_calibrated_artifact(horizon=12, seed=0):
    """Build an artifact of `build_small_model`, with `generate_applicants` as its reference."""
    random = np.random.default_rng(seed)
    coded = generate_applicants(20_000, random)
    scores = SCORER.score(coded)
    scored = ScoredLoans.from_scores(scores, Outcomes(random.random(20_000) < scores.pd))
    artifact = build_artifact()
    return replace(
        artifact,
        reference=describe_population(SCORER.model.fields, coded, scores.pd),
        evidence=Evidence(performance=compute_performance(scored, SCORER.model.scale)),
        provenance=artifact.provenance.model_copy(update={"horizon_months": horizon}),
    )


def simulate_outcomes(ids, true_pd, today, random):
    """Return the final report, within 12 months, of each loan originated `today`."""
    defaults = (random.random(len(ids)) < true_pd).tolist()
    days, end = random.integers(90, 365, len(ids)).tolist(), add_calendar_months(today, 12)
    return [
        Report(id, "default", today + timedelta(day))
        if is_default
        else Report(id, "performing", end)
        for id, is_default, day in zip(ids, defaults, days, strict=True)
    ]


async def lend_over_http(client, dataset, factor, today, random):
    """Decide a synthetic `dataset` and simulate outcomes at `factor` times its true PDs."""
    rows = dataset.frame.drop(ID, DATE, TARGET).to_dicts()
    batch = [{"features": row, "pricing": {"threshold": THRESHOLD}} for row in rows]
    response = await client.post("/v1/decisions/batch", json={"applications": batch})
    results = response.raise_for_status().json()["results"]
    is_approved = np.array([result["decision"]["action"] == "approve" for result in results])
    ids = np.array([result["id"] for result in results])[is_approved].tolist()
    return simulate_outcomes(ids, factor * dataset.true_pd[is_approved], today, random)


async def post_outcomes(client, reports):
    outcomes = [report._asdict() | {"date": str(report.date)} for report in reports]
    receipt = await client.post("/v1/outcomes", json={"outcomes": outcomes})
    assert receipt.raise_for_status().json()["recorded"] == len(reports)


class Lender:
    """Writes directly to the ledger, which is much faster than calling the service."""

    def __init__(self, store, location, seed=0):
        self.store, self.version = store, store.load()
        self.clock = Clock()
        self.ledger = Ledger(location, self.clock, create=True)
        self.random = np.random.default_rng(seed)
        self.unreported = []

    def decide(self, coded, threshold=1.0, application_ids=None, caller="local"):
        """Record decisions for `coded`, and return their ids and PDs."""
        pds, ids = self.version.scorer.score(coded).pd, generate_ids(coded.shape[1])
        model = self.version.number, self.version.sha256
        entries = [
            Entry(id, caller, name, *model, pd, int(pd <= threshold), "{}", "{}", x.tobytes())
            for id, name, pd, x in zip(
                ids, application_ids or [None] * len(ids), pds.tolist(), coded.T, strict=True
            )
        ]
        assert decisions.commit(self.ledger, [Write(entries)], {}) == [None]
        return np.array(ids), pds

    def lend(self, coded, threshold=1.0, truth=lambda pd: pd):
        ids, pds = self.decide(coded, threshold)
        is_approved = pds <= threshold
        self.unreported += simulate_outcomes(
            ids[is_approved].tolist(), truth(pds)[is_approved], self.clock.today, self.random
        )

    def override(self, ids, action):
        for id in ids.tolist():
            record_override(
                self.ledger, id, Override(action, "seen payslips", "desk"), caller="local"
            )

    def wait(self, months):
        """Advance the clock by `months`, and report the outcomes that are due."""
        today = self.clock.today = add_calendar_months(self.clock.today, months)
        self.report([report for report in self.unreported if report.date <= today])
        self.unreported = [report for report in self.unreported if report.date > today]

    def report(self, reports):
        assert not record_outcomes(self.ledger, "servicing", Reports.from_rows(reports))["errors"]

    def run_monitor(self, **query):
        return monitor(self.ledger, self.store, Query(**query))
