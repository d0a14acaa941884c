"""Variants of `build_small_model`, for tests of breaking changes."""

from pdscore.scoring.model import Curve, Model
from tests.models import build_small_model


def add_fields(*fields, **options):
    curves = tuple(Curve(field=field.name) for field in fields)
    return Model(fields=fields, curves=curves, baseline=-3.0, **options)


def change_field(name, **attributes):
    """Return `build_small_model()` with `attributes` replaced in the field `name`."""
    fields = build_small_model().fields
    return build_small_model(
        fields=tuple(
            type(field)(**field.model_dump() | attributes) if field.name == name else field
            for field in fields
        )
    )
