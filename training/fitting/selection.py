"""Rank fields by backward elimination, and explain why each was selected or dropped.

Near a fit the log-loss is quadratic, so the cost of dropping a field, with every other weight
refitted, follows from the covariance. Each field is thus evaluated given all the others.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pdscore.model_store.pipeline import FieldChoice
from pdscore.scoring.values import Floats, Ints
from pdscore.training.fitting.candidate import CandidateFit
from pdscore.training.fitting.logistic import add_penalty, compute_covariance

REDUNDANCY_THRESHOLD = 0.9
"""A field is redundant with one that reproduces this fraction of the variance of its effect."""
_MIN_CANCELLING_CORRELATION = 0.85
"""A field is also redundant with one whose effect has at least this negative correlation."""
_MAX_REDUNDANT_LOSS, _MAX_REDUNDANT_LOSS_FRACTION = 6.0, 0.01
"""A redundant field is retained if dropping it would add more absolute and relative log-loss."""
_REFIT_LOSS_FRACTION = 0.06
"""The approximation is refitted once dropped fields have raised the loss by this fraction."""
_NEGLIGIBLE_LOSS, _NEGLIGIBLE_LOSS_FRACTION = 0.5, 2e-4
"""A field is negligible if dropping it adds less than this absolute or relative log-loss."""
_CONSTRAINT_PRECISION = 1e6
"""The precision of a binding constraint, relative to that of the data."""


@dataclass(frozen=True)
class FieldRanking:
    names: list[str]
    """The field names, strongest first, without redundant fields."""
    scores: dict[int, Floats]
    """The validation log-odds of the leading fields, for each requested count."""


def list_candidate_counts(min_count: int, max_count: int, max_fields: int | None) -> list[int]:
    """Return field counts from `min_count` to `max_count`, in geometrically growing steps."""
    counts = [min_count]
    while counts[-1] < max_count:
        counts.append(min(counts[-1] + max(counts[-1] // 7, 1), max_count))
    return sorted({*counts, min(max_fields or max_count, max_count)})


def rank_fields(
    fit: CandidateFit, forced: Collection[str], counts: Sequence[int], monotone: bool
) -> FieldRanking:
    """Drop redundant fields, then repeatedly the weakest. `forced` fields are never dropped."""
    approximation = _Approximation(fit.apply_shapes(turns=False) if monotone else fit)
    _drop_redundant_fields(approximation, forced)
    scores = {
        count: approximation.predict_validation()
        for count in counts
        if count >= len(approximation.names)
    }
    dropped = []
    while len(approximation.names) > counts[0]:
        if approximation.is_stale:
            fit = approximation.refit()
            approximation = _Approximation(fit.apply_shapes(turns=False) if monotone else fit)
        dropped.append(approximation.find_weakest_field(forced))
        approximation.drop_field(dropped[-1])
        if len(approximation.names) in counts:
            scores[len(approximation.names)] = approximation.predict_validation()
    return FieldRanking(approximation.names + dropped[::-1], scores)


def drop_negligible_terms(fit: CandidateFit, forced: Collection[str], free: bool) -> CandidateFit:
    """Drop the fields and pairs whose effect is negligible under the shape constraints.

    If the shapes are `free`, accuracy has priority, so only the absolute limit applies.
    """
    approximation, min_cost = (
        _Approximation(fit),
        max(_NEGLIGIBLE_LOSS, 0.0 if free else _NEGLIGIBLE_LOSS_FRACTION * fit.loss),
    )
    for name in sorted(approximation.names, key=approximation.compute_drop_cost):
        if (
            name not in forced
            and len(approximation.names) > 1
            and approximation.compute_drop_cost(name) < min_cost
        ):
            approximation.drop_field(name)
    active = abs(fit.coefficients[1 + fit.columns.main_effect_count :]) > 1e-5
    if active.all() and approximation.names == fit.columns.names:
        return fit
    return fit.select_fields(approximation.names, active).refit()


def _drop_redundant_fields(approximation: "_Approximation", forced: Collection[str]) -> None:
    names, is_redundant = (
        list(approximation.names),
        _compute_redundancy(approximation.fit) >= REDUNDANCY_THRESHOLD,
    )
    is_redundant |= _compute_effect_correlations(approximation.fit) <= -_MIN_CANCELLING_CORRELATION
    # A many-level category can reproduce a number that cannot reproduce it. The weaker one goes.
    fields = [encoding.nodes.field for encoding in approximation.fit.columns.encodings]
    is_redundant |= (is_redundant & [field.kind == "category" for field in fields]).T
    max_loss = max(
        _MAX_REDUNDANT_LOSS,
        _MAX_REDUNDANT_LOSS_FRACTION * approximation.fit.loss / approximation.fit.dispersion,
    )
    candidates = {name for name, row in zip(names, is_redundant, strict=True) if row.any()} - set(
        forced
    )
    for name in sorted(sorted(candidates), key=approximation.compute_adjusted_cost):
        has_substitute = is_redundant[names.index(name), np.isin(names, approximation.names)].any()
        if has_substitute and approximation.compute_prediction_change(name) < max_loss:
            approximation.drop_field(name)


def _compute_main_effects(fit: CandidateFit) -> tuple[Floats, Floats]:
    """Return fields × columns of main-effect weights, and the covariance of those columns."""
    columns, hessian = fit.columns, fit.hessian
    main_effects = slice(1, 1 + columns.main_effect_count)
    centred = (
        hessian[main_effects, main_effects]
        - np.outer(hessian[main_effects, 0], hessian[0, main_effects]) / hessian[0, 0]
    )
    effects = (
        columns.field_column_mask[:, : columns.main_effect_count] * fit.coefficients[main_effects]
    )
    return effects, centred


def _compute_effect_correlations(fit: CandidateFit) -> Floats:
    effects, centred = _compute_main_effects(fit)
    covariances = effects @ centred @ effects.T
    deviations = np.sqrt(covariances.diagonal().clip(0) + 1e-6)
    correlations: Floats = covariances / np.outer(deviations, deviations)
    return correlations


def _compute_redundancy(fit: CandidateFit) -> Floats:
    """Return fields × fields: the fraction of row effect variance that a column reproduces."""
    columns, (effects, centred) = fit.columns, _compute_main_effects(fit)
    covariances = effects @ centred
    reproduced = np.zeros((len(effects),) * 2)
    for field, span in enumerate(columns.spans):
        if span.stop > span.start:
            gram = add_penalty(centred[span, span], np.zeros(span.stop - span.start))
            solved = np.linalg.solve(gram, covariances[:, span].T)
            reproduced[:, field] = np.einsum("ij,ji->i", covariances[:, span], solved)
    np.fill_diagonal(reproduced, 0.0)
    fractions: Floats = reproduced / (np.einsum("ij,ij->i", covariances, effects)[:, None] + 1e-6)
    return fractions


class _Approximation:
    """The quadratic approximation at a fit, from which fields can be dropped one by one."""

    def __init__(self, fit: CandidateFit) -> None:
        self.fit, self.names = fit, fit.columns.names
        self._coefficients, self._dispersion = fit.coefficients.copy(), fit.dispersion
        self._terms = dict(zip(self.names, fit.columns.field_column_mask, strict=True))
        self._is_active = np.ones(len(fit.columns), bool)
        # A binding constraint is assumed to stay binding, so it acts as a very large penalty.
        binding = fit.constraints[fit.binding]
        self._binding = np.c_[np.zeros(len(binding)), binding]
        self._covariance = compute_covariance(fit.hessian, fit.ridge)
        if len(binding):
            cross_covariance = self._binding @ self._covariance
            constraint_covariance = cross_covariance @ self._binding.T
            constraint_covariance += np.diag(
                np.diag(constraint_covariance) / _CONSTRAINT_PRECISION + 1e-300
            )
            self._covariance -= cross_covariance.T @ np.linalg.solve(
                constraint_covariance, cross_covariance
            )
        self._adjusted_costs: dict[str, float] = {}
        self._loss_budget = _REFIT_LOSS_FRACTION * fit.loss

    @property
    def is_stale(self) -> bool:
        return self._loss_budget < 0

    def compute_drop_cost(self, name: str) -> float:
        """Return the penalized log-likelihood lost by dropping field `name` and its pairs."""
        terms = self._get_term_indices(name)
        return float(self._coefficients[terms] @ self._solve_block(terms)) / 2

    def compute_adjusted_cost(self, name: str) -> float:
        """Return the drop cost minus that of noise with the same degrees of freedom."""
        terms = self._get_term_indices(name)
        if not len(terms):  # It never varies among these rows.
            return -np.inf
        degrees_of_freedom = 1 - self.fit.penalty * self._covariance[terms, terms]
        binding_count = np.count_nonzero(self._binding[:, terms].any(axis=1))
        return (
            self.compute_drop_cost(name) / self._dispersion
            - max(float(degrees_of_freedom.sum()) - binding_count, 0.0) / 2
        )

    def compute_prediction_change(self, name: str) -> float:
        """Return the unpenalized log-likelihood that the PDs would lose without field `name`."""
        terms = self._get_term_indices(name)
        step = self._solve_block(terms) @ self._covariance[terms]
        return float(step @ self.fit.hessian @ step) / 2 / self._dispersion

    def find_weakest_field(self, forced: Collection[str]) -> str:
        """Return the weakest field, recomputing lazily: a drop mostly strengthens the others."""
        names = [name for name in self.names if name not in forced]
        recomputed: set[str] = set()
        while (
            name := min(names, key=lambda candidate: self._adjusted_costs.get(candidate, -np.inf))
        ) not in recomputed:
            self._adjusted_costs[name] = self.compute_adjusted_cost(name)
            recomputed.add(name)
        return name

    def drop_field(self, name: str) -> None:
        terms = self._get_term_indices(name)
        self._loss_budget -= self.compute_drop_cost(name)
        covariance_rows = self._covariance[terms]
        self._coefficients -= self._solve_block(terms) @ covariance_rows
        self._covariance -= covariance_rows.T @ np.linalg.solve(
            self._get_covariance_block(terms), covariance_rows
        )
        self._is_active[terms - 1] = False
        self._coefficients[1:] *= self._is_active
        self.names.remove(name)

    def predict_validation(self) -> Floats:
        return self.fit.predict_validation(self._coefficients)

    def refit(self) -> CandidateFit:
        fit = replace(self.fit, coefficients=self._coefficients).select_fields(self.names)
        return fit.refit().update_hessian()

    def _get_term_indices(self, name: str) -> Ints:
        return 1 + np.flatnonzero(self._terms[name] & self._is_active)

    def _get_covariance_block(self, terms: Ints) -> Floats:
        return (
            self._covariance[np.ix_(terms, terms)] + np.eye(len(terms)) * 1e-12 / self.fit.penalty
        )

    def _solve_block(self, terms: Ints) -> Floats:
        return np.linalg.solve(self._get_covariance_block(terms), self._coefficients[terms]).astype(
            np.float64
        )


def explain_selection(
    names: Sequence[str],
    initial_fit: CandidateFit,
    final_fit: CandidateFit,
    over_cap: Collection[str],
    forced: Collection[str],
) -> tuple[FieldChoice, ...]:
    """Explain the selection outcome of each of `names`, from the fits before and after it.

    `over_cap` lists the fields that only `max_fields` excludes.
    """
    return (
        *_explain_selected(final_fit, forced),
        *_explain_dropped(names, initial_fit, final_fit.columns.names, over_cap),
    )


def _explain_selected(fit: CandidateFit, forced: Collection[str]) -> Iterator[FieldChoice]:
    approximation, loss = _Approximation(fit), fit.loss
    fractions = {name: approximation.compute_drop_cost(name) / loss for name in approximation.names}
    fixed = {encoding.name for encoding in fit.columns.encodings if encoding.offset is not None}
    for name, fraction in sorted(fractions.items(), key=lambda item: -item[1]):
        reason = f"Without it, training log-loss would be about {100 * fraction:.2g}% higher."
        if fraction >= 0.995:
            reason = "Without it, training log-loss would at least double."
        elif fraction < 1e-5:
            reason = "Without it, training log-loss would hardly change."
        if name in fixed:
            yield FieldChoice(name=name, cause="forced", why="The settings fix its points.")
        elif name in forced:
            yield FieldChoice(name=name, cause="forced", why=f"The settings include it. {reason}")
        else:
            yield FieldChoice(name=name, cause="selected", why=reason)


def _explain_dropped(
    names: Sequence[str], initial_fit: CandidateFit, selected: list[str], over_cap: Collection[str]
) -> Iterator[FieldChoice]:
    considered = initial_fit.columns.names
    redundancy = dict(
        zip(
            considered,
            _compute_redundancy(initial_fit)[:, np.isin(considered, selected)],
            strict=True,
        )
    )
    for name in sorted(set(names) - set(selected)):
        if name not in redundancy:
            reason = f"Not among the {len(considered)} most promising of {len(names):,} fields."
            yield FieldChoice(name=name, cause="screened out", why=reason)
        elif name in over_cap:
            reason = f"Of some help, but less than the {len(selected)} fields that the cap allows."
            yield FieldChoice(name=name, cause="over max_fields", why=reason)
        elif (fraction := redundancy[name].max()) >= REDUNDANCY_THRESHOLD:
            substitute = selected[redundancy[name].argmax()]
            reason = (
                f"It is redundant: {substitute} can reproduce {min(fraction, 1):.0%} of its effect."
            )
            yield FieldChoice(name=name, cause="redundant", why=reason, redundant_with=substitute)
        else:
            reason = "Too little gain on validation rows, beside the fields that were kept."
            yield FieldChoice(name=name, cause="adds nothing", why=reason)
