"""Detection of breaking changes between two models' inputs, outputs and reason codes.

`pdscore promote` compares two models and `pdscore check` two specs, both through `AcceptedValues`.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Self

from pdscore.scoring.fields import CategoryField, Field
from pdscore.scoring.model import Model, iter_unused_codes
from pdscore.scoring.values import Frozen


@dataclass(frozen=True)
class AcceptedValues:
    """The values that a request may give for one input."""

    kind: str
    nullable: bool
    unit: str | None = None
    levels: Sequence[str] | None = None
    """None if any text is accepted."""
    other_types: Collection[str] = ()
    """The JSON types, besides text, in which a level may be sent."""
    allows: Callable[[float], bool] = lambda number: True
    edges: Collection[float] = ()
    """The numbers at which `allows` may change its result."""

    @classmethod
    def from_field(cls, model: Model, field: Field) -> Self:
        averages = model.unknown == "average"
        nullable = field.nullable or averages
        if isinstance(field, CategoryField):
            levels = None if field.pooled or averages else field.levels
            return cls("a category", nullable, levels=levels, other_types=field.other_types)
        low = -math.inf if field.minimum is None else field.minimum
        high = math.inf if field.maximum is None else field.maximum

        def allows(number: float) -> bool:
            if number in field.special:
                return averages or number not in field.unseen_special
            return low <= number <= high

        edges = [edge for edge in (low, high, *field.special) if math.isfinite(edge)]
        return cls("a number", nullable, field.unit, allows=allows, edges=edges)


class Outputs(Frozen):
    """The periods for which a model gives PDs."""

    horizon_months: int | None
    has_term_structure: bool
    has_lifetime_pd: bool

    @classmethod
    def from_model(cls, model: Model) -> Self:
        structure = model.term_structure
        return cls(
            horizon_months=model.horizon_months,
            has_term_structure=structure is not None,
            has_lifetime_pd=bool(structure and structure.term),
        )


def find_changed_outputs(old: Outputs, new: Outputs, *, is_canary: bool = False) -> Iterator[str]:
    """Yield each output of `old` that `new` lacks, or gives for another period."""
    if old.horizon_months != new.horizon_months:
        old_horizon, new_horizon = (
            f"{months} months" if months else "unspecified"
            for months in (old.horizon_months, new.horizon_months)
        )
        yield f"the horizon of pd changes from {old_horizon} to {new_horizon}"
    if new.has_term_structure:
        if old.has_lifetime_pd and not new.has_lifetime_pd:
            yield "lifetime_pd becomes null, because the model has no term field"
    elif old.has_term_structure and not is_canary:
        yield "the term structure is lost, so requests with term_structure get 422"


def find_breaking_differences(old: Model, new: Model, *, new_fields: bool = True) -> list[str]:
    """List the changes by which `new` would reject or misread requests that `old` accepts.

    A dropped field is not breaking, since the service accepts it as an unused input. Nor is a
    new field or a lost term structure for a canary (`new_fields=False`): the requests that it
    cannot score go to the champion.
    """
    old_values = {field.name: AcceptedValues.from_field(old, field) for field in old.fields}
    differences = []
    for field in new.fields:
        if field.name in old_values:
            changes = find_narrowings(old_values[field.name], AcceptedValues.from_field(new, field))
            differences += [f"{field.name} {change}" for change in changes]
        elif new_fields:
            differences.append(f"{field.name} is a new field")
    outputs = Outputs.from_model(old), Outputs.from_model(new)
    return [*differences, *find_changed_outputs(*outputs, is_canary=not new_fields)]


def find_narrowings(old: AcceptedValues, new: AcceptedValues) -> Iterator[str]:
    """Yield what `new` no longer accepts, as phrases to follow the input's name."""
    if old.kind != new.kind:
        yield f"changes from {old.kind} to {new.kind}"
        return
    if old.nullable and not new.nullable:
        yield "no longer accepts null"
    yield from (f"no longer accepts {numbers}" for numbers in _describe_removed_ranges(old, new))
    if new.levels is None:
        removed = [kind for kind in old.other_types if kind not in new.other_types]
        yield from (f"no longer accepts a {kind}" for kind in removed)
    elif old.levels is None:
        yield "no longer accepts levels that training did not see"
    else:
        new_field = CategoryField(name="", levels=tuple(new.levels))
        if removed := [level for level in old.levels if new_field.encode(level) < 0]:
            yield f"loses the levels {', '.join(removed)}"
    if old.unit != new.unit:
        yield f"changes its unit from {old.unit or 'none'} to {new.unit or 'none'}"


def _describe_removed_ranges(old: AcceptedValues, new: AcceptedValues) -> Iterator[str]:
    edges = [-math.inf, *sorted({*old.edges, *new.edges}), math.inf]
    # Partition the real line into open intervals between the edges, and the edges themselves.
    intervals = [
        interval for low, high in pairwise(edges) for interval in ((low, high), (high, high))
    ][:-1]

    def is_removed(interval: tuple[float, float]) -> bool:
        number = math.nextafter(*interval)
        return old.allows(number) and not new.allows(number)

    for run in (list(run) for removed, run in groupby(intervals, is_removed) if removed):
        (low, first_end), (last_start, high) = run[0], run[-1]
        limits = (
            ("from" if low == first_end else "above", low),
            ("up to" if high == last_start else "below", high),
        )
        description = " and ".join(f"{side} {x:.15g}" for side, x in limits if math.isfinite(x))
        yield f"{low:.15g}" if low == high else f"numbers {description}"


def find_changed_reason_codes(earlier: Sequence[Model], new: Model) -> list[str]:
    """List the reason codes whose fields change in `new`. `earlier` ends with the champion."""
    codes, fields_by_code = new.reason_codes, _group_fields_by_code(new)
    old_codes = earlier[-1].reason_codes if earlier else {}
    differences = [
        f"the reason code of {name} changes from {code} to {codes[name]}"
        for name, code in old_codes.items()
        if codes.get(name, code) != code
    ]
    old_fields = {
        code: names for model in earlier for code, names in _group_fields_by_code(model).items()
    }
    return differences + [
        f"reason code {code} meant {', '.join(old_fields[code])}, and now means {', '.join(names)}"
        for code, names in fields_by_code.items()
        if code in old_fields and set(names).isdisjoint(old_fields[code])
    ]


def inherit_reason_codes(model: Model, earlier: Sequence[Model]) -> Model:
    """Return `model` with the latest reason code of each field in `earlier` (oldest first).

    A code that the lender declares takes precedence. A new field gets a code never used before.
    """
    latest_codes = {
        name: code for previous in earlier for name, code in previous.reason_codes.items()
    }
    used_codes = {code for previous in earlier for code in previous.reason_codes.values()}
    current_codes = model.reason_codes
    declared = {field.reason_code: field.name for field in model.fields}
    unused_codes = iter_unused_codes({*used_codes, *current_codes.values()})
    inherited = {}
    for name in sorted(field.name for field in model.fields if not field.reason_code):
        code = latest_codes.get(name)
        # The lender may have given the field's old code to another field, which did not share it.
        if code is None or (code in declared and latest_codes.get(declared[code]) != code):
            code = next(unused_codes) if current_codes[name] in used_codes else current_codes[name]
        if code != current_codes[name]:
            inherited[name] = code
    return model.model_copy(update={"inherited_codes": model.inherited_codes | inherited})


def _group_fields_by_code(model: Model) -> dict[str, list[str]]:
    fields_by_code: dict[str, list[str]] = {}
    for name, code in model.reason_codes.items():
        fields_by_code.setdefault(code, []).append(name)
    return fields_by_code
