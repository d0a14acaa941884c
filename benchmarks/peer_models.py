"""The peers' models, for the "models" environment.

Each `fit_*` function takes a pandas frame, with text columns for categories, and 0/1 labels,
and returns a fitted object with `predict_proba(frame)`.
"""

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def list_categorical_columns(frame):
    return list(frame.select_dtypes(exclude="number"))


def _build_textbook_pipeline(frame, pca):
    encode = make_column_transformer(
        (
            OneHotEncoder(handle_unknown="ignore", sparse_output=False),
            list_categorical_columns(frame),
        ),
        remainder=SimpleImputer(strategy="median"),
    )
    return make_pipeline(encode, StandardScaler(), pca, LogisticRegression(max_iter=1000))


def _add_calibration(model):
    return CalibratedClassifierCV(model, cv=5, ensemble=False)


def fit_textbook(frame, labels):
    return _build_textbook_pipeline(frame, PCA(0.95)).fit(frame, labels)


def fit_textbook_searched(frame, labels):
    """Tune components and penalty by cross-validation on two cores, then calibrate.

    Its 2 × 3 grid is smaller than the one that pdscore searches.
    """
    grid = {"pca__n_components": [0.95, None], "logisticregression__C": [0.001, 0.03, 1]}
    pipeline = _build_textbook_pipeline(frame, PCA())
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", refit=False, n_jobs=2)
    return _add_calibration(pipeline.set_params(**search.fit(frame, labels).best_params_)).fit(
        frame, labels
    )


class Scorecard(ClassifierMixin, BaseEstimator):
    """optbinning's scorecard, with the `classes_` that scikit-learn's calibration asks for."""

    def fit(self, frame, labels):
        import optbinning

        binning = optbinning.BinningProcess(
            list(frame), categorical_variables=list_categorical_columns(frame)
        )
        self.card_ = optbinning.Scorecard(binning, LogisticRegression(max_iter=1000))
        self.card_.fit(frame, labels, metric_missing="empirical")
        self.classes_ = np.array([0, 1])
        return self

    def predict_proba(self, frame):
        return self.card_.predict_proba(frame)

    def predict(self, frame):
        return self.card_.predict(frame)


def fit_optbinning(frame, labels):
    return Scorecard().fit(frame, labels)


def fit_optbinning_calibrated(frame, labels):
    return _add_calibration(Scorecard()).fit(frame, labels)


class _Booster:
    def __init__(self, booster, types):
        self.booster, self.types = booster, types

    def predict_proba(self, frame):
        pd = self.booster.predict(frame.astype(self.types))
        return np.c_[1 - pd, pd]


def _build_lightgbm_dataset(frame, labels):
    import lightgbm as lgb

    types = {name: frame[name].astype("category").dtype for name in list_categorical_columns(frame)}
    return lgb.Dataset(frame.astype(types), labels, free_raw_data=False), types


def fit_lightgbm_depth_two(frame, labels):
    """Fit trees of two levels, which like pdscore's pairs combine few fields at a time."""
    import lightgbm as lgb

    data, types = _build_lightgbm_dataset(frame, labels)
    settings = {"objective": "binary", "learning_rate": 0.15, "max_depth": 2, "max_bin": 31}
    return _Booster(lgb.train(settings | {"verbose": -1}, data, 1500), types)


def fit_lightgbm(frame, labels):
    import lightgbm as lgb

    data, types = _build_lightgbm_dataset(frame, labels)
    settings = {
        "objective": "binary",
        "learning_rate": 0.03,
        "num_leaves": 15,
        "feature_fraction": 0.7,
        "bagging_fraction": 0.8,
        "bagging_freq": 1,
        "verbose": -1,
    }
    stop = lgb.early_stopping(50, verbose=False)
    losses = lgb.cv(settings, data, 3000, nfold=3, callbacks=[stop])["valid binary_logloss-mean"]
    return _Booster(lgb.train(settings, data, len(losses)), types)


def fit_ebm(frame, labels, **settings):
    """Fit an Explainable Boosting Machine with default settings, on every core."""
    from interpret.glassbox import ExplainableBoostingClassifier

    return ExplainableBoostingClassifier(n_jobs=-1, **settings).fit(frame, labels)


def fit_ebm_4_bags(frame, labels):
    return fit_ebm(frame, labels, outer_bags=4)
