"""Ranking of decline reasons by each field's log-odds above a reference."""

from dataclasses import dataclass
from itertools import compress
from typing import Literal, NamedTuple, get_args

import numpy as np

from pdscore.scoring import wording
from pdscore.scoring.fields import CategoryField
from pdscore.scoring.model import Curve, Model
from pdscore.scoring.odds import sigmoid
from pdscore.scoring.scorer import Scorer, Scores
from pdscore.scoring.slots import MAX_MAGNITUDE, Slots
from pdscore.scoring.status import AVERAGED, REJECTED, Status
from pdscore.scoring.values import Bools, Floats, Ints

MAX_REASONS = 4
NO_REASON = -1
_TOLERANCE = 1e-12
"""A shortfall up to this is rounding error, and is not cited."""
_MIN_GAIN = 1e-6
"""A value is citable only if moving to the best value gains more log-odds than this."""

ReasonReference = Literal["average", "threshold", "best"]
REFERENCES: tuple[ReasonReference, ...] = get_args(ReasonReference)
_BEST = REFERENCES.index("best")


class ReasonText(NamedTuple):
    field: str
    code: str
    text: str
    state: str
    """The state: "too high", "too low", "missing", a code, a level, or "any other level"."""


@dataclass(slots=True)
class RankedReasons:
    texts: Ints
    """Applications × up to 4 indexes into `ReasonRanker.texts`, worst first, then `NO_REASON`."""
    shortfalls: Floats
    """Each reason's log-odds above the reference."""
    reference: Ints
    """An index into `REFERENCES` for each application."""


