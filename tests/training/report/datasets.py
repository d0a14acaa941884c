"""Loans for the report's tests."""

import numpy as np

from pdscore.scoring.pricing import CostPricing
from pdscore.training import TrainedModel
from pdscore.training.data.synthetic import TARGET, synthetic_book

PRICING = CostPricing(cost_false_negative=7000, cost_false_positive=1000)
SETTINGS = {"target": TARGET, "id": "application_id", "date": "period", "audit": "sex"}
"""With these settings, exactly the last fifth of the loans is held out."""


def generate_loans(seed, rows=2_500):
    frame = synthetic_book(rows, seed=seed, default_rate=0.15, fields=5).frame
    sex = np.random.default_rng(seed).choice(["F", "M"], rows)
    return frame.drop("applied_on").with_columns(sex=sex, period=np.arange(rows))


def predict_pds(version, frame):
    return TrainedModel.from_version(version).predict_pd(frame)
