"""Choose the fields, shapes, pairs, penalty and components by validation log-loss."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from pdscore.model_store.pipeline import FieldsTrial, Selection, Trial
from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.values import Floats, Ints
from pdscore.training.data.dataset import Dataset
from pdscore.training.fitting.candidate import CandidateFit, fit_initial_candidate
from pdscore.training.fitting.components import ComponentSearch, Truncation
from pdscore.training.fitting.cross_validation import (
    MIN_MATERIAL_GAIN,
    MULTIPLE_TEST_Z,
    NEGLIGIBLE_GAIN,
    SINGLE_TEST_Z,
    CrossValidation,
    Stage,
    compute_standard_error,
)
from pdscore.training.fitting.fitted import OutOfFold
from pdscore.training.fitting.pairs import add_pairs
from pdscore.training.fitting.selection import (
    FieldRanking,
    drop_negligible_terms,
    explain_selection,
    list_candidate_counts,
    rank_fields,
)
from pdscore.training.fitting.shortlist import SCREENING_THRESHOLD, FieldScreen
from pdscore.training.io.names import format_list
from pdscore.training.options import DEFAULT_PAIRS, MAX_PAIRS
from pdscore.training.settings import FitSettings

_PAIR_ROUNDS, _PROBE_ROUNDS = (3, 10, 25, 55, 100, 150, 200), (10, 40)
"""The total of pairs after each round: of the search, and of the probe before selection."""
_MIN_ROUND_GROWTH = 1.3
"""A round is skipped unless it would multiply the probe's pairs by at least this."""
_MIN_ROUND_FILL = 0.8
"""A round that reaches less than this fraction of its pair count has exhausted the candidates."""
_EXEMPT_PAIRS = 10
"""The number of pairs that are exempt from the minimum gain per term."""
_FALSE_POSITIVE_RATE = 0.05
"""An upper bound on the fraction of field pairs that are significant by chance."""
_PENALTY_STEP, _MAX_PENALTY_STEPS = 2.0, 10
_MIN_GAIN_PER_TERM = 0.25
"""The validation log-likelihood that each field must add, and each pair after the first few."""
_MIN_RELATIVE_GAIN_PER_TERM = 7e-5
"""The minimum gain per term as a fraction of the total loss, used if it is larger."""
_MIN_OPPOSING_GAIN = 0.01
"""The relative gain that justifies curves which run against their fields' own default rates."""
_MIN_PROBE_GAIN = 0.01
"""The relative gain from one round of pairs that justifies searching for more."""

Progress = Callable[[str], None]


@dataclass(frozen=True)
class SearchResult:
    fit: CandidateFit
    """The fit to all training rows, or to a sample, with the chosen fields, pairs and penalty."""
    components: int
    selection: Selection
    trials: tuple[Trial, ...]
    out_of_fold: OutOfFold


