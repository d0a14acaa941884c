"""The aggregates and inputs of the report's strategy calculator, `templates/calculator.js`.

Expected profit is linear in a loan's PD and in its monthly curves. The means of a band of PDs
therefore give the exact profit of any cut-off between two bands.
"""

import numpy as np

from pdscore.scoring.model import MAX_TERM_MONTHS
from pdscore.scoring.odds import sigmoid
from pdscore.scoring.pricing import (
    FRACTION_KEYS,
    AnnuityPricing,
    CostPricing,
    LoanPricing,
    Pricing,
)
from pdscore.scoring.scale import Scale
from pdscore.scoring.stats.histogram import BINS_PER_LOG_ODDS, ScoreHistogram, assign_fine_bins
from pdscore.scoring.term_structure import TermScorer
from pdscore.scoring.values import Floats, Ints
from pdscore.training.data.dataset import create_generator
from pdscore.training.evaluation.figures import ReportData
from pdscore.training.evaluation.metrics import ScoredLoans
from pdscore.training.evaluation.sample import Sample

MIN_BAND_ROWS = 10
"""The minimum effective row count of a band, so that no band discloses one applicant."""
_MAX_BANDS = 100
_MAX_CURVE_CELLS = 10_000
"""Bands × months over all terms, which bounds the page size."""
_MAX_CURVE_ROWS = 100_000
_MAX_TERMS = 5
_MIN_CURVE_MONTHS = 84
_PARTS_PER_UNIT = 1_000_000

_KINDS: dict[str, tuple[str, type[Pricing]]] = {
    "costs": ("The cost of each mistake", CostPricing),
    "loan": ("Exposure and profit", LoanPricing),
    "annuity": ("A loan’s terms", AnnuityPricing),
}
_LABELS = {
    "cost_false_negative": "Cost of a default",
    "cost_false_positive": "Cost of a lost good loan",
    "exposure": "Exposure",
    "profit": "Profit if repaid",
    "amount": "Amount",
    "term_months": "Term (months)",
    "annual_rate": "Annual rate (%)",
    "lgd": "Loss given default (%)",
    "discount_rate": "Discount rate (%)",
    "cost": "Cost to make the loan",
}


def describe_calculator(
    stored: ScoreHistogram, sample: Sample | None, scale: Scale
) -> ReportData | None:
    """Return the calculator's aggregates, or None if there are too few rows for one band.

    Args:
        stored: The version's held-out histogram, which is used if `sample` is None.
        sample: The applications to price.
        scale: The scale of the cut-offs' points.

    Returns:
        `bands`, lowest PD first, and `terms`: each loan term's own bands, with monthly curves.
        `terms` is empty without `sample` or a term structure.
    """
    # A shift to the base rate can move two stored entries into one fine bin.
    histogram = _build_histogram(sample.scored) if sample else stored.to_fine_bins()
    bands = _describe_bands(histogram, _find_cut_offs(histogram, _MAX_BANDS), scale)
    if not bands:
        return None
    structure = sample and sample.version.model.term_structure
    return {
        "bands": bands,
        "terms": _describe_terms(sample, scale) if sample and structure else [],
        "has_term_field": bool(structure and structure.term),
    }


def describe_inputs(strategy: ReportData) -> list[ReportData]:
    """Return each kind of pricing that `strategy` supports, with its inputs' bounds and values."""
    terms = strategy["pricing"]["terms"] if strategy["pricing"] else {}

    def describe_input(key: str, schema: ReportData) -> ReportData:
        bounds, value = schema.get("anyOf", [schema])[0], terms.get(key)
        factor = 100 if key in FRACTION_KEYS else 1
        return {
            "key": key,
            "label": _LABELS[key],
            "factor": factor,
            "min": factor * bounds["minimum"],
            "max": factor * bounds["maximum"],
            "is_required": "default" not in schema,
            "value": f"{factor * value:.12g}" if isinstance(value, int | float) else "",
        }

    kinds = [
        {
            "name": name,
            "label": label,
            "is_selected": bool(terms) and terms.keys() <= kind.model_fields.keys(),
            "inputs": [
                describe_input(key, schema)
                for key, schema in kind.model_json_schema()["properties"].items()
                if key != "horizon_months"
            ],
        }
        for name, (label, kind) in _KINDS.items()
    ]
    return [kind for kind in kinds if kind["name"] != "annuity" or strategy["calculator"]["terms"]]


def _build_histogram(scored: ScoredLoans) -> ScoreHistogram:
    outcomes = scored.outcomes
    histogram = ScoreHistogram.from_rows(scored.log_odds, outcomes.defaults, outcomes.weights)
    return histogram.to_fine_bins()