class ReasonRanker:
    """Ranks the reasons of declined applications. Create it with `create_reason_ranker`."""

    _min_fraction = 0.1
    """A reason below this fraction of the application's largest is not listed."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        model = scorer.model
        # The scale of references ends with the average applicant, whose contributions are zero.
        bands = [band for band in model.bands if band.log_odds < model.baseline]
        self._pds = sigmoid([*(band.log_odds for band in bands), model.baseline])
        self._steps = np.arange(len(self._pds), dtype=np.float64)
        average = (0.0,) * len(model.fields)
        self._means = np.array([*(band.contributions for band in bands), average])
        self._increments = np.diff(self._means, axis=0, append=self._means[-1:])

        best = list(map(_find_best_value, scorer.slots, model.curves))
        self._best_curves = scorer.evaluate_curves(np.array(best)[:, None])[1]
        codes = model.reason_codes
        slot_texts = [
            ReasonText(slots.field.name, codes[slots.field.name], *text_and_state)
            for slots, value in zip(scorer.slots, best, strict=True)
            for text_and_state in self._describe_slots(slots, value)
        ]
        is_citable = np.concatenate(list(map(self._find_citable_slots, scorer.slots, best)))
        text_indexes = {
            text: index
            for index, text in enumerate(dict.fromkeys(compress(slot_texts, is_citable)))
        }
        self.texts = tuple(text_indexes)
        """Every reason that the model can give."""
        self.field_of_text = np.array([*(scorer.names.index(x.field) for x in self.texts), -1])
        """The field index of each of `texts`, then -1 for `NO_REASON`."""
        self._text_of_slot = np.array([text_indexes.get(text, NO_REASON) for text in slot_texts])

        fields_by_code: dict[str, list[int]] = {}
        for index, code in enumerate(codes.values()):
            fields_by_code.setdefault(code, []).append(index)
        self._code_groups = [
            np.array(fields) for fields in fields_by_code.values() if len(fields) > 1
        ]

    @property
    def min_approvable_threshold(self) -> float:
        """Below this threshold even the safest band of training applicants is declined."""
        return float(self._pds[0]) if len(self._pds) > 1 else 0.0

    def rank(
        self,
        coded: Floats,
        scores: Scores,
        rows: Ints,
        thresholds: Floats,
        omitted: int | None = None,
    ) -> RankedReasons:
        """Rank the reasons of declined applications.

        Args:
            coded: Fields × applications.
            scores: Their scores, with contributions.
            rows: The indexes of the declined applications.
            thresholds: The threshold of each of `rows`.
            omitted: The index of a field that is never cited.
        """
        assert scores.contributions is not None
        coded, contributions = coded.take(rows, axis=1), scores.contributions.take(rows, axis=1)
        step = np.interp(thresholds, self._pds, self._steps)
        band = step.astype(np.intp)
        expected = self._means.take(band, axis=0)
        expected += self._increments.take(band, axis=0) * (step - band)[:, None]
        shortfalls = contributions.T - expected
        reference = (step < self._steps[-1]).astype(np.intp)

        if evaluated := scores.slots_and_curves:
            slots, curves = evaluated[0].take(rows, axis=1), evaluated[1].take(rows, axis=1)
        else:
            slots, curves = self._scorer.evaluate_curves(coded)
        shortfalls, best_rows = self._adjust_shortfalls(shortfalls, coded, slots, curves, omitted)
        reference[best_rows] = _BEST

        fields = np.negative(shortfalls).argsort(axis=1, kind="stable")[:, :MAX_REASONS]
        indexes = np.arange(len(fields))[:, None]
        shortfalls = shortfalls[indexes, fields]
        texts = self._text_of_slot.take(slots[fields, indexes])
        texts[shortfalls <= np.maximum(self._min_fraction * shortfalls[:, :1], _TOLERANCE)] = (
            NO_REASON
        )
        return RankedReasons(texts, shortfalls, reference)

    def _adjust_shortfalls(
        self, shortfalls: Floats, coded: Floats, slots: Ints, curves: Floats, omitted: int | None
    ) -> tuple[Floats, Ints]:
        """Return the citable shortfalls, and the rows that are measured from the best values."""
        gains = self._scorer.compute_gains(slots, curves, self._best_curves).T
        if omitted is not None:
            gains[:, omitted] = 0.0
        shortfalls = self._select_citable(shortfalls, gains)
        rows = _find_rows_without_shortfall(shortfalls)
        if len(rows):
            shortfalls[rows] = self._select_citable(gains[rows], gains[rows])
        return shortfalls, rows

    def _select_citable(self, shortfalls: Floats, gains: Floats) -> Floats:
        """Return `shortfalls` (applications × fields), zeroed where a field is at its best value.

        Fields with the same reason code are summed under the one with the largest shortfall.
        """
        citable: Floats = shortfalls * (gains > _MIN_GAIN)
        for fields in self._code_groups:
            group = citable[:, fields]
            total = np.add.accumulate(shortfalls[:, fields], axis=1)[:, -1]
            citable[:, fields] = 0.0
            worst = fields[group.argmax(axis=1)]
            citable[np.arange(len(group)), worst] = total * (group.max(axis=1) > _TOLERANCE)
        return citable

    def _describe_slots(self, slots: Slots, best: float) -> list[tuple[str, str]]:
        return _build_slot_texts(slots, best)

    def _find_citable_slots(self, slots: Slots, best: float) -> Bools:
        return _compute_citable_mask(self._scorer.model, slots, best)


class _Format1ReasonRanker(ReasonRanker):
    """The rules of artifact format 1, under which its stored decisions must replay.

    Each field has one sentence, and every positive shortfall is cited separately.
    """

    _min_fraction = 0.0

    def _describe_slots(self, slots: Slots, best: float) -> list[tuple[str, str]]:
        field = slots.field
        text = field.reason_text or f"{field.description or field.name} raised the risk of default"
        return [(text, "any value")] * len(slots.starts)

    def _find_citable_slots(self, slots: Slots, best: float) -> Bools:
        return slots.status < REJECTED

    def _adjust_shortfalls(
        self, shortfalls: Floats, coded: Floats, slots: Ints, curves: Floats, omitted: int | None
    ) -> tuple[Floats, Ints]:
        rows = _find_rows_without_shortfall(shortfalls)
        for row in rows:
            shortfalls[row] = self._compute_max_gains(coded[:, row])
        return shortfalls, rows

    def _compute_max_gains(self, application: Floats) -> Floats:
        """Return each field's largest attainable log-odds reduction, with the others fixed."""
        choices = [slots.starts[slots.status == Status.OK] for slots in self._scorer.slots]
        fields = np.repeat(np.arange(len(choices)), [len(values) for values in choices])
        trials = np.repeat(application[:, None], len(fields) + 1, axis=1)
        trials[fields, np.arange(len(fields))] = np.concatenate(choices)
        log_odds = self._scorer.score(trials).log_odds
        shortfalls = np.zeros(len(application))
        np.maximum.at(shortfalls, fields, log_odds[-1] - log_odds[:-1])
        return shortfalls


