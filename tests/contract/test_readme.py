"""The README's commands and request give the response that it shows."""

import json
import re

import pytest

from tests.contract.programs import ROOT, run
from tests.serving import run_server

ELLIPSIS = "…"


def assert_matches(shown, actual):
    """Compare JSON values. `shown` rounds numbers, and truncates with an ellipsis."""
    if isinstance(shown, dict):
        assert shown.keys() == actual.keys()
        for key in shown:
            assert_matches(shown[key], actual[key])
    elif isinstance(shown, list):
        if ELLIPSIS in shown:
            shown, actual = shown[:-2] + shown[-1:], actual[: len(shown) - 2] + actual[-1:]
        for shown_item, actual_item in zip(shown, actual, strict=True):
            assert_matches(shown_item, actual_item)
    elif isinstance(shown, float):
        assert shown == pytest.approx(actual, rel=0.01, abs=1e-4)
    elif not str(shown).endswith(ELLIPSIS):
        assert shown == actual


@pytest.mark.system
def test_request_returns_shown_response(tmp_path):
    readme = (ROOT / "README.md").read_text()
    run(re.search(r"(?s)```sh\n(.*?)```", readme)[1], tmp_path)
    curl = re.search(r"(?s)```console\n(curl .*?)```", readme)[1]
    with run_server(tmp_path / "models") as server:
        response = run(curl.replace("http://127.0.0.1:8000", server.url), tmp_path)
    shown = re.search(r"(?s)```json\n(.*?)```", readme)[1]
    assert_matches(json.loads(shown), json.loads(response))
