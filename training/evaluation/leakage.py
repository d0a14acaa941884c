"""Detect target leakage: columns that were populated after the outcome was known.

A near-perfect AUC stops training. A suspected field fails a check until the lender excludes it, or
confirms that it is known at decision time.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy

from pdscore.model_store.evidence import Check
from pdscore.scoring.errors import DataError
from pdscore.scoring.fields import CategoryField, Field, NumberField
from pdscore.scoring.stats.ranking import compute_auc
from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.training.data.codes import normalize_name
from pdscore.training.data.dataset import Dataset, create_generator
from pdscore.training.data.loans import Loans
from pdscore.training.data.split import FOLDS, assign_folds
from pdscore.training.evaluation.pair_leaks import find_candidate_pairs
from pdscore.training.fitting.fitted import OutOfFold
from pdscore.training.io.names import filter_matching_names, format_list
from pdscore.training.io.numbers import convert_to_numbers, holds_numbers
from pdscore.training.io.texts import is_opaque
from pdscore.training.io.vocabulary import BUILT_IN_VOCABULARY, Vocabulary, normalize_text
from pdscore.training.settings import Settings

_CERTAIN_AUC, _SUSPECT_AUC, _DIFFERING_AUC = 0.99, 0.9, 0.55
_SUSPECT_DEFAULT_ONLY_FRACTION = 0.2
_ROWS_PER_OUTCOME = 2_500
_BINS_PER_OUTCOME = 16
_MAX_PAIRED_FIELDS = 1_000
_MIN_PAIR_ROWS_PER_OUTCOME = 30

PASS_LEVEL = (
    f"No field, unless confirmed with --allow, has an AUC above {_SUSPECT_AUC} by itself or in a "
    f"ratio or difference with another, has values found in "
    f"{_SUSPECT_DEFAULT_ONLY_FRACTION:.0%} of defaults "
    "and in no good loan, or is named like a sampling weight or like something that follows a loan"
)

_WEIGHT_NAME = re.compile(
    r"((sample|sampling|samp|case|obs|row|design|survey) ?)?(weights?|wt|wgt|wght)|w|freq"
    r"|.*\b(sample|sampling|survey) (weights?|wt|wgt|wght)\b.*"
)
_WEIGHT_TOKEN = re.compile(r"\b(weights?|wt|wgt|wght|ipw|expansion)\b")
_COUNT_NAME = re.compile(r"((n|num|number of|count of) )?(n|count|cnt|loans|accounts|frequency)")


@dataclass(frozen=True)
class FieldStrength:
    """The univariate predictive strength of one field, and its signs of leakage."""

    name: str
    auc: float
    """Out of fold, ranking loans by the default rate of their level or range; or, if that is
    higher, by a number's own order."""
    default_only_fraction: float
    """The fraction of defaults in levels or ranges that have no good loans."""
    could_be_weight: bool
    has_outcome_name: bool = False
    pair_suspicion: str | None = None
    """The ratio or difference with another field that predicts the outcome, and its AUC."""

    @property
    def suspicion(self) -> str | None:
        """Why the field is a suspected leak, if it is."""
        if self.auc > _SUSPECT_AUC:
            return f"AUC {self.auc:.3f} by itself"
        if self.default_only_fraction >= _SUSPECT_DEFAULT_ONLY_FRACTION:
            return (
                f"{self.default_only_fraction:.0%} of defaults have values that good loans do not"
            )
        if self.pair_suspicion:
            return self.pair_suspicion
        if self.has_outcome_name:  # A leak that affects few loans does not show in the AUC.
            return "named like what follows a loan"
        if self.could_be_weight and _is_named_as_weight(self.name) and self.auc > _DIFFERING_AUC:
            return "named like a sampling weight, and differs by outcome"
        return None


