import json
import shutil
from pathlib import Path

import pytest

from tests.contract.programs import add_libraries, run

OPERATIONS = "score scoreTable decide reportOutcomes getDecision listDecisions overrideDecision"


@pytest.mark.system
def test_docs_page_validates_key_and_runs_examples_offline(deployment, tmp_path):
    add_libraries(tmp_path)
    shutil.copy(Path(__file__).parent / "clients" / "browse.mjs", tmp_path)
    script = f"CHROMIUM=$(command -v chromium) node browse.mjs {OPERATIONS}"
    result = json.loads(run(script, tmp_path, URL=deployment.server.url, KEY=deployment.key))
    assert (result["wrongKeyAuthorized"], result["errors"]) == (False, [])
    assert [response["status"] for response in result["answers"].values()] == ["200"] * 7
    bodies = {name: response["body"] for name, response in result["answers"].items()}
    assert bodies["score"]["score"]["pd"] == bodies["decide"]["score"]["pd"]
    assert (bodies["reportOutcomes"]["recorded"], bodies["reportOutcomes"]["errors"]) == (1, [])
    assert bodies["getDecision"]["id"] == bodies["decide"]["id"]
    for name in ("getDecision", "overrideDecision"):
        assert result["answers"][name]["shownId"] == bodies["decide"]["id"]
        assert bodies["decide"]["id"] in result["answers"][name]["url"]
    assert bodies["overrideDecision"]["action"] != bodies["decide"]["decision"]["action"]
    assert bodies["listDecisions"]["decisions"] == [bodies["getDecision"]]
