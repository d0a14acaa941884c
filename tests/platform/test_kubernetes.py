"""Validate the manifests against the Kubernetes schemas and the service, without a cluster."""

import base64
import re
import shutil

import kubernetes_validate
import pytest

from tests.platform.manifests import BASE, build_manifests, get_service_container
from tests.serving import run_cli, run_server

pytestmark = pytest.mark.system

RELEASES = ("1.30", "1.37")


@pytest.fixture
def overlay(tmp_path):
    """Build the overlay shown in docs/reference/deployment.md."""
    page = (BASE.parent / "docs" / "reference" / "deployment.md").read_text()
    shutil.copytree(BASE, tmp_path / "kubernetes")
    (directory := tmp_path / "production").mkdir()
    (directory / "kustomization.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", page)[1])
    (directory / "secrets.env").write_text("PDSCORE_LEDGER=postgresql://made-up\n")
    (directory / "api-keys").write_text("web:made-up\n")
    return build_manifests(directory)


def get_resource(resources, kind):
    [match] = (resource for resource in resources if resource["kind"] == kind)
    return match


@pytest.mark.parametrize("release", RELEASES)
def test_base_and_documented_overlay_match_schemas(overlay, release):
    for resource in [*build_manifests(), *overlay]:
        assert kubernetes_validate.validate(resource, release, strict=True) == release
    invalid_deployment = get_resource(overlay, "Deployment")
    invalid_deployment["spec"]["template"]["spec"]["containers"][0]["readynessProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(invalid_deployment, release, strict=True)


def test_overlay_references_resolve(overlay):
    service = get_resource(overlay, "Deployment")["spec"]["template"]
    monitor = get_resource(overlay, "CronJob")["spec"]["jobTemplate"]["spec"]["template"]
    for selector in (
        get_resource(overlay, "Service")["spec"]["selector"],
        get_resource(overlay, "PodDisruptionBudget")["spec"]["selector"]["matchLabels"],
    ):
        matches = [
            selector.items() <= pod["metadata"]["labels"].items() for pod in (service, monitor)
        ]
        assert matches == [True, False]

    data = {
        (resource["kind"], resource["metadata"]["name"]): resource["data"]
        for resource in overlay
        if "data" in resource
    }
    for pod in (service, monitor):
        [container] = pod["spec"]["containers"]
        config, secret = container["envFrom"]
        assert container["image"].startswith("registry.example/")
        assert (
            "your-bucket" not in data["ConfigMap", config["configMapRef"]["name"]]["PDSCORE_STORE"]
        )
        assert data["Secret", secret["secretRef"]["name"]]["PDSCORE_LEDGER"]
    # The name has no hash, or a change of keys would restart the pods.
    assert service["spec"]["volumes"][0]["secret"]["secretName"] == "pdscore-api-keys"
    assert base64.b64decode(data["Secret", "pdscore-api-keys"]["api-keys"]) == b"web:made-up\n"


def test_pod_commands_and_probes_work_as_local_processes(store, tmp_path):
    container = get_service_container()
    variables = {variable["name"]: variable["value"] for variable in container["env"]}
    mount = container["volumeMounts"][0]["mountPath"]
    (tmp_path / "api-keys").write_text("web:made-up\n")
    key_file = variables["PDSCORE_API_KEYS_FILE"].replace(mount, str(tmp_path))
    assert container["args"] == ["serve"]
    with run_server(store, env={"PDSCORE_API_KEYS_FILE": key_file}) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.client.get(container[probe]["httpGet"]["path"]).status_code == 200
        assert server.client.get("/v1/model").status_code == 401
    job = get_resource(build_manifests(), "CronJob")["spec"]["jobTemplate"]["spec"]["template"][
        "spec"
    ]
    result = run_cli(*job["containers"][0]["args"], env={"PDSCORE_STORE": store.location})
    assert result.returncode == 0, result.stderr