def measure_field_strengths(
    training: Dataset,
    seed: int,
    vocabulary: Vocabulary = BUILT_IN_VOCABULARY,
    max_rows_per_outcome: int = _ROWS_PER_OUTCOME,
) -> list[FieldStrength]:
    """Measure each field of `training`, and return the results by descending AUC.

    AUC is independent of class balance, so each outcome is sampled. A sample can miss a rare
    value's good loans, so default-only values are confirmed on all rows.
    """
    defaults, rng = training.outcomes.defaults, create_generator("leakage")
    sampled = [rng.permutation(np.flatnonzero(class_rows)) for class_rows in (defaults, ~defaults)]
    rows = np.sort(np.concatenate([class_rows[:max_rows_per_outcome] for class_rows in sampled]))
    folds, strengths = assign_folds(training.outcomes, seed), []
    for field, coded in zip(training.fields, training.coded, strict=True):
        strength = _measure_strength(field, coded[rows], defaults[rows], folds[rows])
        if strength.default_only_fraction >= _SUSPECT_DEFAULT_ONLY_FRACTION:
            strength = _measure_strength(field, coded, defaults, folds)
        strengths.append(
            replace(strength, has_outcome_name=_is_outcome_name(field.name, vocabulary))
        )
    pair_rows = np.concatenate([class_rows[:_ROWS_PER_OUTCOME] for class_rows in sampled])
    for index, suspicion in _find_pair_suspicions(training, pair_rows, folds, strengths).items():
        strengths[index] = replace(strengths[index], pair_suspicion=suspicion)
    return sorted(strengths, key=lambda strength: -strength.auc)


def stop_on_leaking_field(strengths: Sequence[FieldStrength], settings: Settings) -> None:
    if strengths[0].auc >= _CERTAIN_AUC and not settings.allow_leak:
        raise _build_leak_error("A single field", strengths[0].auc, strengths)


def stop_on_leaking_model(
    scored: OutOfFold, training: Dataset, strengths: Sequence[FieldStrength], settings: Settings
) -> None:
    """Raise DataError on a near-perfect out-of-fold AUC: columns can leak in combination."""
    outcomes = training.outcomes.take(scored.rows)
    auc = compute_auc(scored.raw_log_odds, outcomes.defaults, outcomes.weights)
    if auc >= _CERTAIN_AUC and not settings.allow_leak:
        raise _build_leak_error("The model", auc, strengths)


def check_leaks(
    strengths: Sequence[FieldStrength], used: Collection[str], settings: Settings
) -> Check:
    """Fail if a field in `used` is a suspected leak that `settings` does not confirm."""
    suspects = [strength for strength in strengths if strength.suspicion]
    confirmed = filter_matching_names(
        [strength.name for strength in suspects], (*settings.allow, *settings.include)
    )
    unconfirmed = [
        strength
        for strength in suspects
        if strength.name not in confirmed and not settings.allow_leak
    ]
    if not any(strength.name in used for strength in unconfirmed):
        names = [strength.name for strength in suspects if strength.name in used]
        detail = f"suspected, and confirmed as known in time: {format_list(names)}"
        return Check(name="leaks", passed=True, detail=detail if names else "none suspected")
    # Also list unused suspects: one could replace a redundant suspect that is excluded.
    unconfirmed.sort(key=lambda strength: strength.name not in used)
    suspect_list = format_list(
        [f"{strength.name} ({strength.suspicion})" for strength in unconfirmed]
    )
    detail = (
        f"suspected leak in {suspect_list}. {_format_weight_hint(unconfirmed)}"
        "Leave such a column out with "
        "--exclude or, if it is known when a loan is decided, confirm it with --allow"
    )
    return Check(name="leaks", passed=False, detail=detail)


def find_weight_column(loans: Loans, names: Iterable[str], seed: int) -> str | None:
    """Return the first of `names` that training would suspect of being a sampling weight."""
    table, outcomes = loans.table, loans.outcomes
    if outcomes.defaults.all() or not outcomes.defaults.any():
        return None
    for name in names:
        if is_opaque(table.get_cells(name)) or not holds_numbers(table, name):
            continue
        values = convert_to_numbers(table, name).values
        if np.all(np.isfinite(values) & (values > 0)):
            column = Dataset((NumberField(name=name),), values[None], outcomes)
            (strength,) = measure_field_strengths(column, seed)
            if strength.could_be_weight and strength.suspicion and strength.auc > _DIFFERING_AUC:
                return name
    return None


