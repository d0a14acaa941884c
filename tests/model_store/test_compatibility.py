import json
import random
import subprocess
import sys

import pytest

from pdscore.cli.client import differences
from pdscore.model_store.compatibility import find_breaking_differences
from pdscore.scoring.errors import StoreError
from pdscore.scoring.fields import CategoryField, NumberField
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.status import REJECTED
from pdscore.service.openapi.fields import build_input_schemas, build_reference
from pdscore.service.schemas import Inputs
from tests.contract.changes import add_fields, change_field
from tests.models import build_artifact, build_small_model

FIELDS = build_small_model().fields
AGE = NumberField(name="age", training_range=(18, 90))
PROBES = [None, "a", "B", "c", "unseen", True, False, *(x / 2 for x in range(-22, 22))]


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (add_fields(*FIELDS, AGE), "age is a new field"),
        (
            add_fields(CategoryField(name="income", levels=("high", "low")), *FIELDS[1:]),
            "income changes from a number to a category",
        ),
        (change_field("home", levels=("rent",)), "home loses the levels mortgage, own"),
        (change_field("months_employed", nullable=False), "months_employed no longer accepts null"),
        (
            change_field("region", pooled=()),
            "region no longer accepts levels that training did not see",
        ),
        (
            change_field("region", levels=("w", "x"), pooled=("x",)),
            "region no longer accepts a number",
        ),
        (change_field("income", minimum=0), "income no longer accepts numbers below 0"),
        (change_field("late", maximum=12), "late no longer accepts numbers above 12 and up to 99"),
        (change_field("late", special=(-9,)), "late no longer accepts -7"),
        (change_field("late", unseen_special=(-9,)), "late no longer accepts -9"),
        (change_field("income", unit="€"), "income changes its unit from none to €"),
    ],
)
def test_breaking_change_is_reported(new, expected):
    assert find_breaking_differences(build_small_model(), new) == [expected]


@pytest.mark.parametrize(
    "new",
    [
        build_small_model(baseline=-1.0),
        build_small_model(unknown="average"),
        add_fields(*reversed(FIELDS)),
        add_fields(*FIELDS[1:]),
        change_field("home", levels=("boat", "MORTGAGE", "Own", "rent")),
        change_field("region", levels=("1", "9")),
        change_field("income", nullable=True, training_range=(1e4, 2e4)),
        change_field("late", minimum=None, special=()),
    ],
)
def test_compatible_change_is_not_reported(new):
    assert find_breaking_differences(build_small_model(), new) == []


def generate_model(rng, kind):
    options = {"name": "x", "nullable": rng.random() < 0.5}
    if kind is NumberField:
        special = tuple(rng.sample([-9, -7, 3, 9], rng.randint(0, 2)))
        options |= {"special": special, "unseen_special": special[: rng.randint(0, 1)]}
        options |= {"minimum": rng.choice([None, -8, 0]), "maximum": rng.choice([None, 5, 10])}
    else:
        levels = tuple(sorted(rng.sample(["a", "b", "c", "1", "true"], rng.randint(2, 4))))
        options |= {"levels": levels, "pooled": levels[: rng.random() < 0.3]}
    return add_fields(kind(**options), unknown=rng.choice(["refuse", "refuse", "average"]))


def compute_accepted_mask(model):
    scorer = Scorer(model)
    return scorer.score(scorer.encode([{"x": probe} for probe in PROBES])).worst < REJECTED


def build_spec(model):
    body = {"content": {"application/json": {"schema": build_reference("Features")}}}
    paths = {"/v1/score": {"post": {"requestBody": body, "responses": {}}}}
    return {
        "paths": paths,
        "components": {"schemas": build_input_schemas(Inputs.from_model(model), model.unknown)},
    }


@pytest.mark.parametrize("kind", [NumberField, CategoryField])
def test_promote_and_check_match_scorer_rejections(kind):
    rng, is_breaking = random.Random(0), []
    for _ in range(200):
        old, new = generate_model(rng, kind), generate_model(rng, kind)
        is_breaking.append(bool((compute_accepted_mask(old) & ~compute_accepted_mask(new)).any()))
        assert bool(find_breaking_differences(old, new)) == is_breaking[-1], (old, new)
        assert (
            bool(differences.find_breaking_changes(build_spec(old), build_spec(new)))
            == is_breaking[-1]
        )
    assert 20 < sum(is_breaking) < 180


def test_force_does_not_allow_breaking_version(store):
    store.save(build_artifact(add_fields(*FIELDS, AGE)))
    with pytest.raises(StoreError, match="age is a new field"):
        store.promote(2, force="the committee approved it")
    assert store.champion() == 1


@pytest.mark.system
def test_promote_requires_allow_breaking_and_rollback_warns(store):
    def run_command(*arguments):
        command = [sys.executable, "-m", "pdscore.cli", *arguments, "--store", store.path]
        return subprocess.run(command, capture_output=True, text=True)

    store.save(build_artifact(add_fields(*FIELDS[1:], AGE)))
    rejected = run_command("promote", "2")
    assert (rejected.returncode, store.champion()) == (1, 1)
    for phrase in ("age is a new field", "--allow-breaking"):
        assert phrase in rejected.stderr

    allowed = run_command("promote", "2", "--allow-breaking", "--json")
    assert store.champion() == 2
    assert json.loads(allowed.stdout)["change"]["breaking"][0] == "age is a new field"

    rollback = run_command("rollback")
    assert (rollback.returncode, store.champion()) == (0, 1)
    assert "Warning" in rollback.stderr
    assert "income is a new field" in rollback.stderr
