"""The in-process API of a trained model: score, explain, decide and save."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    overload,
)

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from pdscore.model_store import Artifact, Store, Version
from pdscore.model_store.evidence import Metrics
from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.fields import Field, UnusedInput
from pdscore.scoring.monthly_results import require_term_structure
from pdscore.scoring.pricing import Pricing, PricingTerms
from pdscore.scoring.results import Decision, DecisionEngine, Score
from pdscore.scoring.scorer import Scorer, Scores
from pdscore.scoring.status import REJECTED
from pdscore.scoring.values import Bools, Floats
from pdscore.training.batch.frames import NO_COLUMNS, FrameEncoder
from pdscore.training.batch.results import to_pandas, to_polars
from pdscore.training.io.frames import Frame, is_pandas
from pdscore.training.io.months import TableMonths
from pdscore.training.io.options import ReadOptions
from pdscore.training.io.pricing import TablePricing
from pdscore.training.io.reading import Source
from pdscore.training.io.table import Table
from pdscore.training.settings import load_reading

if TYPE_CHECKING:
    from pdscore.training.report.notebook import FieldImage, ReportPage


class DataFrame(Protocol):
    """A pandas or polars DataFrame."""

    @property
    def columns(self) -> object: ...
    @property
    def shape(self) -> tuple[int, int]: ...


class DecidedApplication(TypedDict):
    score: Score
    decision: Decision


Application = Mapping[str, object]
Months = Iterable[int] | int
StoreLike = Store | str | os.PathLike[str]
_FrameT = TypeVar("_FrameT", bound=DataFrame)


class TrainedModel:
    """A trained model that scores a pandas or polars frame, or one application as a dict.

    A frame may have extra columns, and its result is a frame of the same library. A dict is
    validated like an HTTP request: it must have every field, may have unused inputs, and may have
    no other key.
    """

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self._version: Version | None = None
        self._options = ReadOptions().merge_training_options(artifact.provenance.settings)

    @classmethod
    def load(cls, store: StoreLike = "models", version: int | None = None) -> Self:
        """Load a model from a store.

        Args:
            store: A `Store`, or its location.
            version: The version number. By default, the champion.

        Returns:
            The stored model.

        Raises:
            StoreError: The version does not exist or cannot be read.
        """
        return cls.from_version(_to_store(store).load(version))

    @classmethod
    def from_version(cls, stored: Version) -> Self:
        model = cls(
            Artifact(
                model=stored.model,
                reference=stored.reference,
                pipeline=stored.pipeline,
                metrics=stored.metrics,
                evidence=stored.evidence,
                provenance=stored.provenance,
                trained_rows=stored.trained_rows,
            )
        )
        model._version = stored
        return model

    def save(self, store: StoreLike = "models", *, force: str | None = None) -> Version:
        """Add the model to a store, and adopt the reason codes that its fields have there.

        Saving promotes only a store's first version to champion.

        Args:
            store: A `Store`, or its location.
            force: The justification for promoting a first version despite a failed check.

        Returns:
            The stored version.

        Raises:
            StoreError: The store cannot be written.
        """
        version = _to_store(store).save(self.artifact, force=force)
        self.artifact = replace(self.artifact, model=version.model)
        self._engine, self._version = DecisionEngine(version.scorer), version
        return version

    def with_reading(
        self,
        *,
        decimal: Literal[".", ","] | None = None,
        percent: Literal["points", "fraction"] | None = None,
        missing: Sequence[str] = (),
        **file_settings: str | int,
    ) -> Self:
        """Copy the model with other settings for parsing a frame's text cells.

        Args:
            decimal: The decimal separator.
            percent: Whether 50% is parsed as 50 ("points") or 0.5 ("fraction").
            missing: Additional strings that mean null.
            file_settings: Settings such as `encoding`, which apply only to a path.

        Returns:
            A model that shares this model's artifact.

        Raises:
            SettingsError: A setting is unknown or invalid.
        """
        overrides = {"decimal": decimal, "percent": percent, "missing": missing, **file_settings}
        model = type(self)(self.artifact)
        model._version = self._version
        model._options = load_reading(overrides).merge_training_options(
            self.artifact.provenance.settings
        )
        return model

    @property
    def metrics(self) -> Metrics:
        return self.artifact.metrics

    @property
    def fields(self) -> tuple[Field, ...]:
        """The inputs that the PD depends on."""
        return self.artifact.model.fields

    @property
    def unused(self) -> tuple[UnusedInput, ...]:
        """Candidate columns that training did not select. They are optional in an application."""
        return self.artifact.model.unused

    @property
    def horizon_months(self) -> int | None:
        """The months within which `pd` counts a default, if training had a horizon."""
        return self.artifact.model.horizon_months

    @property
    def kept_out(self) -> dict[str, str]:
        """Columns that training did not consider, each with the reason."""
        return dict(self.artifact.provenance.kept_out)

    def __repr__(self) -> str:
        metrics = self.metrics
        return (
            f"<TrainedModel: {len(self.fields)} fields; {metrics.judged_on} AUC {metrics.auc:.3f}, "
            f"mean PD {metrics.mean_pd:.2%} against {metrics.observed_rate:.2%} observed>"
        )

    def _repr_html_(self) -> str:
        from pdscore.training.report.notebook import render_summary

        return render_summary(self.artifact)

    def get_curves(self) -> pl.DataFrame:
        """Return each field's own curve, without pairs, as a polars frame.

        Returns:
            A row for each knot, level, special code and null, with the columns `field`, `at`
            (which of those it is), `x`, `level`, `log_odds` and `points`. A linear effect also has
            a row for its slope, per unit.
        """
        from pdscore.training.export.formats import build_curve_frame

        return build_curve_frame(self.artifact.model)

    def plot_field(self, name: str) -> "FieldImage":
        """Plot a field's effect, default rate and loan count, as the report does.

        Args:
            name: A field of the model.

        Returns:
            An SVG image, which a notebook displays and `save(path)` writes.

        Raises:
            DataError: The model has no such field.
        """
        from pdscore.training.report.notebook import render_field_image

        return render_field_image(self.artifact, name)

    def build_report(self, data: Source | None = None, **options: Any) -> "ReportPage":
        """Build the validation report, whether or not the model is saved.

        Args:
            data: A file or frame to evaluate the model on. By default, the held-out rows.
            options: Keywords of `pdscore.training.report.validation.validate`.

        Returns:
            An HTML page, which a notebook displays and `save(path)` writes. Its `data` is the
            result of `validate`.
        """
        from pdscore.training.report.notebook import render_report

        return render_report(
            self._version or self.artifact, data, {"reading": self._options} | options
        )

    @overload
    def predict_pd(self, data: Application) -> float: ...
    @overload
    def predict_pd(self, data: DataFrame) -> Floats: ...
    def predict_pd(self, data: Application | DataFrame) -> float | Floats:
        """Compute only the PDs, which is faster than `score`.

        Args:
            data: One application, or a frame.

        Returns:
            The application's PD, or an array with the PD of each row.

        Raises:
            DataError: A field is missing, or any row cannot be scored.
        """
        if isinstance(data, Mapping):
            return self._score_application(data)[0]["pd"]
        return np.concatenate(
            self._encoder.map_chunks(lambda *chunk: self._score_chunk(*chunk).pd, data)
        )

    def predict_cumulative_pd(
        self,
        data: Application | DataFrame,
        months: Months,
        months_on_book: ArrayLike | None = None,
    ) -> Floats:
        """Compute the probability of default within each of `months`.

        Args:
            data: One application, or a frame.
            months: Numbers of months. One beyond a loan's term gives its lifetime PD.
            months_on_book: The age in months of loans that are still open, from which `months`
                then counts: a number or, for a frame, a column name or a number for each row.

        Returns:
            An array of rows × months or, for one application, of months.

        Raises:
            SettingsError: A month is invalid, or a single-horizon model has no PD for it.
            DataError: A field is missing, or any row cannot be scored.
        """
        return self._predict_months(data, months, months_on_book, is_prepayment=False)

    def predict_cumulative_prepayment(
        self,
        data: Application | DataFrame,
        months: Months,
        months_on_book: ArrayLike | None = None,
    ) -> Floats:
        """Compute the probability of early repayment in full within each of `months`.

        Args:
            data: One application, or a frame.
            months: Numbers of months.
            months_on_book: As for `predict_cumulative_pd`.

        Returns:
            An array of rows × months or, for one application, of months.

        Raises:
            SettingsError: A month is invalid, or the model has a single horizon.
            DataError: A field is missing, or any row cannot be scored.
        """
        require_term_structure(self.artifact.model, "prepayment")
        return self._predict_months(data, months, months_on_book, is_prepayment=True)

    @overload
    def score(self, data: Application, *, term_structure: bool = False) -> Score: ...
    @overload
    def score(
        self,
        data: _FrameT,
        *,
        months: Months | None = None,
        months_on_book: ArrayLike | None = None,
    ) -> _FrameT: ...
    def score(
        self,
        data: Application | _FrameT,
        *,
        term_structure: bool = False,
        months: Months | None = None,
        months_on_book: ArrayLike | None = None,
    ) -> Score | _FrameT:
        """Compute the PD, log-odds, points, grade and warnings.

        Args:
            data: One application, or a frame.
            term_structure: For one application, add the lifetime PD and the monthly curves.
            months: For a frame, add `pd_N` for each number N, `lifetime_pd` and
                `first_extrapolated_month`.
            months_on_book: For a frame, the age of open loans, from which those PDs then count.
                It is a column name, a number, or a number for each row.

        Returns:
            The application's score, or a frame in which each rejected row has an `error`.

        Raises:
            SettingsError: A month is invalid, or a single-horizon model has no PD for it.
            DataError: A field is missing, or a single application cannot be scored.
        """
        table_months = self._parse_months(data, term_structure, months, months_on_book)
        if isinstance(data, Mapping):
            return self._score_application(data, term_structure)[0]
        return self._score_frame(data, table_months)

    @overload
    def explain(self, data: Application, *, term_structure: bool = False) -> Score: ...
    @overload
    def explain(
        self,
        data: _FrameT,
        *,
        months: Months | None = None,
        months_on_book: ArrayLike | None = None,
    ) -> _FrameT: ...
    def explain(
        self,
        data: Application | _FrameT,
        *,
        term_structure: bool = False,
        months: Months | None = None,
        months_on_book: ArrayLike | None = None,
    ) -> Score | _FrameT:
        """Compute the score, the baseline and each field's contribution to the log-odds.

        Args:
            data: One application, or a frame.
            term_structure: As for `score`.
            months: As for `score`.
            months_on_book: As for `score`.

        Returns:
            The result of `score`, with the baseline and the contributions.

        Raises:
            SettingsError: A month is invalid, or a single-horizon model has no PD for it.
            DataError: A field is missing, or a single application cannot be scored.
        """
        table_months = self._parse_months(data, term_structure, months, months_on_book)
        if isinstance(data, Mapping):
            return self._score_application(data, term_structure, explain=True)[0]
        return self._score_frame(data, table_months, explain=True)

    @overload
    def decide(
        self, data: Application, *, term_structure: bool = False, **pricing: Unpack[PricingTerms]
    ) -> DecidedApplication: ...
    @overload
    def decide(
        self,
        data: _FrameT,
        *,
        months: Months | None = None,
        months_on_book: ArrayLike | None = None,
        **pricing: Unpack[PricingTerms],
    ) -> _FrameT: ...
    def decide(
        self,
        data: Application | _FrameT,
        *,
        term_structure: bool = False,
        months: Months | None = None,
        months_on_book: ArrayLike | None = None,
        **pricing: Unpack[PricingTerms],
    ) -> DecidedApplication | _FrameT:
        """Compute the score, and the decision with its reasons.

        Args:
            data: One application, or a frame.
            term_structure: As for `score`.
            months: As for `score`.
            months_on_book: As for `score`.
            pricing: `cost_false_negative` and `cost_false_positive`; or `exposure`, `lgd` and
                `profit`; or `threshold`; each with an optional `horizon_months`. Or a loan's
                `amount`, `term_months`, `annual_rate`, `lgd`, `discount_rate` and optional `cost`.
                For a frame, each is a number or a column name.

        Returns:
            A dict with `score` and `decision`, or a frame with the columns of both.

        Raises:
            SettingsError: `pricing` is incomplete or invalid, or the model has no PD for a month.
            DataError: A field is missing, or a single application cannot be scored.
        """
        terms = TablePricing(cast(Mapping[str, float | str], pricing))
        terms.validate(self.artifact.model)
        table_months = self._parse_months(data, term_structure, months, months_on_book)
        if not isinstance(data, Mapping):
            return self._score_frame(data, table_months, terms)
        if terms.columns:
            raise SettingsError(
                f"pricing for one application takes numbers, not columns; got {pricing}."
            )
        score, decision = self._score_application(data, term_structure, terms.constant)
        assert decision is not None
        return {"score": score, "decision": decision}

    @cached_property
    def _engine(self) -> DecisionEngine:
        return DecisionEngine(Scorer(self.artifact.model))

    @cached_property
    def _encoder(self) -> FrameEncoder:
        return FrameEncoder(self._engine.scorer, self._options)

    def _parse_months(
        self,
        data: Application | DataFrame,
        term_structure: bool,
        months: Months | None,
        months_on_book: ArrayLike | None,
    ) -> TableMonths | None:
        """Validate the term structure's arguments. Return those for a frame, if any are given."""
        if term_structure:
            require_term_structure(self.artifact.model, "a term structure")
            if not isinstance(data, Mapping):
                raise SettingsError(
                    "term_structure is for one application. For a frame, give months=[12, 36]."
                )
        if months is None and months_on_book is None:
            return None
        if isinstance(data, Mapping):
            raise SettingsError(
                "months and months_on_book are for a frame. For one application, give "
                "term_structure=True, or call predict_cumulative_pd."
            )
        return TableMonths(self.artifact.model, months, months_on_book, _count_rows(data))

    def _predict_months(
        self,
        data: Application | DataFrame,
        months: Months,
        months_on_book: ArrayLike | None,
        is_prepayment: bool,
    ) -> Floats:
        model, engine = self.artifact.model, self._engine
        table_months = TableMonths(model, months, months_on_book, _count_rows(data))

        def predict_chunk(table: Table, coded: Floats, errors: dict[str, Bools]) -> Floats:
            selection = table_months.select(table, errors)
            scores = self._score_chunk(table, coded, errors)
            if model.term_structure is None:  # The only valid month is the horizon.
                return np.tile(scores.pd[:, None], len(selection.months))
            return engine.monthly_scorer.predict_months(
                coded, scores.log_odds, scores.pd, selection, is_prepayment
            )

        if not isinstance(data, Mapping):
            return np.concatenate(
                self._encoder.map_chunks(predict_chunk, data, months=table_months)
            )
        if table_months.columns:
            raise SettingsError(
                f"months_on_book for one application takes a number; got {months_on_book!r}."
            )
        table = Table(NO_COLUMNS, np.arange(1), "the application")
        probabilities: Floats = predict_chunk(table, engine.scorer.encode([data]), {})[0]
        return probabilities

    def _score_application(
        self,
        application: Application,
        term_structure: bool = False,
        pricing: Pricing | None = None,
        explain: bool = False,
    ) -> tuple[Score, Decision | None]:
        coded = self._engine.scorer.encode([application])
        (result,) = self._engine.build_rows(coded, [pricing], [explain], [bool(term_structure)])
        if result.score is None:
            raise DataError("; ".join(error["message"] for error in result.errors))
        return result.score, result.decision

    def _score_frame(
        self,
        frame: _FrameT,
        months: TableMonths | None,
        pricing: TablePricing | None = None,
        explain: bool = False,
    ) -> _FrameT:
        index = cast(Frame, frame).index if is_pandas(frame) else None

        def score_chunk(table: Table, coded: Floats, errors: dict[str, Bools]) -> Frame:
            prices = pricing.price(table) if pricing else None
            selection = months.select(table, errors) if months else None
            columns = self._engine.build_table(coded, prices, explain, errors, selection)
            if index is None:
                return to_polars(columns)
            is_full_frame = len(table) == len(index)
            return to_pandas(columns, index if is_full_frame else index[table.lines])

        first, *rest = self._encoder.map_chunks(score_chunk, frame, pricing, months)
        concat = pl.concat if index is None else import_module("pandas").concat
        return cast(_FrameT, concat([first, *rest]) if rest else first)

    def _score_chunk(self, table: Table, coded: Floats, errors: dict[str, Bools]) -> Scores:
        """Return the scores of `table`, or raise DataError for its first invalid row."""
        scorer = self._engine.scorer
        scores = scorer.score(coded)
        if scores.worst.max(initial=0) >= REJECTED or any(map(np.any, errors.values())):
            is_rejected = scores.worst >= REJECTED
            row = int(np.argmax(np.logical_or.reduce([is_rejected, *errors.values()])))
            messages = scorer.get_messages(scores, row) if is_rejected[row] else []
            causes = [error["message"] for error in messages]
            causes += [
                message.rstrip(".") for message, has_error in errors.items() if has_error[row]
            ]
            hint = " `score` gives the PDs of the other rows, and an error for each such row."
            raise DataError(
                f"Cannot score {table.describe_row(row)}: {'; '.join(causes)}."
                + (hint if len(table) > 1 else "")
            )
        return scores


def _count_rows(data: Application | DataFrame) -> int:
    """Return the length of a frame, or 0 for an application, a lazy frame or a path."""
    return int(getattr(data, "shape", [0])[0])


def _to_store(store: StoreLike) -> Store:
    return store if isinstance(store, Store) else Store(store)