def create_reason_ranker(scorer: Scorer) -> ReasonRanker:
    """Return the ranker for the reason rules that the model was stored with."""
    return (_Format1ReasonRanker if scorer.model.reason_rules == 1 else ReasonRanker)(scorer)


def _find_rows_without_shortfall(shortfalls: Floats) -> Ints:
    rows: Ints = (np.maximum.reduce(shortfalls, axis=1) <= _TOLERANCE).nonzero()[0]
    return rows


def _find_best_value(slots: Slots, curve: Curve) -> float:
    """Return the coded value that minimizes `curve`.

    Ordinary values are preferred if they differ in risk, since a null or a special code is not a
    value that an applicant can aim for.
    """
    field = slots.field
    known = slots.starts[slots.status == Status.OK]
    special = () if isinstance(field, CategoryField) else field.special
    values = known[~np.isnan(known) & ~np.isin(known, special)]
    if not len(values) or np.ptp(curve.evaluate(field, values)) <= _MIN_GAIN:
        values = known if len(known) else slots.starts[:1]
    effects = curve.evaluate(field, values)
    lowest = np.flatnonzero(effects <= effects.min() + _TOLERANCE)
    # On a plateau, take the end that is furthest from the worst value, where pairs agree.
    return float(values[lowest[abs(lowest - effects.argmax()).argmax()]])


def _compute_citable_mask(model: Model, slots: Slots, best: float) -> Bools:
    """Return a mask of the slots that are scored and can be worse than `best`."""
    field, scored = slots.field, slots.status < REJECTED
    values = np.array([slots.starts, slots.starts]).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
    if not isinstance(field, CategoryField):  # A line's maximum is at an end of the slot.
        values[1, 1:-1] = np.nextafter(values[0, 2:], -np.inf)

    def compute_excess(curve: Curve) -> Floats:
        effects = curve.evaluate(field, values.ravel()).reshape(values.shape)
        return np.where(slots.status >= AVERAGED, 0.0, effects) - curve.evaluate(
            field, np.array([best])
        )

    (main_curve,) = (curve for curve in model.curves if curve.field == field.name)
    sides = [side for p in model.pairs for side in (p.left, p.right) if side.field == field.name]
    worse = [
        compute_excess(main_curve) > _MIN_GAIN,
        *(abs(compute_excess(side)) > _TOLERANCE for side in sides),
    ]
    citable: Bools = scored & np.any(worse, axis=(0, 1))
    return citable


def _build_slot_texts(slots: Slots, best: float) -> list[tuple[str, str]]:
    """Return the text and the state of each of a field's slots."""
    field = slots.field
    value_texts = wording.describe_values(field)
    if isinstance(field, CategoryField):
        unseen = (wording.describe_unseen_level(field), "any other level")
        texts = [unseen, unseen, *zip(value_texts.values(), field.levels, strict=True)]
    else:
        high, low = (
            (wording.describe_too_high(field), "too high"),
            (wording.describe_too_low(field), "too low"),
        )
        if np.isnan(best) or best in field.special:  # Having a number at all is what costs.
            high = low = (wording.describe_reported(field), "any number")
        texts = [
            (value_texts[start], f"code {start:.15g}")
            if start in value_texts
            else (low, high)[start >= best]
            for start in slots.starts[1:].tolist()
        ]
    return [(wording.describe_missing(field), "missing"), *texts]
