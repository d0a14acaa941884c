"""A version's out-of-sample checks, metrics and counts.

`Metrics` holds the summary metrics, which the service also shows. `Evidence` holds the aggregates
from which the validation report is built. Neither holds an applicant's row.
"""

import math
from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from pdscore.scoring.scale import Scale
from pdscore.scoring.stats.calibration import DefaultRate, compute_histogram_rates
from pdscore.scoring.stats.estimate import Estimate
from pdscore.scoring.stats.histogram import ScoreHistogram
from pdscore.scoring.values import Floats, Frozen, Ints

_BAND_COUNT = 10


def _map_to_schema(runtime_type: type, schema: type[Frozen]) -> tuple[object, object]:
    """Return annotations that store a dataclass's fields, in order, under the keys of `schema`."""

    def load(value: object) -> object:
        is_loaded = isinstance(value, runtime_type)
        return value if is_loaded else runtime_type(*vars(schema.model_validate(value)).values())

    def dump(value: Any) -> Frozen:
        return schema.model_construct(**dict(zip(schema.model_fields, astuple(value), strict=True)))

    return PlainValidator(load, json_schema_input_type=schema), PlainSerializer(dump, schema)


class _EstimateSchema(Frozen):
    value: float
    variance: float


class _DefaultRateSchema(Frozen):
    loans: float
    defaults: float
    mean_pd: float
    effective_loans: float
    effective_loans_for_test: float


_LOAD_ESTIMATE, _DUMP_ESTIMATE = _map_to_schema(Estimate, _EstimateSchema)
_LOAD_RATE, _DUMP_RATE = _map_to_schema(DefaultRate, _DefaultRateSchema)
StoredEstimate = Annotated[Estimate, _LOAD_ESTIMATE, _DUMP_ESTIMATE]
StoredDefaultRate = Annotated[DefaultRate, _LOAD_RATE, _DUMP_RATE]


class Check(Frozen):
    """The result of one condition for becoming champion."""

    name: str
    passed: bool
    detail: str


class Metrics(Frozen):
    """The summary metrics. Under a base rate they describe the population, not the sample."""

    judged_on: Literal["held-out", "out-of-fold"]
    rows: int
    defaults: int
    auc: float
    pr_area: float
    log_loss: float
    mean_pd: float
    observed_rate: float
    unknown_rows: int
    """Rows with a value that training never saw, which was scored at its field's average."""
    checks: tuple[Check, ...]
    cautions: tuple[str, ...] = ()
    """Weaknesses that fail no check, each as a sentence."""


class Counts(Frozen):
    """Loans by outcome in fine bins of the PD as it is served. See `ScoreHistogram`."""

    log_odds: list[float]
    goods: list[float]
    defaults: list[float]
    goods_squared: list[float]
    defaults_squared: list[float]

    @classmethod
    def from_histogram(cls, histogram: ScoreHistogram) -> "Counts":
        return cls(**{name: getattr(histogram, name).tolist() for name in cls.model_fields})

    def to_histogram(self) -> ScoreHistogram:
        return ScoreHistogram(**{name: np.array(values) for name, values in self})


class Ranking(Frozen):
    """Discrimination metrics."""

    auc: StoredEstimate
    pr_area: float
    ks: float


class DefaultRates(Frozen):
    """Default rates and mean PDs, with effective sizes that allow for weights and groups."""

    overall: StoredDefaultRate
    grades: tuple[StoredDefaultRate, ...]
    """One for each grade of the model's scale. An empty grade has no loans."""
    bands: tuple[StoredDefaultRate, ...]
    """PD deciles."""

    @classmethod
    def from_pds(
        cls,
        pd: Floats,
        loans: Floats,
        scale: Scale,
        compute_rates: Callable[[Ints, int], list[DefaultRate]],
    ) -> "DefaultRates":
        """Group by grade and decile. `compute_rates` takes each entry's bin and the bin count."""
        quantiles = np.arange(1, _BAND_COUNT) / _BAND_COUNT
        edges = np.quantile(pd, quantiles, weights=loans, method="inverted_cdf")
        return cls(
            overall=compute_rates(np.zeros(len(pd), np.intp), 1)[0],
            grades=tuple(compute_rates(scale.find_grade_indices(pd), len(scale.grades))),
            bands=tuple(
                band for band in compute_rates(edges.searchsorted(pd), _BAND_COUNT) if band.loans
            ),
        )


