"""Builds the `GET /v1/model` response for a version."""

from collections.abc import Sequence
from typing import Literal

import pydantic

from pdscore.model_store import Version
from pdscore.model_store.evidence import Metrics
from pdscore.model_store.provenance import Provenance
from pdscore.scoring.fields import CategoryField, Direction, Field, UnusedInput
from pdscore.scoring.model import Model, Unknown
from pdscore.scoring.scale import Scale
from pdscore.scoring.shapes import infer_shapes
from pdscore.scoring.values import Frozen


class FieldDescription(Frozen):
    """One field of the model."""

    name: str
    kind: Literal["number", "category"]
    description: str = pydantic.Field(description="What to send.")
    nullable: bool = pydantic.Field(description="Whether null is accepted.")
    levels: tuple[str, ...] | None = pydantic.Field(None, description="Those seen in training.")
    accepts_other_levels: bool | None = None
    unit: str | None = None
    minimum: float | None = None
    maximum: float | None = None
    special: tuple[float, ...] | None = pydantic.Field(None, description="Codes such as -9.")
    training_range: list[float] | None = pydantic.Field(None, description="Lowest and highest.")
    direction: Direction | None = pydantic.Field(None, description="As the lender declared it.")
    missing: tuple[str, ...] = pydantic.Field((), description="Words that are taken for null.")
    shape: str | None = pydantic.Field(None, description="How PD moves with the field, in words.")


class TermStructureDescription(Frozen):
    """The monthly curves that a request can ask for with `term_structure`."""

    term_field: str | None = pydantic.Field(
        description="The field with the loan's term. If null, there is no `lifetime_pd`, and the "
        "curves end at the later of `observed_months` and the horizon."
    )
    observed_months: int = pydantic.Field(
        description="The last month that enough training loans reached. Later months are "
        "extrapolated."
    )
    has_prepayment: bool = pydantic.Field(
        description="If false, training saw no prepayments, and `cumulative_prepayment` is 0."
    )


class CanaryDescription(Frozen):
    """The version that is being evaluated alongside the champion."""

    version: int
    sha256: str
    share: float = pydantic.Field(description="Of applications. At 0, the canary is a shadow.")
    new_fields: tuple[FieldDescription, ...] = pydantic.Field(
        description="Its fields that the champion does not use. An application that lacks one "
        "goes to the champion."
    )
    horizon_months: int | None
    term_structure: TermStructureDescription | None = pydantic.Field(
        description="If null, an application with `term_structure` goes to the champion."
    )


class ModelDescription(Frozen):
    """The champion, or the version that the service is pinned to."""

    version: int
    sha256: str
    default_definition: str
    horizon_months: int | None
    term_structure: TermStructureDescription | None = pydantic.Field(
        description="Null if the model has a single horizon."
    )
    fields: tuple[FieldDescription, ...]
    unused: tuple[UnusedInput, ...] = pydantic.Field(
        description="Inputs that may be sent or left out. They are stored, and change no PD."
    )
    canary: CanaryDescription | None
    unknown: Unknown = pydantic.Field(description="What becomes of a value unseen in training.")
    scale: Scale
    metrics: Metrics
    provenance: Provenance


def describe_version(
    version: Version,
    unused: Sequence[Field | UnusedInput],
    canary: Version | None = None,
    canary_fraction: float = 0.0,
) -> ModelDescription:
    model, provenance = version.model, version.provenance
    return ModelDescription(
        version=version.number,
        sha256=version.sha256,
        default_definition=provenance.default_definition,
        horizon_months=provenance.horizon_months,
        term_structure=_describe_term_structure(model),
        fields=_describe_fields(version),
        unused=tuple(
            UnusedInput(
                name=unused_input.name, kind=unused_input.kind, description=unused_input.description
            )
            for unused_input in unused
        ),
        canary=_describe_canary(canary, canary_fraction, version) if canary else None,
        unknown=model.unknown,
        scale=model.scale,
        metrics=version.metrics,
        provenance=provenance,
    )


def _describe_canary(
    canary: Version, canary_fraction: float, champion: Version
) -> CanaryDescription:
    new_fields = tuple(
        field for field in _describe_fields(canary) if field.name not in champion.scorer.names
    )
    return CanaryDescription(
        version=canary.number,
        sha256=canary.sha256,
        share=canary_fraction,
        new_fields=new_fields,
        horizon_months=canary.model.horizon_months,
        term_structure=_describe_term_structure(canary.model),
    )


def _describe_term_structure(model: Model) -> TermStructureDescription | None:
    structure = model.term_structure
    if structure is None:
        return None
    return TermStructureDescription(
        term_field=structure.term.name if structure.term else None,
        observed_months=structure.observed_months,
        has_prepayment=structure.prepayment is not None,
    )


def _describe_fields(version: Version) -> tuple[FieldDescription, ...]:
    model, shapes = version.model, infer_shapes(version.model)
    return tuple(describe_field(f, model.unknown, shapes[f.name].words) for f in model.fields)


def describe_field(field: Field, unknown: Unknown, shape: str | None = None) -> FieldDescription:
    averages_unknown = unknown == "average"
    attributes = field.model_dump(include=set(FieldDescription.model_fields))
    attributes["nullable"] = field.nullable or averages_unknown
    sentences = [field.description.rstrip(". ") + "."] if field.description else []
    attributes["description"] = " ".join([*sentences, *_build_usage_hints(field)])
    if isinstance(field, CategoryField):
        attributes["accepts_other_levels"] = bool(field.pooled) or averages_unknown
    else:
        attributes["special"] = [
            code for code in field.special if averages_unknown or code not in field.unseen_special
        ]
    return FieldDescription(**attributes, shape=shape)


def _build_usage_hints(field: Field) -> list[str]:
    if isinstance(field, CategoryField):
        return ["True or false." if field.is_boolean else "A level, in any letter case."]
    hints = ["A number."]
    if field.unit:
        hints.append(f"In {field.unit}, without the sign: for 83.7 {field.unit}, send 83.7.")
    if field.training_range:
        hints.append("Training saw {:.15g} to {:.15g}.".format(*field.training_range))
    if field.special:
        hints.append(f"Special codes: {', '.join(f'{code:.15g}' for code in field.special)}.")
    return hints