class Search:
    def __init__(self, folds: CrossValidation, settings: FitSettings, progress: Progress) -> None:
        self._folds, self._settings, self._progress = folds, settings, progress
        self._names = [field.name for field in folds.dataset.fields]
        self._forced = set(settings.include) & set(self._names)
        self._selects_fields = settings.basis == "curves" or settings.max_fields is not None
        max_pairs = settings.pairs if settings.basis == "curves" else 0
        if max_pairs is None:
            max_pairs = MAX_PAIRS if settings.shapes == "free" else DEFAULT_PAIRS
        self._pair_rounds = sorted(
            {min(pair_count, max_pairs) for pair_count in _PAIR_ROUNDS} - {0}
        )
        self._selection = Selection()
        self._fields_over_cap: list[str] = []  # Fields excluded only by `max_fields`.
        self._losses_by_penalty: dict[float, Floats] = {}

    def run(self) -> SearchResult:
        initial = self._fit_initial_stage()
        stage = self._probe_pairs(initial)
        if self._selects_fields:
            stage = self._choose_fields(stage)
        stage = self._choose_shapes_and_pairs(stage)
        if self._selects_fields:
            stage = self._folds.apply_step(
                stage,
                partial(
                    drop_negligible_terms, forced=self._forced, free=self._settings.shapes == "free"
                ),
            )
        if self._settings.penalty is None:
            stage = self._choose_penalty(stage)
        if self._selects_fields:
            fields = explain_selection(
                self._names, initial.fits[0], stage.fits[0], self._fields_over_cap, self._forced
            )
            self._selection = self._selection.model_copy(update={"fields": fields})
        self._progress("Choosing the components")
        components = ComponentSearch(self._folds, stage, self._settings)
        chosen, truncations = components.run()
        trials = self._build_trials(chosen.fits[0], truncations)
        out_of_fold = components.predict_out_of_fold(chosen)
        return SearchResult(chosen.fits[0], chosen.counts[0], self._selection, trials, out_of_fold)

    def _fit_initial_stage(self) -> Stage:
        dataset, settings, screen = self._folds.dataset, self._settings, None
        if self._selects_fields and len(dataset.fields) > SCREENING_THRESHOLD:
            self._progress(f"Screening {len(dataset.fields):,} fields")
            screen = FieldScreen.from_dataset(dataset)
        self._progress("Encoding and fitting each fold")
        fit_fold = partial(_screen_and_fit, dataset, screen, settings)
        fits = self._folds.map(
            fit_fold, self._folds.validation_rows, range(len(self._folds.validation_rows))
        )
        if not all(len(fit.columns) for fit in fits):
            if fixed := [field.name for field in dataset.fields if field.constraints.points]:
                raise SettingsError(
                    f"There is nothing to fit: points fixes {format_list(fixed)}, and no other "
                    "field varies enough among the training rows. Add a field without points."
                )
            raise DataError("No field varies enough among the training rows to fit a model.")
        requested, column_count = settings.components, len(fits[0].columns)
        if requested and requested > column_count:
            raise SettingsError(
                f"components is {requested}, but the fields give {column_count} columns."
            )
        return self._folds.evaluate(fits)

    def _probe_pairs(self, initial: Stage) -> Stage:
        """Add free pairs if they gain enough, so that selection sees interaction-only fields."""
        if self._settings.shapes == "monotone" or not self._pair_rounds:
            return initial
        first_count, second_count = (
            min(pair_count, self._pair_rounds[-1]) for pair_count in _PROBE_ROUNDS
        )
        probe = self._folds.apply_step(
            initial, partial(add_pairs, max_pairs=first_count, free=True)
        )
        if probe.compute_gain(initial) < _MIN_PROBE_GAIN:
            return initial
        second_probe = self._folds.apply_step(
            probe, partial(add_pairs, max_pairs=second_count, free=True)
        )
        probe = second_probe if second_probe.is_better_than(probe, z_score=1) else probe
        return probe if probe.is_better_than(initial, SINGLE_TEST_Z) else initial

    def _choose_fields(self, stage: Stage) -> Stage:
        self._progress("Choosing the fields")
        max_fields, field_count = (
            self._settings.max_fields,
            max(len(fit.columns.names) for fit in stage.fits),
        )
        counts = list_candidate_counts(max(len(self._forced), 1), field_count, max_fields)
        monotone = self._settings.shapes == "monotone"
        rank = partial(rank_fields, forced=self._forced, counts=counts, monotone=monotone)
        rankings = self._folds.map(rank, stage.fits)
        ranked = rankings[0].names
        # Redundant fields are not ranked, so the larger counts may all give the same model.
        counts = counts[: bisect_left(counts, len(ranked)) + 1]
        losses = {
            k: self._folds.compute_losses([ranking.scores[k] for ranking in rankings])
            for k in counts
        }
        # The probe's few pairs understate a field's value when interactions are strong.
        best_count = _choose_field_count(losses, z_score=2 if stage.pairs else 1)
        count = min(best_count, max_fields or best_count)

        self._fields_over_cap = ranked[count:best_count]
        self._selection = Selection(
            losses=tuple(
                FieldsTrial(
                    fields=min(k, len(ranked)), log_loss=self._folds.compute_mean_loss(row_losses)
                )
                for k, row_losses in losses.items()
            )
        )

        def keep_top_fields(fit: CandidateFit, ranking: FieldRanking) -> CandidateFit:
            return fit.select_fields(ranking.names[:count]).refit().update_hessian()

        return self._folds.evaluate(self._folds.map(keep_top_fields, stage.fits, rankings))

    def _choose_shapes_and_pairs(self, probed: Stage) -> Stage:
        """Add shape-constrained pairs, unless free pairs are materially better."""
        if self._settings.shapes == "free":
            return self._add_pairs(probed, free=True)
        self._progress("Choosing the shapes")
        stage = self._folds.apply_step(probed, CandidateFit.drop_pairs) if probed.pairs else probed
        stage = self._choose_shapes(stage, binds_pairs=True)
        constrained = self._add_pairs(stage, free=False)
        if not probed.pairs:
            return constrained
        free = self._add_pairs(self._shape_main_effects(probed), free=True)
        gain = free.compute_gain(constrained)
        admitted = gain >= MIN_MATERIAL_GAIN and free.is_better_than(constrained, z_score=1)
        update = {"free_pairs": admitted, "free_pairs_gain": gain}
        self._selection = self._selection.model_copy(update=update)
        return free if admitted else constrained

    def _choose_shapes(self, stage: Stage, *, binds_pairs: bool) -> Stage:
        """Apply shapes. Curves may oppose their fields' trends only for a material gain."""
        turns = self._settings.shapes == "auto"
        apply_shapes = partial(CandidateFit.apply_shapes, turns=turns, binds_pairs=binds_pairs)
        lenient = self._folds.apply_step(stage, apply_shapes)
        if not any(fit.find_opposing_fields() for fit in lenient.fits):
            return lenient
        strict = self._folds.apply_step(stage, partial(apply_shapes, may_oppose=False))
        is_material = lenient.compute_gain(strict) >= _MIN_OPPOSING_GAIN
        return lenient if is_material and lenient.is_better_than(strict, SINGLE_TEST_Z) else strict

    def _shape_main_effects(self, probed: Stage) -> Stage:
        """Constrain the main effects beside free pairs.

        A paired field's curve is only a part of its effect, so it stays free if shapes
        significantly raise the validation loss.
        """
        shaped = self._choose_shapes(probed, binds_pairs=False)
        relaxed = self._folds.apply_step(shaped, CandidateFit.free_paired_fields)
        return relaxed if relaxed.is_better_than(shaped, SINGLE_TEST_Z) else shaped

    def _add_pairs(self, start: Stage, *, free: bool) -> Stage:
        """Add pairs in rounds, while each round lowers the penalized validation loss.

        A small round can fail by chance. It ends the search only if it is significantly worse.
        Pairs that `start` has from the probe are kept.
        """
        best = previous = start
        for pair_count in self._list_pair_rounds(start, free=free):
            self._progress(f"Trying {pair_count} pairs")
            candidate = self._folds.apply_step(
                previous, partial(add_pairs, max_pairs=pair_count, free=free)
            )
            if self._should_keep_round(candidate, best, start, free=free):
                best = candidate
            elif pair_count >= _EXEMPT_PAIRS or best.is_better_than(candidate, z_score=1):
                break
            is_exhausted = candidate.pairs < _MIN_ROUND_FILL * pair_count
            if is_exhausted and candidate.compute_gain(previous) < _MIN_PROBE_GAIN:
                break
            previous = candidate
        # Each constrained pair is already significant, and so are the probe's pairs together.
        if not free or start.pairs:
            return best
        z_score = SINGLE_TEST_Z if best.pairs <= _PAIR_ROUNDS[0] else MULTIPLE_TEST_Z
        return best if best.is_better_than(start, z_score) else start

    def _list_pair_rounds(self, start: Stage, *, free: bool) -> list[int]:
        """Return the total of pairs to try in each round after `start`."""
        # A constrained pair must already be significant, so the smallest round is unnecessary.
        rounds = self._pair_rounds if free else self._pair_rounds[1:] or self._pair_rounds
        return [count for count in rounds if count >= _MIN_ROUND_GROWTH * start.pairs]

    def _should_keep_round(
        self, candidate: Stage, best: Stage, start: Stage, *, free: bool
    ) -> bool:
        """Return whether `candidate` replaces `best`, in a search for pairs from `start`."""
        # --shapes free prioritizes accuracy, to which many small interactions can contribute.
        is_exhaustive = self._settings.shapes == "free"
        pair_penalty = 0.0 if is_exhaustive else _compute_required_gain(start.loss)
        candidate_loss, best_loss = (
            stage.loss + pair_penalty * max(stage.pairs - _EXEMPT_PAIRS, 0.0)
            for stage in (candidate, best)
        )
        if candidate_loss < best_loss - NEGLIGIBLE_GAIN:
            return True
        # Validation is noisy: keep several significant pairs unless it shows them to be worse.
        if not free and best is start and _exceeds_chance_pair_count(candidate, start):
            return not start.is_better_than(candidate, z_score=0.5)
        # Once pairs clearly help, a further round's small gain is likelier than a small loss.
        if is_exhaustive and (start.pairs or best.is_better_than(start, MULTIPLE_TEST_Z)):
            return not best.is_better_than(candidate, z_score=1)
        return False

    def _choose_penalty(self, initial: Stage) -> Stage:
        """Step the penalty up, or else down, from its estimate while the loss decreases."""
        self._progress("Choosing the penalty")
        best = initial
        self._losses_by_penalty[initial.fits[0].penalty] = initial.losses
        for factor in (_PENALTY_STEP, 1 / _PENALTY_STEP):
            candidate = initial
            for _ in range(_MAX_PENALTY_STEPS):
                previous, candidate = (
                    candidate,
                    self._folds.apply_step(candidate, partial(_scale_penalty, factor=factor)),
                )
                self._losses_by_penalty[candidate.fits[0].penalty] = candidate.losses
                if candidate.is_better_than(best, SINGLE_TEST_Z):
                    best = candidate
                elif not candidate.is_better_than(previous, z_score=0):
                    break
            if best is not initial:
                break
        del self._losses_by_penalty[best.fits[0].penalty]
        return best

    def _build_trials(
        self, full_fit: CandidateFit, truncations: list[Truncation]
    ) -> tuple[Trial, ...]:
        """Return the validation loss of each evaluated component count and penalty."""
        losses = {
            (truncation.counts[0], full_fit.penalty): truncation.losses
            for truncation in truncations
        }
        losses |= {
            (len(full_fit.columns), penalty): row_losses
            for penalty, row_losses in self._losses_by_penalty.items()
        }
        return tuple(
            Trial(
                components=count,
                penalty=penalty,
                log_loss=self._folds.compute_mean_loss(row_losses),
            )
            for (count, penalty), row_losses in losses.items()
        )


