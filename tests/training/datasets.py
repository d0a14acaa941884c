"""Small tables with a known data-generating process, for the fitting tests."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit

from pdscore.training import synthetic_book, train


def build_frame(columns, log_odds, seed=0):
    defaults = np.random.default_rng([seed, 99]).random(len(log_odds)) < expit(log_odds)
    return pl.DataFrame({**columns, "y": defaults.astype(int)}, nan_to_null=True)


def generate_loans(rows=3_000, seed=0, **options):
    dataset = synthetic_book(rows, seed=seed, **{"default_rate": 0.12, **options})
    return dataset.frame.rename({"defaulted": "y"}).drop("application_id", "applied_on")


def mark_slow_cases(cases):
    """Mark all but the first of a single parameter's `cases` as system tests."""
    first, *rest = cases
    return [first, *(pytest.param(case, marks=pytest.mark.system) for case in rest)]


def train_model(frame, **settings):
    return train(frame, "y", **settings)


def predict_raw_pd(model, frame):
    """Return each row's PD before calibration."""
    calibrator = model.artifact.pipeline.calibrator
    return expit((logit(model.predict_pd(frame)) - calibrator.intercept) / calibrator.slope)