class Performance(Frozen):
    """A model's metrics, computed exactly from labelled rows.

    Under a base rate they describe the population: defaults are reweighted to that rate. Format 1
    has no `rates`, and its metrics describe the sample, with the shift to the base rate undone.
    """

    rows: int
    defaults: int
    unknown_rows: int
    ranking: Ranking | None
    """Null if the rows have only one outcome."""
    mean_pd: float
    observed_rate: float
    log_loss: float
    brier: float
    slope: StoredEstimate | None
    design_effect: float
    """The factor by which groups raise the variance of the gap between default rate and PD."""
    base_rate_shift: float
    counts: Counts
    """Of the sample, before any reweighting to a base rate."""
    rates: DefaultRates | None = None

    def get_population_histogram(self) -> ScoreHistogram:
        """Return the counts, with defaults reweighted to the base rate if one was set."""
        return self.counts.to_histogram().scale_weights(1.0, math.exp(self.base_rate_shift))

    @property
    def overall(self) -> DefaultRate:
        """The population's default rate and mean PD, with the sample's effective size."""
        return self.get_default_rates(Scale()).overall

    def get_default_rates(self, scale: Scale) -> DefaultRates:
        """Return the stored rates or, for format 1, compute them with one design effect."""
        if self.rates:
            return self.rates
        histogram = self.get_population_histogram()
        return DefaultRates.from_pds(
            histogram.pd,
            histogram.loans,
            scale,
            partial(compute_histogram_rates, histogram, effect=self.design_effect),
        )


class FieldBin(Frozen):
    """The evaluated loans in one range, level, special code or null of a field."""

    label: str
    low: float | None = None
    high: float | None = None
    """A range holds the numbers above `low` and up to `high`. Other bins have neither."""
    kind: Literal["range", "level", "code", "missing", "unknown"]
    effect: float
    """The mean of the field's own curve in the bin, in log-odds."""
    rate: StoredDefaultRate


class FieldEffect(Frozen):
    """How much one field moves the log-odds, as standard deviations over training rows."""

    importance: float
    """Of its contribution, including its half of each pair term."""
    weight: float
    """Of its own curve."""
    spread_with_pca: float
    """Of the change in that curve from one resample to another."""
    spread_without_pca: float


class BiplotCell(Frozen):
    """Training rows that lie close together on the first two components."""

    first: float
    second: float
    rows: int
    mean_pd: float


class Structure(Frozen):
    """Field effects, interactions and biplot cells, measured on a sample of training rows."""

    rows: int = 0
    fields: dict[str, FieldEffect] = {}
    pairs: tuple[tuple[str, str, float], ...] = ()
    """Each pair of interacting fields, and the standard deviation of their pair terms' sum."""
    cells: tuple[BiplotCell, ...] = ()


class EventCount(Frozen):
    """Defaults or prepayments in some loan-months, beside the sum of the model's hazards."""

    label: str
    actual: float
    expected: float
    dispersion: float
    """The factor by which weights and groups raise the variance above a Poisson count's."""


class HorizonMetrics(Frozen):
    """Metrics of the cumulative PD within `months`, with censoring weights."""

    months: int
    known_loans: int
    rate: StoredDefaultRate
    auc: StoredEstimate | None
    brier: StoredEstimate


class CurveEvidence(Frozen):
    """The term structure against loans with durations. Each curve starts at month 0."""

    loans: int
    open_loans: int
    defaults_by_age: tuple[EventCount, ...]
    prepayments_by_age: tuple[EventCount, ...]
    defaults_by_grade: tuple[EventCount, ...]
    defaults_by_vintage: tuple[EventCount, ...]
    observed_pd: tuple[float, ...]
    """The Aalen–Johansen estimate, as is `observed_prepayment`."""
    observed_prepayment: tuple[float, ...]
    mean_pd: tuple[float, ...]
    mean_prepayment: tuple[float, ...]
    horizons: tuple[HorizonMetrics, ...]


class Evidence(Frozen):
    """The aggregates from which the validation report is built without a dataset."""

    performance: Performance
    structure: Structure = Structure()
    curves: CurveEvidence | None = None
    field_bins: dict[str, tuple[FieldBin, ...]] = {}
    """By field. Format 1 has none."""
