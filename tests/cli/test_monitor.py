import asyncio
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from pdscore.cli.main import app
from pdscore.model_store import Store
from pdscore.scoring.errors import SettingsError
from pdscore.scoring.fields import NumberField
from pdscore.scoring.model import Curve
from pdscore.service.ledger import locate
from tests.lender import Lender, build_calibrated_artifact, generate_applicants, simulate_outcomes
from tests.models import APPLICATION, build_artifact, build_small_model
from tests.serving import open_client
from tests.training.report.browser import DESKTOP, PHONE, PRINT, find_layout_problems


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "models")
    store.save(build_calibrated_artifact())
    return store


@pytest.fixture
def lender(store):
    lender = Lender(store, locate(None, store.location))
    with lender.ledger:
        lender.ledger.create()
        yield lender


@pytest.fixture
def run(store):
    def run(*arguments, exit_code=0):
        argv = ["monitor", *map(str, arguments), "--store", store.location]
        result = CliRunner().invoke(app, argv, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run


def decide(store, features):
    async def post():
        async with open_client(store) as client:
            batch = [{"features": row, "pricing": {"threshold": 0.1}} for row in features]
            (await client.post("/v1/decisions/batch", json={"applications": batch})).json()

    asyncio.run(post())


def test_alarm_exits_with_3_in_every_format(run, lender, tmp_path):
    assert "No verdict" in run()
    lender.lend(generate_applicants(2000, lender.random), truth=lambda pd: 2 * pd)
    lender.wait(12)
    [alarm] = run("--json", exit_code=3)["alarms"]
    text = run("--output", page := tmp_path / "monitoring.html", exit_code=3)
    assert f"Act now\n  Version 1 (champion), 2024-01: {alarm['message']}" in text
    assert alarm["message"].partition(". To")[0] in page.read_text()
    with pytest.raises(SettingsError, match="The limits are significance"):
        run("--limit", "ratio=3")


def test_output_shows_caution_custom_limit_and_filter(run, lender, tmp_path):
    lender.lend(generate_applicants(2000, lender.random), truth=lambda pd: 2 * pd)
    lender.wait(12)
    options = ["--limit", "default_ratio=3", "--since", "2024-01-02", "--caller", "local"]
    text = run(*options, "--output", page := tmp_path / "monitoring.html")
    for output in (text, page.read_text()):
        header = output.partition("Risk is understated beyond chance")[0]
        assert "but no alarm" in header
        assert "Only decisions made since 2024-01-01 for local are counted." in header
    assert "default_ratio=3" in text
    assert "3 times the mean PD" in page.read_text()
    assert 'class="verdict caution"' in page.read_text()


def test_page_says_when_nothing_drifted_and_drift_alarm_has_advice(run, lender, tmp_path):
    def render_header(exit_code):
        run("--output", page := tmp_path / "monitoring.html", exit_code=exit_code)
        return page.read_text().partition("<nav>")[0]

    def decide_month(income_factor):
        applicants = generate_applicants(2000, lender.random)
        applicants[0] *= income_factor
        lender.decide(applicants)
        lender.wait(1)

    assert "Nothing" not in render_header(0)
    decide_month(1)
    assert "Nothing drifted" in render_header(0)
    decide_month(0.3)
    assert "Nothing" not in (header := render_header(3))
    assert "Ask the callers whether its unit, source or definition changed." in header
    decide_month(1)
    assert "Nothing is drifting now" in render_header(3)


@pytest.mark.parametrize(("factor", "mark", "other_mark"), [(2, "▲", "▼"), (0.3, "▼", "▲")])
def test_page_marks_grades_outside_their_intervals(run, lender, tmp_path, factor, mark, other_mark):
    lender.lend(generate_applicants(4000, lender.random), truth=lambda pd: factor * pd)
    lender.wait(12)
    run("--output", page := tmp_path / "monitoring.html", exit_code=3 * (factor > 1))
    table = page.read_text().partition("Grades, in all")[2].partition("</table>")[0]
    assert table.count(mark) >= 2
    assert other_mark not in table


def test_unevaluated_decisions_exit_with_1(run, lender, store):
    lender.decide(generate_applicants(3, lender.random))
    store.promote(store.save(build_calibrated_artifact(seed=1)).number)
    assert run("--json")["left_out"] == 0
    shutil.rmtree(store.path / "1")
    assert run("--json", exit_code=1)["left_out"] == 3
    assert "Cautions\n  The ledger: 3 decisions are left out." in run(exit_code=1)


def test_page_never_replaces_other_file_type(run, lender, tmp_path):
    (loans := tmp_path / "loans.html").write_text("id,bad\n")
    with pytest.raises(SettingsError):
        run("--output", loans)
    assert loans.read_text() == "id,bad\n"


def test_field_name_is_escaped_in_page(run, store, tmp_path):
    name = "<script>$x$"
    field = NumberField(name=name, training_range=(0, 9))
    curve = Curve(field=name, knots=(0, 9), values=(0, 1))
    model = build_small_model(fields=(field,), curves=(curve,), pairs=(), bands=())
    store.promote(store.save(build_artifact(model)).number, allow_breaking=True)
    decide(store, [{name: None}] * 100)
    run("--output", page := tmp_path / "monitoring.html", exit_code=3)
    assert "&lt;script&gt;$x$ is missing in 100.0%" in page.read_text()
    assert "<script" not in page.read_text()


@pytest.mark.system
def test_http_monitoring_is_limited_to_key_grants(store):
    keys = "web:web-secret-0123456789,broker:broker-secret-0123456789,"
    keys += "risk:risk-secret-0123456789 monitoring grant=broker"

    async def fetch_reports():
        async with open_client(store, api_keys=keys) as client:

            def build_headers(name):
                return {"Authorization": f"Bearer {name}-secret-0123456789"}

            for features in (APPLICATION, APPLICATION | {"income": None}):
                body = {"features": features, "pricing": {"threshold": 0.1}}
                await client.post("/v1/decisions", json=body, headers=build_headers("broker"))
            responses = [
                await client.get("/v1/monitoring", headers=build_headers(n))
                for n in ("web", "risk")
            ]
            return [response.raise_for_status().json() for response in responses]

    web, risk = asyncio.run(fetch_reports())
    assert (web["versions"], web["filter"]["callers"]) == ([], ["web"])
    [period] = risk["versions"][0]["periods"]
    assert (period["applications"], period["refused"], period["mean_pd"]) == (1, 1, None)


@pytest.mark.system
def test_monitoring_subprocess_does_not_rerun_main_script(store, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, sys\n"
        "from fastapi.testclient import TestClient\n"
        "from pdscore.service import create_app\n"
        "os.environ['PDSCORE_STORE'] = sys.argv[1]\n"
        "with TestClient(create_app(), 'http://localhost', client=('127.0.0.1', 1)) as client:\n"
        "    print('answered', client.get('/v1/monitoring').json()['verdict'])\n"
    )
    result = subprocess.run(
        [sys.executable, script, store.location], capture_output=True, text=True
    )
    assert (result.stdout + result.stderr).count("answered no_verdict") == 1, result.stderr
    assert "Traceback" not in result.stderr


def simulate_history(lender):
    """Simulate two years with a constant shift, drift, more defaults, overrides and a canary."""
    store, random, champion = lender.store, lender.random, lender.version
    canary = store.save(build_calibrated_artifact(seed=1))
    store.start_canary(canary.number, 0.2)
    for month in range(24):
        encoded = generate_applicants(1500, random)
        encoded[3, ::3] = 2
        encoded[0] *= 0.6 if month >= 21 else 1
        encoded[2, : 400 * (month == 15)] = np.nan
        ids, pds = lender.decide(encoded[:, : 1200 if month >= 22 else None], 0.1)
        overridden = np.flatnonzero(pds > 0.1)[:8]
        lender.override(ids[overridden], "approve")
        approved = np.r_[np.flatnonzero(pds <= 0.1), overridden]
        true_pd = pds[approved] * (1 + (month >= 10))
        lender.unreported += simulate_outcomes(
            ids[approved].tolist(), true_pd, lender.clock.today, random
        )
        if month >= 22:
            lender.version = canary
            lender.decide(encoded[:, 1200:], 0.1)
            lender.version = champion
        lender.wait(1)


@pytest.mark.system
def test_page_layout_fits_desktop_phone_and_print(run, lender, store, tmp_path):
    simulate_history(lender)
    decide(store, [APPLICATION | {"home": "boat"}] * 3)
    run("--output", page := tmp_path / "monitoring.html", exit_code=3)
    for heading in ("Act now", "Cautions", "Earlier alarms", "Champion and canary", "by override"):
        assert heading in page.read_text()
    assert [find_layout_problems(page, width) for width in (DESKTOP, PHONE, PRINT)] == [[], [], []]
