"""Breaking changes and reference cases of versions with a term structure."""

import hashlib
import json

import pytest

from pdscore.model_store import Store
from pdscore.model_store.artifact import FILES, HASHES, MODEL, format_hash_listing
from pdscore.scoring.errors import StoreError
from tests.models import build_artifact
from tests.monthly_models import build_monthly_model


def save_versions(directory, *models):
    store = Store(directory / "models")
    for model in models:
        store.save(build_artifact(model))
    return store


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"horizon_months": 24}, "horizon of pd changes from 12 months to 24 months"),
        ({"horizon_months": None, "term_structure": None}, "from 12 months to unspecified"),
        ({"term_structure": None}, "the term structure is lost"),
        ({"term_field": None}, "lifetime_pd becomes null"),
    ],
)
def test_lost_output_is_a_breaking_change(tmp_path, changes, message):
    store = save_versions(tmp_path, build_monthly_model(), build_monthly_model(**changes))
    with pytest.raises(StoreError, match=message):
        store.promote(2)
    assert message in store.promote(2, allow_breaking=True).breaking[0]


def test_canary_with_another_horizon_is_a_breaking_change(tmp_path):
    store = save_versions(tmp_path, build_monthly_model(), build_monthly_model(horizon_months=24))
    with pytest.raises(StoreError, match="horizon"):
        store.start_canary(2, 0.1)


def test_new_term_structure_is_not_a_breaking_change(tmp_path):
    store = save_versions(tmp_path, build_monthly_model(term_structure=None), build_monthly_model())
    assert store.promote(2).breaking == ()


@pytest.mark.parametrize("hazard", ["default", "prepayment", None])
def test_changed_hazard_fails_the_reference_cases(tmp_path, hazard):
    store = save_versions(tmp_path, build_monthly_model())
    directory = store.path / "1"
    document = json.loads((directory / MODEL).read_bytes())
    if hazard:
        document["model"]["term_structure"][hazard]["age_log_odds"][-1] += 1e-5
    else:
        document["model"]["term_structure"] = None
    (directory / MODEL).write_text(json.dumps(document))
    hashes = {name: hashlib.sha256((directory / name).read_bytes()).hexdigest() for name in FILES}
    (directory / HASHES).write_bytes(format_hash_listing(hashes))
    with pytest.raises(StoreError, match="reference cases"):
        Store(store.path).load(1)
