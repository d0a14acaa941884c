"""The vectorised scorer, which every route, command and Python call uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pdscore.scoring.errors import DataError
from pdscore.scoring.fields import NOT_A_LEVEL, CategoryField, Field
from pdscore.scoring.model import Curve, Model, Pair
from pdscore.scoring.odds import sigmoid
from pdscore.scoring.slots import MAX_MAGNITUDE, build_slots
from pdscore.scoring.status import AVERAGED, REJECTED, FieldError, Status, build_field_message
from pdscore.scoring.values import Floats, Ints

_CELLS_IN_CACHE = 100_000
_BUFFER_SIZE = 256
"""numpy copies a broadcast operand for rows shorter than its buffer, which doubles the time."""


@dataclass(slots=True)
class Scores:
    log_odds: Floats
    """NaN where the application is rejected, as is `pd`."""
    pd: Floats
    status: NDArray[np.uint8]
    """The `Status` of every value, fields × applications."""
    worst: NDArray[np.uint8]
    """The highest `Status` of each application."""
    contributions: Floats | None
    """Fields × applications, if `explain` was set."""
    slots_and_curves: tuple[Ints, Floats] | None = None
    """The result of `evaluate_curves`, if `explain` was set and the applications fit one block."""


class Scorer:
    """A model compiled to look-up tables.

    An application's result is bit-identical in any batch.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.names = tuple(field.name for field in model.fields)
        self._required_names = set(self.names)
        self._message_cache: dict[tuple[int, int], FieldError] = {}
        self._known_names = self._required_names | {unused.name for unused in model.unused}
        field_indexes = {name: index for index, name in enumerate(self.names)}
        curves = [*model.curves, *(p.left for p in model.pairs), *(p.right for p in model.pairs)]
        self._left = slice(len(field_indexes), len(field_indexes) + len(model.pairs))
        self._right = slice(self._left.stop, None)
        by_field: list[list[Curve]] = [[] for _ in self.names]
        for curve in curves:
            by_field[field_indexes[curve.field]].append(curve)
        self.slots = [
            build_slots(field, field_curves, model.unknown)
            for field, field_curves in zip(model.fields, by_field, strict=True)
        ]

        # Tables with an entry for each slot of each field.
        self._first_slot = _compute_offsets([len(slots.starts) for slots in self.slots])[:, None]
        self._origins = np.concatenate([slots.origins for slots in self.slots])
        self._status = np.concatenate([slots.status for slots in self.slots]).astype(np.uint8)
        is_category = [isinstance(field, CategoryField) for field in model.fields]
        self._categories = np.flatnonzero(is_category)
        edges = [() if c else s.starts[1:] for c, s in zip(is_category, self.slots, strict=True)]
        self._edges = np.full((max(map(len, edges)), len(edges), 1), np.nan)
        for index, field_edges in enumerate(edges):
            self._edges[: len(field_edges), index, 0] = field_edges
        self._count_type = np.min_scalar_type(len(self._edges))

        # Tables with an entry for each slot of each curve.
        self._curve_fields = np.array([field_indexes[curve.field] for curve in curves])
        lines = [self.slots[field_indexes[curve.field]].compute_lines(curve) for curve in curves]
        for pair, (values, slopes) in zip(model.pairs, lines[self._left], strict=True):
            values *= pair.weight
            slopes *= pair.weight
        self._values, self._slopes = (np.concatenate(arrays) for arrays in zip(*lines, strict=True))
        first_entry = _compute_offsets([len(values) for values, _ in lines])
        self._shift = first_entry[:, None] - self._first_slot[self._curve_fields]

        self._offsets = np.array([pair.offset for pair in model.pairs])[:, None]
        main_terms, pair_terms = (
            np.arange(len(field_indexes)),
            len(field_indexes) + np.arange(len(model.pairs)),
        )
        self._partner = np.r_[pair_terms + len(pair_terms), pair_terms]
        self._by_field = np.argsort(self._curve_fields, kind="stable")
        self._by_owner = np.r_[main_terms, pair_terms, pair_terms][self._by_field]
        self._first_term = _compute_offsets(np.bincount(self._curve_fields).tolist())
        self._block_size = max(64, _CELLS_IN_CACHE // len(curves))

    def encode(self, applications: Sequence[Mapping[str, object]]) -> Floats:
        """Encode `applications` as the matrix that `score` takes.

        Each needs every field, and may have unused inputs but no other key.
        """
        names = self._required_names
        for application in applications:
            if application.keys() != names:
                errors = [f"{name} is absent" for name in self.names if name not in application]
                errors += [
                    f"{key} is not a field" for key in application if key not in self._known_names
                ]
                if errors:
                    raise DataError("; ".join(errors))
        coded = [
            [f.encode(application[f.name]) for application in applications]
            for f in self.model.fields
        ]
        return np.array(coded, dtype=np.float64)

    def score(self, coded: Floats, *, explain: bool = False) -> Scores:
        """Score a fields × applications matrix, coded as `fields` describes."""
        if coded.shape[1] <= min(_BUFFER_SIZE, self._block_size):
            return self._score_block(coded, explain)
        with np.errstate():  # Leaving this restores the buffer's size.
            np.setbufsize(_BUFFER_SIZE)
            return self._score_blocks(coded, explain)

    def get_messages(self, scores: Scores, index: int) -> list[FieldError]:
        """Return the errors of application `index` if it was rejected, or else its warnings."""
        min_status = REJECTED if scores.worst[index] >= REJECTED else 1
        return [
            self._get_message(field_index, status).copy()
            for field_index, status in enumerate(scores.status[:, index].tolist())
            if status >= min_status
        ]

    def _get_message(self, field_index: int, status: int) -> FieldError:
        key = field_index, status
        if key not in self._message_cache:
            self._message_cache[key] = build_field_message(
                self.model.fields[field_index], Status(status)
            )
        return self._message_cache[key]

    def evaluate_curves(self, coded: Floats) -> tuple[Ints, Floats]:
        """Return each value's slot, and all curve values: main effects, then pair factors."""
        slot = self._find_slots(coded)
        return slot, self._compute_curves(coded, slot)

    def compute_gains(self, slot: Ints, curves: Floats, target: Floats) -> Floats:
        """Return the log-odds reduction from changing each field alone, fields × applications.

        `slot` and `curves` come from `evaluate_curves` for the applications. `target` holds the
        curve values of the single application that supplies the new values.
        """
        averaged = (self._status.take(slot) >= AVERAGED).take(self._curve_fields, axis=0)
        unknown_count = np.count_nonzero(averaged)
        if unknown_count:
            curves = np.where(averaged, 0.0, curves)
        gains = curves - target
        if not self.model.pairs:
            return gains
        sides = slice(self._left.start, None)
        gains[sides] *= curves.take(self._partner, axis=0)
        if unknown_count:  # An omitted pair term would become active, with its offset.
            is_activated = averaged[sides] & ~averaged[self._partner]
            gains[sides] += np.tile(self._offsets, (2, 1)) * is_activated
        return np.add.reduceat(gains.take(self._by_field, axis=0), self._first_term)

    def _score_blocks(self, coded: Floats, explain: bool) -> Scores:
        row_count = coded.shape[1]
        if row_count <= self._block_size:
            return self._score_block(coded, explain)
        scores = Scores(
            np.empty(row_count),
            np.empty(row_count),
            np.empty(coded.shape, np.uint8),
            np.empty(row_count, np.uint8),
            np.empty(coded.shape) if explain else None,
        )
        for start in range(0, row_count, self._block_size):
            rows = slice(start, start + self._block_size)
            block = self._score_block(coded[:, rows], explain)
            scores.log_odds[rows], scores.pd[rows] = block.log_odds, block.pd
            scores.status[:, rows], scores.worst[rows] = block.status, block.worst
            if scores.contributions is not None:
                scores.contributions[:, rows] = block.contributions
        return scores

    def _score_block(self, coded: Floats, explain: bool) -> Scores:
        coded = np.ascontiguousarray(coded)
        slot = self._find_slots(coded)
        status = self._status.take(slot)
        worst = np.maximum.reduce(status)
        curves = self._compute_curves(coded, slot)
        slots_and_curves = (slot, curves.copy()) if explain else None
        terms = self._compute_terms(curves)
        unknown_count = np.count_nonzero(worst >= AVERAGED)
        if unknown_count:
            unknown = status >= AVERAGED
            in_pair = (
                unknown[self._curve_fields[self._left]] | unknown[self._curve_fields[self._right]]
            )
            terms[np.concatenate((unknown, in_pair))] = 0.0
        # numpy adds a matrix's rows in order, but one column pairwise, which rounds differently.
        total = np.add.reduce(terms) if len(worst) > 1 else np.add.accumulate(terms)[-1]
        total += self.model.baseline
        if unknown_count:
            total[worst >= REJECTED] = np.nan
        contributions = self._compute_contributions(terms) if explain else None
        return Scores(total, sigmoid(total), status, worst, contributions, slots_and_curves)

    def _find_slots(self, coded: Floats) -> Ints:
        edge_counts = np.add.reduce((coded >= self._edges).view(np.uint8), dtype=self._count_type)
        slot: Ints = edge_counts + self._first_slot
        if len(self._categories):
            null = NOT_A_LEVEL - 1
            levels = np.fmax(coded.take(self._categories, axis=0), null) - null
            slot[self._categories] += levels.astype(np.intp)
        return slot

    def _compute_curves(self, coded: Floats, slot: Ints) -> Floats:
        distances = np.fmax(coded, -MAX_MAGNITUDE)
        np.fmin(distances, MAX_MAGNITUDE, out=distances)
        # One allocation serves every step. Given several of this size, glibc returns them to the
        # system after each block, and faulting the pages in again takes three times the arithmetic.
        buffer = np.empty((3, len(self._curve_fields), coded.shape[1]))
        curves: Floats = buffer[0]
        entry, scratch = buffer[1].view(np.intp), buffer[2]
        # Every index is in range. "wrap" is the quickest mode, and "raise" would make a copy.
        distances -= self._origins.take(slot, None, scratch[: len(slot)], "wrap")
        slot.take(self._curve_fields, 0, entry, "wrap")
        entry += self._shift
        self._slopes.take(entry, None, curves, "wrap")
        curves *= distances.take(self._curve_fields, 0, scratch, "wrap")
        curves += self._values.take(entry, None, scratch, "wrap")
        return curves

    def _compute_terms(self, curves: Floats) -> Floats:
        """Return the main effects and then the pair terms, computed in place in `curves`."""
        if self.model.pairs:
            pairs = curves[self._left]
            pairs *= curves[self._right]
            pairs -= self._offsets
        return curves[: self._left.stop]

    def _compute_contributions(self, terms: Floats) -> Floats:
        if not self.model.pairs:
            return terms
        terms[len(self.names) :] *= 0.5
        return np.add.reduceat(terms.take(self._by_owner, axis=0), self._first_term)


@dataclass(frozen=True)
class Interaction:
    """All pair terms between two fields, with each `left` curve on `field`."""

    field: Field
    partner: Field
    pairs: list[Pair]

    @property
    def curves(self) -> list[Curve]:
        return [pair.left for pair in self.pairs]

    @property
    def partner_curves(self) -> list[Curve]:
        return [pair.right for pair in self.pairs]

    @property
    def offset(self) -> float:
        return sum(pair.offset for pair in self.pairs)

    def evaluate(self, values: Floats, partner_values: Floats) -> Floats:
        """Return the terms' log-odds at coded values, before `offset` is subtracted.

        The arguments broadcast: equal shapes give one result per loan, and `values[:, None]`
        gives a grid.
        """
        total = np.zeros(np.broadcast_shapes(values.shape, partner_values.shape))
        for pair in self.pairs:
            left = pair.left.evaluate(self.field, values.ravel()).reshape(values.shape)
            total += pair.weight * left * pair.right.evaluate(self.partner, partner_values)
        return total


def group_interactions(model: Model) -> dict[str, dict[str, Interaction]]:
    """Index the interactions by field name and then partner name, in both orientations."""
    fields = {field.name: field for field in model.fields}
    interactions: dict[str, dict[str, Interaction]] = {name: {} for name in fields}
    for pair in model.pairs:
        for oriented in (pair, pair.model_copy(update={"left": pair.right, "right": pair.left})):
            name, partner = oriented.left.field, oriented.right.field
            empty = Interaction(fields[name], fields[partner], [])
            interactions[name].setdefault(partner, empty).pairs.append(oriented)
    return interactions


def list_interactions(model: Model) -> list[Interaction]:
    """List each interaction once, in model order, with `field` and `partner` sorted by name."""
    interactions = group_interactions(model)
    names = (sorted((pair.left.field, pair.right.field)) for pair in model.pairs)
    return [interactions[name][partner] for name, partner in dict.fromkeys(map(tuple, names))]


def _compute_offsets(lengths: Sequence[int]) -> Ints:
    return np.cumsum([0, *lengths[:-1]], dtype=np.intp)
