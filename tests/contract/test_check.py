"""`pdscore check`, as a lender's CI runs it."""

import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from pdscore.cli.client import check_deployment, read_spec
from pdscore.model_store import Store
from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.fields import NumberField
from pdscore.service.openapi import build_spec
from tests.contract.changes import add_fields
from tests.contract.programs import ROOT
from tests.models import build_artifact, build_small_model
from tests.monthly_models import build_monthly_model, build_term_structure
from tests.serving import run_server

KEY = "a-secret-of-the-tests"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Version 1 is served. Version 2 has slightly different PDs; version 3, different fields."""
    store = Store(tmp_path_factory.mktemp("check") / "models")
    age = NumberField(name="age", training_range=(18, 90))
    others = build_small_model(baseline=-3.000001), add_fields(*build_small_model().fields[1:], age)
    for model in (build_small_model(), *others):
        store.save(build_artifact(model))
    return store


@pytest.fixture(scope="module")
def server(models):
    with run_server(models, keys={"ci": KEY, "prometheus": "scraper-secret metrics"}) as server:
        yield server


def run_check(*arguments, key=KEY):
    command = [sys.executable, "-m", "pdscore.cli", "check", *map(str, arguments)]
    environment = os.environ | {"PDSCORE_API_KEY": key}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert key not in result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


def write_spec(version, directory, openapi="3.1.0"):
    (directory / "spec.json").write_text(json.dumps(build_spec(version, openapi)))
    return directory / "spec.json"


def test_matching_deployment_passes(server, models, tmp_path):
    result = run_check(
        server.url, "--spec", write_spec(models.load(), tmp_path, "3.0.3"), "--store", models.path
    )
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "Passed.")
    assert "all 32 reference cases match" in result.stdout


@pytest.mark.system
def test_canary_does_not_affect_champion_check(models, tmp_path):
    store = Store(shutil.copytree(models.path, tmp_path / "models"))
    store.start_canary(2, 1.0)
    with run_server(store, keys={"ci": KEY}) as server:
        champion = run_check(server.url, "--store", store.path)
        other = run_check(server.url, "--store", store.path, "--version", 2)
    assert "all 32 reference cases match" in champion.stdout
    assert (champion.returncode, other.returncode) == (0, 1)


@pytest.mark.system
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_spec_pinned_by_earlier_release_passes(tmp_path, release):
    """The spec is the one that `release` wrote for its frozen store."""
    shutil.copytree(ROOT / f"tests/frozen/{release}/models", tmp_path / "models")
    pinned = ROOT / f"tests/contract/openapi-{release}.json"
    with run_server(tmp_path / "models", keys={"ci": KEY}) as server:
        result = run_check(server.url, "--spec", pinned, "--store", tmp_path / "models")
        live = server.client.get("/openapi.json").json()
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "Passed."), result.stdout
    old = json.loads(pinned.read_text())
    assert old["components"]["schemas"].keys() <= live["components"]["schemas"].keys()
    for path, operations in old["paths"].items():
        for method, operation in operations.items():
            live_operation = live["paths"][path][method]
            assert (live_operation["operationId"], live_operation["tags"]) == (
                operation["operationId"],
                operation["tags"],
            )


@pytest.mark.system
def test_horizon_and_curves_are_checked(tmp_path):
    store = Store(tmp_path / "models")
    served, other_horizon, other_curves = (
        store.save(build_artifact(build_monthly_model(**changes)))
        for changes in ({}, {"horizon_months": 24}, {"seed": 1})
    )
    with run_server(store) as server:
        assert check_deployment(server.url, build_spec(served), served).passed
        assert check_deployment(server.url, build_spec(other_horizon)).breaking == [
            "the horizon of pd changes from 24 months to 12 months"
        ]
        assert "cumulative_pd[0]" in check_deployment(server.url, None, other_curves).changed[0]


def test_lost_term_structure_fails_the_check(server, tmp_path):
    structure = build_term_structure(None)
    model = build_small_model(horizon_months=12, term_structure=structure)
    pinned = build_spec(Store(tmp_path / "models").save(build_artifact(model)))
    breaking = check_deployment(server.url, pinned, key=KEY).breaking
    assert "the term structure is lost, so requests with term_structure get 422" in breaking


def test_missing_spec_is_reported_as_not_compared(server):
    result = run_check(server.url)
    assert (result.returncode, "not compared: give --spec" in result.stdout) == (0, True)


def test_empty_store_option_is_rejected(server):
    result = run_check(server.url, "--store", "")
    assert (result.returncode, "--store is empty" in result.stderr) == (1, True)


def test_changed_fields_are_named(server, models, tmp_path):
    result = run_check(server.url, "--spec", write_spec(models.load(3), tmp_path))
    assert result.returncode == 1
    assert "income is a new field" in result.stdout
    assert "age is no longer a field" in result.stdout


@pytest.mark.system
def test_changed_pd_fails_only_with_store(server, models):
    result = run_check(server.url, "--store", models.path, "--version", 2, "--json")
    findings = json.loads(result.stdout)
    assert (result.returncode, findings["breaking"], len(findings["changed"])) == (1, [], 32)
    assert f"instead of {models.load(2).cases[0].pd:.10g}" in findings["changed"][0]
    assert check_deployment(server.url, build_spec(models.load(2)), key=KEY).passed


@pytest.mark.parametrize(
    "pinned_source",
    [
        "spec",
        pytest.param("spec without codes", marks=pytest.mark.system),
        pytest.param("version", marks=pytest.mark.system),
    ],
)
def test_swapped_reason_codes_fail(tmp_path, pinned_source):
    store = Store(tmp_path / "models")
    first, second, *others = store.save(build_artifact()).model.fields
    codes = store.load().model.reason_codes
    swapped = (
        first.model_copy(update={"reason_code": codes[second.name]}),
        second.model_copy(update={"reason_code": codes[first.name]}),
    )
    store.save(build_artifact(build_small_model(fields=(*swapped, *others))))
    store.promote(2, allow_breaking=True)
    spec = build_spec(store.load(1))
    if pinned_source == "spec without codes":
        del spec["info"]["x-reason-codes"]
    (spec_path := tmp_path / "spec.json").write_text(json.dumps(spec))
    options = {
        "spec": ["--spec", spec_path],
        "spec without codes": ["--spec", spec_path, "--store", store.path],
        "version": ["--store", store.path, "--version", 1],
    }
    with run_server(store, keys={"ci": KEY}) as server:
        result = run_check(server.url, *options[pinned_source])
    assert result.returncode == 1
    assert f"the reason code of {first.name} changes from {codes[first.name]}" in result.stdout


@pytest.mark.system
def test_check_writes_nothing_to_ledger(models, tmp_path):
    def dump_ledger():
        with closing(sqlite3.connect(tmp_path / "ledger")) as database:
            return list(database.iterdump())

    with run_server(models, "--ledger", tmp_path / "ledger") as server:
        before = dump_ledger()
        assert check_deployment(server.url, build_spec(models.load()), models.load()).passed
        findings = check_deployment(server.url, build_spec(models.load(3)), models.load(3))
    assert "case 1 is refused: income is absent" in findings.changed[0]
    assert dump_ledger() == before


@pytest.mark.parametrize(
    ("key", "cause"),
    [("wrong-secret", "401"), pytest.param("two\nlines", "ASCII", marks=pytest.mark.system)],
)
def test_invalid_key_is_explained_and_not_printed(server, models, key, cause):
    result = run_check(server.url, "--store", models.path, key=key)
    assert (result.returncode, cause in result.stderr) == (1, True)


def test_missing_score_scope_is_not_a_breaking_change(server, models):
    with pytest.raises(SettingsError, match="needs the `score` scope"):
        check_deployment(server.url, build_spec(models.load()), key="scraper-secret")


def test_invalid_url_is_explained(server, models):
    spec = build_spec(models.load())
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        closed = f"http://127.0.0.1:{reserved.getsockname()[1]}"
    causes = {
        server.url.removeprefix("http://"): "must start with http",
        f"{server.url}/v1/score": "404 Not Found. Give the service's own URL",
        closed: "Cannot reach the service",
    }
    for url, cause in causes.items():
        with pytest.raises(SettingsError, match=cause):
            check_deployment(url, spec, key=KEY)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("openapi: 3.1.0", "not JSON"),
        ("[]", "not a spec that pdscore wrote"),
        ('{"openapi": "3.1.0", "paths": {}}', "not a spec that pdscore wrote"),
        (None, "names no model's fields"),
    ],
)
def test_untyped_or_malformed_spec_is_rejected(text, cause, tmp_path):
    (tmp_path / "spec.json").write_text(text or json.dumps(build_spec()))
    with pytest.raises(DataError, match=cause):
        read_spec(tmp_path / "spec.json")


@contextmanager
def run_stub_service(spec, status, body):
    """Serve `spec` for any GET under /pd/, and `body` with `status` for any POST."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_json(200, spec)

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_json(status, body)

        def send_json(self, code, document):
            self.send_response_only(code if self.path.startswith("/pd/") else 404)
            self.end_headers()
            self.wfile.write(json.dumps(document).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/pd"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("status", "body", "difference"),
    [
        (502, {}, "the example `plain` gets 502"),
        (200, {"model": {}}, "response.score is absent"),
        (200, {"score": {"pd": "0.1"}}, "response.score.pd is string instead of number"),
    ],
)
def test_service_violating_its_spec_fails(models, status, body, difference):
    spec = build_spec(models.load())
    with run_stub_service(spec, status, body) as url:
        assert f"{difference} (POST /v1/score)" in check_deployment(url, spec).breaking


def test_non_pdscore_service_is_detected(models):
    with (
        run_stub_service("Welcome", 200, {}) as url,
        pytest.raises(SettingsError, match="not a pdscore"),
    ):
        check_deployment(url, build_spec(models.load()))