def _find_cut_offs(histogram: ScoreHistogram, max_band_count: int) -> Floats:
    """Return each band's highest log-odds: the edge of a fine bin, and ∞ for the last band."""
    loans, squared = histogram.loans, histogram.goods_squared + histogram.defaults_squared
    edges = assign_fine_bins(histogram.log_odds) / BINS_PER_LOG_ODDS
    quantiles = np.floor(np.cumsum(loans) / loans.sum() * max_band_count + 1e-9)

    def has_min_rows(entries: slice) -> bool:
        return bool(loans[entries].sum() ** 2 >= MIN_BAND_ROWS * squared[entries].sum() > 0)

    cut_offs, start = [], 0
    for end in (np.flatnonzero(np.diff(quantiles, prepend=0)) + 1).tolist():
        if has_min_rows(slice(start, end)) and has_min_rows(slice(end, None)):
            cut_offs.append(edges[end - 1])
            start = end
    return np.array([*cut_offs, np.inf] if has_min_rows(slice(start, None)) else [])


def _describe_bands(histogram: ScoreHistogram, cut_offs: Floats, scale: Scale) -> list[ReportData]:
    if not len(cut_offs):
        return []
    bands = histogram.merge_bins(cut_offs.searchsorted(histogram.log_odds))
    columns = {
        "cut_off": [*sigmoid(cut_offs[:-1]).tolist(), 1.0],
        "points": [*scale.compute_points(cut_offs[:-1]).round(3).tolist(), None],
        "share": (bands.loans / bands.loans.sum()).round(9).tolist(),
        "mean_pd": bands.pd.round(9).tolist(),
        "default_rate": (bands.defaults / bands.loans).round(9).tolist(),
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _describe_terms(sample: Sample, scale: Scale) -> list[ReportData]:
    """Return the bands of the most frequent terms. Without a term field, one entry has all rows."""
    scored, coded, term_scorer = sample.scored, sample.coded, TermScorer(sample.version.model)
    if len(scored) > _MAX_CURVE_ROWS:
        rows = create_generator("calculator").choice(len(scored), _MAX_CURVE_ROWS, replace=False)
        scored, coded = scored.take(rows), coded.take(rows, axis=1)
    terms = term_scorer.read_terms(coded)
    if not term_scorer.structure.term:
        month_count = max(2 * term_scorer.structure.observed_months, _MIN_CURVE_MONTHS)
        terms = np.full(len(terms), min(month_count, MAX_TERM_MONTHS))
    values, counts = np.unique(terms, return_counts=True)
    common_terms = np.sort(values[np.argsort(-counts, kind="stable")[:_MAX_TERMS]]).tolist()
    max_band_count = min(_MAX_CURVE_CELLS // sum(common_terms), _MAX_BANDS)
    descriptions = []
    for months in common_terms:
        rows = np.flatnonzero(terms == months)
        loans = scored.take(rows)
        histogram = _build_histogram(loans)
        cut_offs = _find_cut_offs(histogram, max_band_count)
        if bands := _describe_bands(histogram, cut_offs, scale):
            curves = _average_curves(term_scorer, coded.take(rows, axis=1), loans, cut_offs, months)
            for band, (default, prepayment) in zip(bands, curves.tolist(), strict=True):
                band |= {"default_ppm": default, "prepayment_ppm": prepayment}
            descriptions.append({"months": months, "rows": len(rows), "bands": bands})
    return descriptions


def _average_curves(
    term_scorer: TermScorer, coded: Floats, loans: ScoredLoans, cut_offs: Floats, month_count: int
) -> Ints:
    """Return bands × (default, prepayment) × months of mean probabilities, in parts per million."""
    bands, weights = cut_offs.searchsorted(loans.log_odds), loans.outcomes.loan_weights
    weights = weights / np.bincount(bands, weights)[bands]
    cumulative = np.zeros((2, month_count + 1, len(cut_offs)))
    for rows, curves in term_scorer.iter_curves(coded, loans.log_odds):
        band_weights = (bands[rows, None] == np.arange(len(cut_offs))) * weights[rows, None]
        cumulative += (
            np.stack([curves.default, curves.prepayment])[:, : month_count + 1] @ band_weights
        )
    # Rounding before differencing keeps the errors from accumulating over the months.
    parts = (cumulative * _PARTS_PER_UNIT).round().astype(np.intp)
    return np.diff(parts, axis=1).transpose(2, 0, 1)
