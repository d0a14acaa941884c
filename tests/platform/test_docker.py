"""The Dockerfile and the compose file, with their commands run as local processes."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from pdscore.model_store import Store
from pdscore.service.ledger import Ledger, locate
from pdscore.training.data.synthetic import DATE, ID, TARGET, synthetic_book
from tests.models import generate_applications
from tests.postgres import PASSWORD, find_free_port, start_postgres
from tests.service.ledger.helpers import build_request, read_column
from tests.serving import run_server, wait_until

ROOT = Path(__file__).parents[2]
KEY = "k" * 32
SECRETS = {"POSTGRES_PASSWORD": PASSWORD, "PDSCORE_API_KEYS": f"web:{KEY}"}


def run_compose_config(secrets):
    command = ["docker-compose", "--env-file", os.devnull, "--profile", "train", "config"]
    environment = {"PATH": os.environ["PATH"], **secrets}
    return subprocess.run(
        [*command, "--format", "json"], cwd=ROOT, env=environment, capture_output=True, text=True
    )


@contextmanager
def run_proxy(directory, replicas):
    """Run nginx with the shipped configuration, changing only the addresses."""
    port, site_config = find_free_port(), (ROOT / "nginx.conf").read_text()
    site_config = site_config.replace("listen 8080", f"listen 127.0.0.1:{port}")
    for name, server in replicas.items():
        site_config = site_config.replace(f"{name}:8000", server.url.removeprefix("http://"))
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    main_config = (
        f"daemon off; pid nginx.pid; error_log stderr; events {{}} http {{ {paths} {site_config} }}"
    )
    (directory / "nginx.conf").write_text(main_config)
    url, transport = f"http://127.0.0.1:{port}", httpx.HTTPTransport(retries=8)
    headers = {"Authorization": f"Bearer {KEY}"}
    command = ["nginx", "-e", "stderr", "-p", directory, "-c", "nginx.conf"]
    with (
        (directory / "nginx.log").open("ab") as log_file,
        subprocess.Popen(command, stderr=log_file) as process,
        httpx.Client(base_url=url, headers=headers, transport=transport, timeout=90) as client,
    ):
        try:
            yield client
        finally:
            process.terminate()


def run_health_check(server):
    command = json.loads(re.search(r"CMD (\[\"python.*)", (ROOT / "Dockerfile").read_text())[1])
    port = {"PDSCORE_PORT": server.url.rpartition(":")[2]}
    return subprocess.run([sys.executable, *command[1:]], env=port, capture_output=True).returncode


def test_build_context_includes_packages_and_no_data():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = set(project["tool"]["setuptools"]["package-dir"].values())
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    included = {rule[1:] for rule in rules[rules.index("*") :] if rule.startswith("!")}
    assert included == packages | {
        "pyproject.toml",
        "constraints.txt",
        project["project"]["readme"],
    }


def test_serving_image_has_only_declared_dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    declared = [
        *project["project"]["dependencies"],
        *extras["postgres"],
        *extras["s3"],
        *extras["otel"],
    ]
    names = {re.match(r"[\w\[\]-]+", requirement)[0] for requirement in declared}
    assert set(project["dependency-groups"]["serving"]) < names


@pytest.mark.system
def test_serving_image_works_without_training_libraries(store, tmp_path):
    source, tools, target = (tmp_path / name for name in ("source", "tools", "pdscore"))
    source.mkdir()
    for name in re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    subprocess.run([sys.executable, "-m", "venv", tools], check=True)
    variables = os.environ | {"PATH": f"{tools}/bin:{os.environ['PATH']}"}
    stages = (ROOT / "Dockerfile").read_text().partition("FROM source AS build-full")[0]
    for command in re.findall(r"(?m)^RUN (.*)", stages.replace("\\\n", "")):
        command = command.replace("/opt/pdscore", str(target))
        subprocess.run(command, shell=True, cwd=source, env=variables, check=True)
    installed = {path.name for path in target.glob("lib/*/site-packages/*")}
    assert not installed & {"sklearn", "joblib", "polars", "matplotlib"}

    program = [target / "bin" / "pdscore"]
    with run_server(store, "--workers", 2, program=program, cwd=tmp_path) as server:
        batch = {"applications": [build_request(None, row) for row in generate_applications(300)]}
        server.client.post("/v1/decisions/batch", json=batch).raise_for_status()
        for path in ("/v1/monitoring", "/v1/model", "/openapi.json", "/docs", "/metrics"):
            server.client.get(path).raise_for_status()
    for arguments, statuses in (
        (["monitor", "--json"], (0, 3)),
        (["replay"], (0,)),
        (["versions"], (0,)),
    ):
        result = subprocess.run(
            [*program, *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode in statuses, result.stderr
    result = subprocess.run([*program, "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)


@pytest.mark.system
@pytest.mark.parametrize("absent", SECRETS)
def test_compose_secrets_have_no_defaults(absent):
    result = run_compose_config({name: value for name, value in SECRETS.items() if name != absent})
    assert result.returncode
    assert absent in result.stderr


@pytest.mark.system
def test_proxy_logs_upstream_failure_without_url(tmp_path):
    stopped_replica = SimpleNamespace(url=f"http://127.0.0.1:{find_free_port()}")
    with run_proxy(tmp_path, dict.fromkeys(("replica-1", "replica-2"), stopped_replica)) as client:
        assert client.get("/v1/decisions?application_id=private-id").status_code == 503
    log_text = (tmp_path / "nginx.log").read_text()
    assert "private-id" not in log_text
    assert json.loads(log_text)["event"] == "upstream_failed"


@pytest.mark.system
def test_compose_topology_works_as_local_processes(tmp_path):
    services = json.loads(run_compose_config(SECRETS).stdout)["services"]
    published = [port for service in services.values() for port in service.get("ports", ())]
    assert [(port["host_ip"], port["target"]) for port in published] == [("127.0.0.1", 8080)]
    assert services["replica-1"] == services["replica-2"]
    assert services["replica-1"]["command"] == ["serve"]

    store, frame = Store(tmp_path / "models"), synthetic_book(4000).frame
    frame.write_csv(tmp_path / "loans.csv")
    (tmp_path / "pdscore.toml").write_text(f'target = "{TARGET}"\nid = "{ID}"\ndate = "{DATE}"')
    job = [argument.replace("/data", str(tmp_path)) for argument in services["train"]["command"]]
    environment = os.environ | {"PDSCORE_STORE": str(store.path)}
    subprocess.run([sys.executable, "-m", "pdscore.cli", *job], env=environment, check=True)
    features = frame.select(store.load().scorer.names).row(0, named=True)

    with start_postgres() as postgres:
        url, settings = postgres.create_database(), services["replica-1"]["environment"]
        address = url.rpartition("@")[2]
        settings["PDSCORE_LEDGER"] = re.sub("database:.*", address, settings["PDSCORE_LEDGER"])
        with (
            run_server(store, env=settings) as first_replica,
            run_server(store, env=settings) as second_replica,
            run_proxy(
                tmp_path, {"replica-1": first_replica, "replica-2": second_replica}
            ) as client,
        ):

            def decide(key):
                headers = {"Idempotency-Key": key}
                return client.post(
                    "/v1/decisions", json=build_request(None, features), headers=headers
                )

            first, retry = decide("same"), decide("same")
            assert retry.content == first.raise_for_status().content
            for server in (first_replica, second_replica):
                wait_until(lambda server=server: "/v1/decisions" in server.output.read_text())
            batch = {"applications": [build_request(None, features)] * 5000}
            client.post("/v1/decisions/batch", json=batch).raise_for_status()
            assert client.get("/v1/model", headers={"Authorization": ""}).status_code == 401

            first_replica.kill()
            assert (run_health_check(first_replica), run_health_check(second_replica)) == (1, 0)
            assert [decide(f"key-{number}").status_code for number in range(10)] == [200] * 10
            second_replica.kill()
            assert decide("late").json()["status"] == 503
        with Ledger(locate(url, store.path)) as ledger:
            assert len(read_column(ledger)) == 1 + 5000 + 10
