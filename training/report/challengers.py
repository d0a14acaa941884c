"""Challenger models, fitted and tuned on a version's training rows only.

Each is tuned on the fewest validation folds that contain `_MIN_VALIDATION_DEFAULTS` defaults, then
refitted to all training rows.
"""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.cross_decomposition import PLSRegression
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from pdscore.model_store import Version
from pdscore.scoring.fields import CategoryField
from pdscore.scoring.stats.calibration import compute_log_loss
from pdscore.scoring.values import Floats, Ints
from pdscore.training.data.dataset import Dataset, Outcomes, create_generator
from pdscore.training.data.split import build_validation_folds
from pdscore.training.fitting.fitted import compute_standardized_columns

_MAX_CELLS = 40_000_000
"""The linear challengers' design matrix is dense, so larger datasets are subsampled."""
_MIN_VALIDATION_DEFAULTS = 120
_MAX_BINS = 127

_Path = Callable[[Floats, Outcomes, Floats, slice], Iterator[Floats]]
"""Fits a slice of a regularization path, and yields each model's log-odds for the test rows."""


def fit_challengers(
    version: Version, training: Dataset, held_out: Floats, progress: Callable[[str], None]
) -> list[tuple[str, int, Floats]]:
    """Return each challenger's name, training row count and log-odds for `held_out`.

    `held_out` holds coded values, fields × loans.
    """
    seed, pipeline = version.provenance.seed, version.pipeline
    max_rows = _MAX_CELLS // (len(pipeline.columns) + len(pipeline.offsets))
    sample = training.take(
        np.sort(create_generator("challengers", seed).permutation(len(training))[:max_rows])
    )

    # Pairs were selected using all training outcomes, so they leak into every fold and would
    # favour the least regularized fit. Tuning excludes them.
    unpaired = np.array(
        [len(column.factors) == 1 for column in pipeline.columns] + [True] * len(pipeline.offsets)
    )
    encoded, test_rows = (
        _build_design_matrix(version, coded, sample.coded) for coded in (sample.coded, held_out)
    )
    paths: dict[str, _Path] = {
        "Ridge without PCA": _iter_ridge_path,
        "Lasso": _iter_lasso_path,
        "Partial least squares": _iter_pls_path,
    }

    def tune_and_predict(path: _Path) -> Floats:
        best = _find_best_step(path, encoded[:, unpaired], sample.outcomes, seed)
        (log_odds,) = path(encoded, sample.outcomes, test_rows, slice(best, best + 1))
        return log_odds.astype(np.float64)

    progress("Fitting the challengers")
    # Native thread pools spin-wait, which is many times slower under CPU contention, so each
    # model gets one thread and the linear models run concurrently with boosting.
    with threadpool_limits(1), warnings.catch_warnings(), ThreadPoolExecutor(1) as pool:
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "y residual is constant")
        linear = pool.map(tune_and_predict, paths.values())
        boosted = _fit_predict_boosting(training, held_out, seed)
        results = [
            (name, len(sample), log_odds) for name, log_odds in zip(paths, linear, strict=True)
        ]
    return [*results, ("Gradient boosting", len(training), boosted)]


def _build_design_matrix(version: Version, coded: Floats, training: Floats) -> NDArray[Any]:
    """Return the standardized columns of `coded`, and one more for each field with fixed points.

    The pipeline's columns omit the fixed effects. Those are scaled by their spread in `training`.
    """
    pipeline, fields = version.pipeline, version.model.fields
    columns = compute_standardized_columns(pipeline, fields, coded, np.float32)
    effects = []
    for curve in pipeline.offsets:
        index = version.scorer.names.index(curve.field)
        spread = curve.evaluate(fields[index], training[index]).std()
        effects.append(curve.evaluate(fields[index], coded[index]) / (spread or 1))
    return np.vstack([columns.T, *effects], dtype=np.float32).T if effects else columns


def _build_tuning_splits(outcomes: Outcomes, seed: int) -> list[tuple[Ints, Ints]]:
    """Return (train, validation) indices for each fold used in tuning."""
    folds: list[Ints] = []
    for fold in build_validation_folds(outcomes, seed):
        if sum(outcomes.defaults[indices].sum() for indices in folds) < _MIN_VALIDATION_DEFAULTS:
            folds.append(fold)
    return [(np.delete(np.arange(len(outcomes.defaults)), fold), fold) for fold in folds]


