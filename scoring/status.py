"""The status of one value (OK, a warning or an error) and its message."""

from enum import IntEnum

from typing_extensions import TypedDict

from pdscore.scoring.fields import MAX_LEVEL_LENGTH, CategoryField, Field, NumberField


class Status(IntEnum):
    """Ordered by severity, so that an application's status is the highest of its values'."""

    OK = 0
    OUTSIDE_TRAINING_RANGE = 1
    POOLED_LEVEL = 2
    AVERAGED_LEVEL = 3
    AVERAGED_NULL = 4
    AVERAGED_CODE = 5
    UNSEEN_LEVEL = 6
    UNSEEN_NULL = 7
    UNSEEN_CODE = 8
    OUT_OF_RANGE = 9
    NOT_A_NUMBER = 10
    NOT_A_LEVEL = 11


AVERAGED = int(Status.AVERAGED_LEVEL)
"""The lowest status at which the value has no fitted effect."""
REJECTED = int(Status.UNSEEN_LEVEL)
"""The lowest status at which the application gets no PD."""

_MESSAGES = {
    Status.OUTSIDE_TRAINING_RANGE: "is outside the range seen in training",
    Status.POOLED_LEVEL: "is a level not seen in training; scored with the rare levels",
    Status.AVERAGED_LEVEL: "is a level not seen in training; scored at the field's average",
    Status.AVERAGED_NULL: "was never missing in training; scored at the field's average",
    Status.AVERAGED_CODE: "is a special code not seen in training; scored at the field's average",
    Status.UNSEEN_LEVEL: "is a level not seen in training",
    Status.UNSEEN_NULL: "needs a value: it was never missing in training",
    Status.UNSEEN_CODE: "is a special code not seen in training",
    Status.NOT_A_NUMBER: "must be a finite number",
}
_TYPES = {"number": "a finite number", "boolean": "a boolean"}


class FieldError(TypedDict):
    """A field's validation error. It never includes the value."""

    field: str
    code: str
    message: str


class FieldWarning(FieldError):
    """A value that was scored, although training saw nothing like it."""


def build_field_message(field: Field, status: Status) -> FieldError:
    if status is Status.OUT_OF_RANGE and isinstance(field, NumberField):
        limits = (("at least", field.minimum), ("at most", field.maximum))
        text = "must be " + " and ".join(f"{w} {x:.15g}" for w, x in limits if x is not None)
    elif status is Status.NOT_A_LEVEL and isinstance(field, CategoryField):
        types = ["text"] * (not field.is_boolean) + [_TYPES[kind] for kind in field.other_types]
        text = f"must be {' or '.join(types)}, like its levels"
        if not field.is_boolean:
            text += f", of at most {MAX_LEVEL_LENGTH} characters"
    else:
        text = _MESSAGES[status]
    return {"field": field.name, "code": status.name.lower(), "message": f"{field.name} {text}"}