def build_weight_notes(settings: Settings) -> list[str]:
    """Warn of excluded columns named like sampling weights, whose omission biases the PDs."""
    if settings.weight or settings.base_rate:
        return []
    return [
        f"{name} is excluded. If it is a sampling weight, give it as --weight: otherwise the PDs "
        "are those of the sample, and not of the population."
        for name in filter(_is_named_as_weight, settings.exclude)
    ]


def _find_pair_suspicions(
    training: Dataset, rows: Ints, folds: Ints, strengths: Sequence[FieldStrength]
) -> dict[int, str]:
    """Return the suspicion, by field index, for both fields of each leaking ratio or difference."""
    defaults = training.outcomes.defaults[rows]
    indices = [
        index
        for index, field in enumerate(training.fields)
        if isinstance(field, NumberField) and strengths[index].auc <= _SUSPECT_AUC
    ]
    if np.bincount(defaults, minlength=2).min() < _MIN_PAIR_ROWS_PER_OUTCOME:
        return {}
    indices = sorted(indices, key=lambda index: -strengths[index].auc)[:_MAX_PAIRED_FIELDS]
    coded = training.coded[np.ix_(np.array(indices, np.intp), rows)]
    suspicions: dict[int, str] = {}
    for pair in find_candidate_pairs(coded, defaults):
        first, second = indices[pair.first_index], indices[pair.second_index]
        if first in suspicions or second in suspicions:
            continue
        pair_auc = _measure_strength(
            training.fields[first], pair.compute_values(coded), defaults, folds[rows]
        ).auc
        # Two strong fields are stronger together. Their probits bound that, unless they cancel.
        probits = scipy.special.ndtri([strengths[first].auc, strengths[second].auc])
        explained_auc = min(scipy.special.ndtr(np.abs(probits).sum()), _CERTAIN_AUC)
        if pair_auc > max(_SUSPECT_AUC, explained_auc):
            expression = f"{strengths[first].name} {pair.operator} {strengths[second].name}"
            suspicions[first] = suspicions[second] = f"{expression} has AUC {pair_auc:.3f}"
    return suspicions


def _is_outcome_name(name: str, vocabulary: Vocabulary) -> bool:
    """Return whether `name` suggests a post-origination column, such as `recoveries`."""
    if vocabulary.has_extra_term("outcome", name):
        return True
    # In `target_days_past_due`, "past" does not mean history.
    normalized_name = re.sub(r"\bpast due\b", "overdue", normalize_text(name))
    return vocabulary.has_term("outcome", normalized_name) and not vocabulary.has_term(
        "not_outcome", normalized_name
    )


def _is_named_as_weight(name: str) -> bool:
    return bool(_WEIGHT_NAME.fullmatch(normalize_name(name)))