def _find_best_step(path: _Path, rows: Floats, outcomes: Outcomes, seed: int) -> int:
    """Return the step of `path` with minimum validation loss; stop after two without a gain."""
    splits = _build_tuning_splits(outcomes, seed)

    def take_rows(indices: Ints) -> Floats:
        return rows.T.take(indices, axis=1).T  # The solvers expect column-major order.

    runs = [
        path(take_rows(train_indices), outcomes.take(train_indices), take_rows(fold), slice(None))
        for train_indices, fold in splits
    ]
    validation_outcomes, losses = outcomes.take(np.concatenate([fold for _, fold in splits])), []
    for scores in zip(*runs, strict=False):
        losses.append(
            compute_log_loss(
                np.concatenate(scores), validation_outcomes.defaults, validation_outcomes.weights
            )
        )
        if len(losses) - np.argmin(losses) > 2:
            break
    return int(np.argmin(losses))


def _fit_weighted(model: Any, rows: Floats, outcomes: Outcomes, **options: object) -> Any:
    weights = None if outcomes.weights is None else outcomes.weights / outcomes.weights.mean()
    return model.fit(rows, outcomes.defaults, sample_weight=weights, **options)


def _iter_ridge_path(
    rows: Floats, outcomes: Outcomes, test_rows: Floats, steps: slice
) -> Iterator[Floats]:
    model = LogisticRegression(warm_start=True, max_iter=300)
    for strength in (1e-4 * 3.0 ** np.arange(10))[steps]:
        yield _fit_weighted(model.set_params(C=strength), rows, outcomes).decision_function(
            test_rows
        )


def _iter_lasso_path(
    rows: Floats, outcomes: Outcomes, test_rows: Floats, steps: slice
) -> Iterator[Floats]:
    penalties = outcomes.defaults.std() * len(rows) ** 0.5 / 2.0 ** np.arange(-2, 6)
    for penalty in penalties[steps]:
        yield fit_lasso(rows, outcomes, penalty).decision_function(test_rows)


def fit_lasso(rows: Floats, outcomes: Outcomes, penalty: float) -> Any:
    """Fit the logistic regression that minimises Σ log-loss + `penalty` × Σ |weight|."""
    # liblinear penalises the intercept too; a large `intercept_scaling` makes that negligible.
    model = LogisticRegression(
        C=1 / penalty,
        l1_ratio=1,
        solver="liblinear",
        intercept_scaling=max(100, penalty),
        random_state=0,
    )
    return _fit_weighted(model, rows, outcomes)


def _iter_pls_path(
    rows: Floats, outcomes: Outcomes, test_rows: Floats, steps: slice
) -> Iterator[Floats]:
    counts = range(1, min(12, *rows.shape) + 1)[steps]
    pls = PLSRegression(counts[-1], scale=False).fit(rows, outcomes.defaults.astype(np.float64))
    train_scores, test_scores = pls.transform(rows), pls.transform(test_rows)
    for count in counts:
        model = _fit_weighted(LogisticRegression(max_iter=300), train_scores[:, :count], outcomes)
        yield model.decision_function(test_scores[:, :count])


def _fit_predict_boosting(training: Dataset, held_out: Floats, seed: int) -> Floats:
    """Fit gradient boosting with early stopping, and return its log-odds for `held_out`."""
    rows, outcomes = training.coded.T, training.outcomes
    model = HistGradientBoostingClassifier(
        learning_rate=0.06,
        max_iter=600,
        max_leaf_nodes=15,
        max_features=0.7,
        max_bins=_MAX_BINS,
        l2_regularization=1.0,
        categorical_features=[
            isinstance(field, CategoryField) and len(field.levels) <= _MAX_BINS
            for field in training.fields
        ],
        early_stopping=True,
        n_iter_no_change=40,
        random_state=seed,
    )
    tree_counts = []
    for train_indices, fold in _build_tuning_splits(outcomes, seed):
        validation_outcomes = outcomes.take(fold)
        validation_options = {
            "X_val": rows[fold],
            "y_val": validation_outcomes.defaults,
            "sample_weight_val": validation_outcomes.weights,
        }
        tree_counts.append(
            _fit_weighted(
                model, rows[train_indices], outcomes.take(train_indices), **validation_options
            ).validation_score_.argmax()
        )
    model.set_params(max_iter=max(1, round(np.mean(tree_counts))), early_stopping=False)
    log_odds: Floats = _fit_weighted(model, rows, outcomes).decision_function(held_out.T)
    return log_odds