def _screen_and_fit(
    dataset: Dataset,
    screen: FieldScreen | None,
    settings: FitSettings,
    validation_rows: Ints,
    fold: int,
) -> CandidateFit:
    if screen:
        names = screen.select_fields(validation_rows, settings.include, settings.max_fields or 0)
        dataset = dataset.select([field for field in dataset.fields if field.name in names])
    return fit_initial_candidate(dataset, validation_rows, settings, fold)


def _scale_penalty(fit: CandidateFit, factor: float) -> CandidateFit:
    return replace(fit, penalty=fit.penalty * factor).refit()


def _compute_required_gain(loss: float) -> float:
    return max(_MIN_GAIN_PER_TERM, _MIN_RELATIVE_GAIN_PER_TERM * loss)


def _exceeds_chance_pair_count(candidate: Stage, start: Stage) -> bool:
    """Return whether `candidate` has more pairs than the fields of `start` would give by chance."""
    field_count = len(start.fits[0].columns.names)
    chance_count = _FALSE_POSITIVE_RATE * field_count * (field_count - 1) / 2
    return candidate.pairs >= max(_EXEMPT_PAIRS / 2, chance_count)


def _choose_field_count(losses: dict[int, Floats], z_score: float) -> int:
    """Return the field count with the lowest loss, penalized per field.

    The minimum of many noisy losses is biased low, so each count is also penalized by `z_score`
    standard errors of its difference from the full model.
    """
    full_losses = losses[max(losses)]
    required = _compute_required_gain(full_losses.sum())
    costs = {
        count: row_losses.sum()
        + required * count
        + z_score * compute_standard_error(row_losses - full_losses)
        for count, row_losses in losses.items()
    }
    return min(costs, key=costs.__getitem__)
