"""The pipeline as a scikit-learn estimator."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl
import pydantic
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from pdscore.model_store.pipeline import Pipeline
from pdscore.scoring.errors import DataError
from pdscore.scoring.fields import Field
from pdscore.scoring.model import Model, Unknown
from pdscore.scoring.odds import sigmoid
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.status import REJECTED, Status, build_field_message
from pdscore.scoring.values import Floats
from pdscore.training.data.dataset import Dataset, Outcomes
from pdscore.training.data.screening import add_unused_inputs, check_values
from pdscore.training.field_settings import FieldSettings
from pdscore.training.fitting.fit import fit
from pdscore.training.io.coding import encode_table
from pdscore.training.io.frames import Frame, is_pandas
from pdscore.training.io.names import build_column_names
from pdscore.training.io.numbers import convert_to_numbers
from pdscore.training.io.reading import read_table
from pdscore.training.io.table import Table
from pdscore.training.io.texts import count_levels
from pdscore.training.keyword_errors import use_keywords_in_errors
from pdscore.training.options import OPTIONS, Basis, Resample, Shapes
from pdscore.training.settings import FitSettings, to_settings_error

_MAX_TEXT_LEVELS = 20
_SCORERS: "WeakKeyDictionary[PDClassifier, Scorer]" = WeakKeyDictionary()
"""Scorer cache. It is external because prediction must not mutate an estimator or its pickle."""


class PDClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Select → encode → standardize → PCA → logistic → recalibrate, for two classes.

    The greater class label means default. Every column is a candidate field: column exclusion,
    the holdout split and leak detection are done only by `train`.

    Args:
        max_fields: The maximum number of fields. By default, chosen by cross-validation.
        include: Columns to force into the model. An array's columns are named x0, x1 and so on.
        shapes: Whether a numeric field's effect may change direction: on significant evidence
            ("auto"), never ("monotone") or without constraint ("free").
        basis: The encoding of numeric fields: piecewise-linear "curves", or "linear".
        pairs: The maximum number of pair terms. By default 100, or 200 with free shapes.
        components: The number of principal components. By default all or, if `basis` is
            "linear", chosen by cross-validation.
        penalty: The ridge penalty, as scikit-learn's 1/C. By default, chosen by cross-validation.
        resample: How to rebalance the training rows of each fold.
        base_rate: The population's default rate, if the rows were sampled by outcome.
        unknown: Whether to "refuse" values unseen in training, or score them at the "average".
        fields: Declarations by column name: type, special codes, direction and so on.
        random_state: The seed of the inner folds.

    Attributes:
        model_: The collapsed model. Its `fields` are the columns in use.
        pipeline_: The fitted steps. Its `selection` explains each column's inclusion or exclusion.
    """

    model_: Model
    pipeline_: Pipeline
    classes_: NDArray[np.generic]

    def __init__(
        self,
        *,
        max_fields: int | None = None,
        include: Sequence[str] = (),
        shapes: Shapes = OPTIONS["shapes"].default,
        basis: Basis = OPTIONS["basis"].default,
        pairs: int | None = None,
        components: int | None = None,
        penalty: float | None = None,
        resample: Resample = OPTIONS["resample"].default,
        base_rate: float | None = None,
        unknown: Unknown = OPTIONS["unknown"].default,
        fields: Mapping[str, FieldSettings | Mapping[str, object]] | None = None,
        random_state: int | None = OPTIONS["seed"].default,
    ) -> None:
        self.max_fields = max_fields
        self.include = include
        self.shapes = shapes
        self.basis = basis
        self.pairs = pairs
        self.components = components
        self.penalty = penalty
        self.resample = resample
        self.base_rate = base_rate
        self.unknown = unknown
        self.fields = fields
        self.random_state = random_state

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return a fitted estimator that wraps `model`, with classes 0 and 1."""
        estimator = cls(unknown=model.unknown)
        estimator.model_, estimator.classes_ = model, np.array([0, 1])
        estimator.n_features_in_ = len(model.fields)
        estimator.feature_names_in_ = np.array([field.name for field in model.fields], object)
        return estimator

    @use_keywords_in_errors()
    def fit(
        self,
        X: Frame | ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Select fields and fit the model.

        Args:
            X: A pandas or polars frame, or a numeric array of rows × columns. NaN is missing.
            y: A binary label for each row. The greater label means default.
            sample_weight: A non-negative weight for each row.
            groups: A group label for each row. A group stays within one inner fold.

        Returns:
            The fitted estimator.

        Raises:
            SettingsError: A parameter is invalid.
            DataError: `X`, `y` or `sample_weight` cannot be used for training.
        """
        settings, declared = self._parse_settings()
        table = self._build_table(X, y, reset=True)
        check_consistent_length(table.frame, y, sample_weight, groups)
        outcomes = self._build_outcomes(y, sample_weight, groups)
        has_weight = outcomes.loan_weights > 0
        table, outcomes = table.filter(has_weight), outcomes.take(np.flatnonzero(has_weight))
        declared_by_column = {
            table.find(name, "fields"): declaration for name, declaration in declared.items()
        }
        fields = tuple(
            _build_field(table, name, declared_by_column.get(name, FieldSettings()))
            for name in table.names
        )
        coded = encode_table(table, fields)
        for field, values in zip(fields, coded, strict=True):
            check_values(table, field, values)
        forced = tuple(table.find(name, "include") for name in settings.include)
        candidates = Dataset(fields, coded, outcomes)
        fitted = fit(candidates, settings.model_copy(update={"include": forced}))
        self.model_, self.pipeline_ = add_unused_inputs(fitted.model, candidates), fitted.pipeline
        return self

    @use_keywords_in_errors()
    def decision_function(self, X: Frame | ArrayLike) -> Floats:
        """Compute the calibrated log-odds of default.

        Args:
            X: A frame or array with the columns that were passed to `fit`.

        Returns:
            An array of shape (rows,).

        Raises:
            DataError: A value in `X` cannot be scored.
        """
        check_is_fitted(self)
        fields = self.model_.fields
        table = self._build_table(self._drop_unused_columns(X), "no_validation", reset=False)
        scores = self._get_scorer().score(encode_table(table, fields))
        for field, status in zip(fields, scores.status.max(axis=1), strict=True):
            if status >= REJECTED:
                raise DataError(build_field_message(field, Status(status))["message"])
            if status >= Status.POOLED_LEVEL:
                warnings.warn(build_field_message(field, Status(status))["message"], stacklevel=2)
        return scores.log_odds

    def predict_proba(self, X: Frame | ArrayLike) -> Floats:
        """Compute the calibrated class probabilities.

        Args:
            X: A frame or array with the columns that were passed to `fit`.

        Returns:
            An array of shape (rows, 2). Column 1 is the PD.

        Raises:
            DataError: A value in `X` cannot be scored.
        """
        pd = sigmoid(self.decision_function(X))
        return np.column_stack([1 - pd, pd])

    def predict(self, X: Frame | ArrayLike) -> NDArray[np.generic]:
        """Predict the more probable class. A lending decision needs a priced threshold instead.

        Args:
            X: A frame or array with the columns that were passed to `fit`.

        Returns:
            A label from `classes_` for each row.

        Raises:
            DataError: A value in `X` cannot be scored.
        """
        class_indices = (self.decision_function(X) > 0).astype(np.intp)
        return self.classes_[class_indices]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.allow_nan = True
        return tags

    def _get_scorer(self) -> Scorer:
        if self not in _SCORERS or _SCORERS[self].model is not self.model_:
            _SCORERS[self] = Scorer(self.model_)
        return _SCORERS[self]

    def _parse_settings(self) -> tuple[FitSettings, dict[str, FieldSettings]]:
        parameters = self.get_params()
        fields, seed = parameters.pop("fields") or {}, parameters.pop("random_state") or 0
        try:
            declared = {
                name: FieldSettings.model_validate(declaration)
                for name, declaration in fields.items()
            }
            return FitSettings(**parameters, seed=seed), declared
        except pydantic.ValidationError as error:
            raise to_settings_error(error) from error

    def _drop_unused_columns(self, X: Any) -> Any:
        """Drop unused inputs from `X`; they are optional for an estimator from `from_model`."""
        if not _is_frame(X) or not hasattr(self, "feature_names_in_"):
            return X
        unused_names = {unused.name for unused in self.model_.unused} - set(self.feature_names_in_)
        return X[[name for name in X.columns if name not in unused_names]] if unused_names else X

    def _build_table(self, X: Any, y: Any, *, reset: bool) -> Table:
        """Validate `X` and convert it to a table. Unnamed columns are named x0, x1 and so on."""
        if not _is_frame(X):
            X = check_array(X, dtype=np.float64, ensure_all_finite="allow-nan", estimator=self)
        validate_data(self, X, y, reset=reset, skip_check_array=True)
        table = read_table(pl.DataFrame(X, orient="row") if isinstance(X, np.ndarray) else X)
        if hasattr(self, "feature_names_in_"):
            names = build_column_names(self.feature_names_in_)
        else:
            names = [f"x{index}" for index in range(self.n_features_in_)]
        frame = table.frame.clone()
        frame.columns = names
        return replace(table, frame=frame)

    def _build_outcomes(self, y: ArrayLike, weights: Any, groups: ArrayLike | None) -> Outcomes:
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        if type_of_target(y) != "binary":
            raise DataError(f"Only binary classification is supported; y is {type_of_target(y)}.")
        self.classes_, labels = np.unique(y, return_inverse=True)
        if weights is not None:
            weights = check_array(weights, ensure_2d=False, dtype=float, ensure_non_negative=True)
            if weights.ndim > 1 or not weights.any():
                raise DataError("sample_weight must be one-dimensional and not all zero.")
        if len(np.unique(labels if weights is None else labels[weights > 0])) < 2:
            raise DataError("y has only one class; defaults and good loans are both needed.")
        group_indices = None if groups is None else np.unique(groups, return_inverse=True)[1]
        return Outcomes(labels == 1, weights, groups=group_indices)


def _is_frame(X: object) -> bool:
    return is_pandas(X) or isinstance(X, pl.DataFrame)


def _build_field(table: Table, name: str, declared: FieldSettings) -> Field:
    if declared.kind == "number" or (declared.kind is None and _is_numeric_column(table, name)):
        return declared.build_number_field(name)
    return declared.build_category_field(name, tuple(count_levels(table.get_cells(name))))


def _is_numeric_column(table: Table, name: str) -> bool:
    """Return whether column `name` is numeric, or holds numbers converted to text.

    An imputer can insert one text placeholder among numbers. Such a column counts as numeric, so
    that validation rejects the placeholder by name.
    """
    cells = table.get_cells(name)
    if cells.dtype != pl.String or cells.n_unique() <= _MAX_TEXT_LEVELS:
        return cells.dtype.is_numeric()
    values = convert_to_numbers(table, name).values
    non_numeric_count = cells.filter(np.isinf(values)).n_unique()
    return non_numeric_count == 1 or (not non_numeric_count and bool(np.any(values % 1 > 0)))
