"""A small model written out in full, for tests that need no training."""

import numpy as np

from pdscore.model_store import Artifact
from pdscore.model_store.evidence import Check, Evidence, Metrics
from pdscore.model_store.pipeline import Calibrator, Pipeline
from pdscore.model_store.provenance import Provenance, Split
from pdscore.scoring.fields import CategoryField, NumberField
from pdscore.scoring.model import Band, Curve, Model, Pair
from pdscore.scoring.reference import describe_population
from pdscore.scoring.scorer import Scorer
from pdscore.training.data.dataset import Outcomes
from pdscore.training.evaluation.metrics import ScoredLoans, compute_performance

APPLICATION = {"income": 52000, "home": "rent", "months_employed": None, "late": 0, "region": 1}


def build_small_model(**changes):
    """Build a model: `home` rejects unseen levels, `region` pools them, `late` has codes."""
    defaults = {
        "fields": (
            NumberField(name="income", training_range=(5e3, 3e5), reason_code="INC"),
            CategoryField(name="home", levels=("mortgage", "own", "rent")),
            NumberField(name="months_employed", nullable=True, training_range=(0, 480)),
            NumberField(
                name="late", special=(-9, -7), minimum=0, maximum=99, training_range=(0, 12)
            ),
            CategoryField(name="region", levels=("01", "1", "2", "9"), pooled=("9",)),
        ),
        "baseline": -3.0,
        "curves": (
            Curve(field="income", knots=(2e4, 5e4, 1e5), values=(0.8, 0.0, -0.6)),
            Curve(field="home", named={"mortgage": -0.1, "own": -0.3, "rent": 0.25}),
            Curve(field="months_employed", knots=(0, 60), values=(0.4, -0.2), missing=0.5),
            Curve(field="late", knots=(0, 3), values=(-0.2, 1.0), named={"-9": 0.3, "-7": -0.4}),
            Curve(field="region", named={"01": 0.2, "1": -0.05, "2": 0.05}, other=0.1),
        ),
        "pairs": (
            Pair(
                left=Curve(field="income", knots=(2e4, 5e4), values=(-0.7, 0.3)),
                right=Curve(field="home", named={"rent": 0.6}, other=-0.4),
                weight=-0.5,
                offset=0.01,
            ),
        ),
        "bands": (
            Band(log_odds=-4.3, contributions=(-0.6, -0.3, -0.2, -0.15, -0.05)),
            Band(log_odds=-3.5, contributions=(-0.2, -0.1, -0.1, -0.1, 0.0)),
        ),
    }
    return Model(**defaults | changes)


def generate_applications(count, seed=0):
    """Generate applications that `build_small_model` accepts."""
    random = np.random.default_rng(seed)
    return [
        {
            "income": round(float(random.uniform(1e4, 1.5e5)), 2),
            "home": str(random.choice(["mortgage", "own", "rent"])),
            "months_employed": None if random.random() < 0.1 else int(random.integers(120)),
            "late": int(random.choice([-9, -7, 0, 0, 0, 1, 2, 5])),
            "region": str(random.choice(["01", "1", "2", "9"])),
        }
        for _ in range(count)
    ]


def build_artifact(model=None, *, passes=True):
    """Build an artifact for `model`, with a fake pipeline and fake metrics."""
    model = model or build_small_model()
    scorer = Scorer(model)
    random = np.random.default_rng(0)
    coded = np.array(
        [random.choice(s.starts[s.status == s.status.min()], 500) for s in scorer.slots]
    )
    scores = scorer.score(coded)
    scored = ScoredLoans.from_scores(scores, Outcomes(random.random(500) < scores.pd))
    return Artifact(
        model=model,
        reference=describe_population(model.fields, coded, scores.pd),
        pipeline=Pipeline(
            columns=(),
            eigenvalues=(),
            loadings=[],
            weights=(),
            intercept=model.baseline,
            penalty=1.0,
            calibrator=Calibrator(slope=1.0, intercept=0.0),
        ),
        metrics=Metrics(
            judged_on="held-out",
            rows=1000,
            defaults=50,
            auc=0.75,
            pr_area=0.2,
            log_loss=0.18,
            mean_pd=0.05,
            observed_rate=0.05,
            unknown_rows=0,
            checks=(Check(name="ranking", passed=passes, detail="made up for a test"),),
        ),
        evidence=Evidence(performance=compute_performance(scored, model.scale)),
        provenance=Provenance(
            trained_at="2027-01-01T00:00:00+00:00",
            data_name=None,
            data_sha256="0" * 64,
            settings={"target": "defaulted"},
            seed=0,
            libraries={},
            default_definition="90 days past due",
            horizon_months=12,
            id_column=None,
            split=Split(
                method="stratified",
                training_rows=4000,
                training_defaults=200,
                held_out_rows=1000,
                held_out_defaults=50,
            ),
            components=1,
            kept_out={},
            notes=(),
        ),
    )