def _measure_strength(field: Field, coded: Floats, defaults: Bools, folds: Ints) -> FieldStrength:
    is_category = isinstance(field, CategoryField)
    bins = (
        np.nan_to_num(coded + 1).astype(np.intp) if is_category else _assign_bins(coded, defaults)
    )
    bin_count = bins.max() + 1
    counts = np.bincount((bins * FOLDS + folds) * 2 + defaults, None, bin_count * FOLDS * 2)
    counts = counts.reshape(bin_count, FOLDS, 2)
    totals = counts.sum(axis=1)
    out_of_fold_counts = totals[:, None] - counts
    rates = (out_of_fold_counts[..., 1] + defaults.mean()) / (out_of_fold_counts.sum(axis=2) + 1)
    outcomes = np.tile([False, True], rates.size)
    auc = compute_auc(rates.repeat(2), outcomes, counts.ravel().astype(np.float64))
    if not is_category:
        auc = max(
            auc, _compute_monotone_auc(totals[: -1 if np.isnan(coded).any() else None], totals)
        )

    goods, bads = totals.T
    # Among few loans, a range can lack good ones by chance. Among many, a few may be mislabelled.
    default_only_count = bads[(goods <= bads // 200) & (bads >= 5)].sum()
    is_reliable = default_only_count >= 20 and goods.sum() >= 300
    normalized_name = normalize_name(field.name)
    is_named = (
        _is_named_as_weight(normalized_name)
        or _WEIGHT_TOKEN.search(normalized_name)
        or _COUNT_NAME.fullmatch(normalized_name)
    )
    is_low_cardinality = np.sum(totals > 0) <= 12 or np.all(coded[defaults] == 1)
    could_be_weight = not is_category and bool(
        np.all(coded > 0) and (is_named or is_low_cardinality)
    )
    return FieldStrength(
        field.name, auc, default_only_count / bads.sum() * is_reliable, could_be_weight
    )


def _compute_monotone_auc(ordered_counts: Ints, all_counts: Ints) -> float:
    """Return the AUC of the bins' order, in the better direction. Nulls tie with every value.

    Both arrays are bins × (good loans, defaults), and `ordered_counts` lacks the bin of nulls.
    For a weak field, ranking bins by their noisy default rates understates the AUC.
    """
    goods, bads = ordered_counts.T
    goods_below_less_above = 2 * np.cumsum(goods) - goods - goods.sum()
    return float(0.5 + abs(bads @ goods_below_less_above) / (2 * all_counts.sum(axis=0).prod()))


@np.errstate(over="ignore")
def _assign_bins(values: Floats, defaults: Bools) -> Ints:
    """Bin `values` at the quantiles of each outcome, so that the minority is resolved too.

    Nulls have a bin of their own, and so has a value that many loans share.
    """
    edges = [np.array([np.nan])]
    for class_rows in (defaults, ~defaults):
        quantiles = np.sort(values[class_rows])
        if len(quantiles := quantiles[: quantiles.searchsorted(np.nan)]):
            edge_count = min(_BINS_PER_OUTCOME, len(quantiles) // 10) + 2
            quantiles = quantiles[np.linspace(0, len(quantiles) - 1, edge_count).astype(np.intp)]
            closing = np.r_[quantiles[1:][quantiles[1:] == quantiles[:-1]], quantiles[-1]]
            edges += [quantiles[:-1], np.nextafter(closing, np.inf)]
    return np.unique(np.concatenate(edges)).searchsorted(values, "right")


def _format_weight_hint(suspects: Sequence[FieldStrength]) -> str:
    return "".join(
        f"If {strength.name} is a sampling weight or a count of loans, "
        f"give --weight {strength.name} "
        f'(weight = "{strength.name}" in the config): excluding it would distort every PD. '
        for strength in suspects
        if strength.could_be_weight
    )


def _build_leak_error(subject: str, auc: float, strengths: Sequence[FieldStrength]) -> DataError:
    suspects = [strength for strength in strengths if strength.suspicion]
    pairs = list(dict.fromkeys(filter(None, (field.pair_suspicion for field in strengths))))
    strongest_count = 0 if pairs else 5
    shown = [
        strength
        for rank, strength in enumerate(strengths)
        if rank < strongest_count or strength.suspicion
    ][:50]
    strongest = ", ".join(f"{strength.name} ({strength.auc:.3f})" for strength in shown)
    lines = [
        f"Probable leak. {subject} ranks almost perfectly out of fold (AUC {auc:.3f}), which "
        "usually means that a column was filled in after the outcome.",
        _format_weight_hint(suspects).strip(),
        f"Two columns give it away together: {format_list(pairs)}." if pairs else "",
        f"The {'' if pairs else 'strongest and the '}suspected fields, with the AUC of each alone: "
        f"{strongest}.",
        "Leave leaks out with --exclude or, if all are known when a loan is decided, set "
        "allow_leak = true in the config.",
    ]
    return DataError("\n".join(filter(None, lines)))
