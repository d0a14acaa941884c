"""The service accepts what its spec allows, rejects what it forbids, and responds as specified."""

import json
import re

import pytest

from tests.contract.programs import ROOT, run

pytestmark = pytest.mark.system

COMMAND = """schemathesis run spec.json --url "$URL" --header "Authorization: Bearer $KEY" \
    --checks all --seed 1 --max-examples 20 --generation-database none --no-color \
    --suppress-health-check too_slow --request-timeout 120"""


def run_schemathesis(spec, deployment, directory, options=""):
    (directory / "spec.json").write_text(json.dumps(spec))
    hooks = {"SCHEMATHESIS_HOOKS": "tests.contract.exceptions", "PYTHONPATH": str(ROOT)}
    return run(
        f"{COMMAND} {options}", directory, URL=deployment.server.url, KEY=deployment.key, **hooks
    )


def test_every_route_passes_every_check(deployment, tmp_path):
    spec = deployment.fetch_spec()
    report = run_schemathesis(spec, deployment, tmp_path)
    assert int(re.search(r"Tested: (\d+)", report)[1]) == sum(map(len, spec["paths"].values()))
    assert [entry for entry in deployment.server.read_logs() if entry.get("level") == "error"] == []


INJECTED_FAULTS = {
    "rejected level": ("Features", "home", {"enum": ["own", "boat"]}, "request rejected"),
    "unenforced limit": ("Features", "income", {"maximum": 1e6}, "request accepted"),
    "wrong response type": ("Score", "grade", {"type": "integer"}, "violates schema"),
}


@pytest.mark.parametrize("deployment", ["trained"], indirect=True)
@pytest.mark.parametrize(
    ("fault", "path"),
    [*((name, "/v1/score") for name in INJECTED_FAULTS), ("unenforced limit", "/v1/score/batch")],
)
def test_hooks_do_not_suppress_injected_fault(fault, path, deployment, tmp_path):
    schema, name, change, failure = INJECTED_FAULTS[fault]
    spec = deployment.fetch_spec()
    spec["components"]["schemas"][schema]["properties"][name] |= change
    with pytest.raises(AssertionError, match=failure):
        run_schemathesis(spec, deployment, tmp_path, f"--include-path {path} --phases coverage")
