"""Error responses in the `application/problem+json` format (RFC 9457)."""

from collections.abc import Iterable, Mapping, Sequence
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from pdscore.scoring.status import FieldError

PROBLEM_JSON = "application/problem+json"
MAX_ERRORS = 100
"""The maximum number of errors listed for one request or one row."""
MAX_BULK_ERRORS = 2_000
"""The maximum for a batch or table. Beyond it, each row lists only its first error."""
MAX_NAME_LENGTH = 200
ID_PATTERN = r"^[^\x00-\x1f\x7f]*$"
"""Application ids exclude control characters: PostgreSQL rejects NUL, and others corrupt output."""

REPEATED = object()
"""The sentinel value of a key that occurs more than once in a JSON object."""

CODES = {
    "absent": "A required key is left out.",
    "unknown": "The key is neither a field nor an unused input.",
    "repeated": "The key is given more than once.",
    "invalid": "The value has the wrong type, or is out of bounds.",
    "malformed": "The body is not UTF-8 JSON, or not an Arrow stream.",
    "too_large": "There are too many rows or values, or a text is too long.",
    "reused": "The idempotency key was used with another request.",
    "unsupported": "`term_structure` is true, and the model has a single horizon.",
    "not_a_number": "A number field has text, a boolean, NaN or an infinity.",
    "not_a_level": "A category has a value of a type that no level has, or a very long text.",
    "out_of_range": "A number is outside the field's declared range.",
    "unseen_level": "Training never saw this level.",
    "unseen_null": "Training never saw this field missing.",
    "unseen_code": "Training never saw this special code.",
    "outside_training_range": "A warning: the number is beyond those of training.",
    "pooled_level": "A warning: an unseen level was scored with the rare levels.",
    "averaged_level": "A warning: an unseen level was scored at the field's average.",
    "averaged_null": "A warning: an unseen null was scored at the field's average.",
    "averaged_code": "A warning: an unseen special code was scored at the field's average.",
}
"""The `code` of every `FieldError` and `FieldWarning`, with its description in the spec."""

_STATUS_DESCRIPTIONS = {
    401: "The API key is absent or wrong.",
    403: "The API key lacks this route's scope.",
    404: "Nothing has this id.",
    405: "The route takes another method, which `Allow` names.",
    409: "The request conflicts with what is stored.",
    410: "What this refers to has been purged.",
    413: "The body is larger than the limit.",
    415: "The route does not take this `Content-Type`, or the body is compressed.",
    421: "The service has no API keys, and `Host` is not a loopback name.",
    422: "The request is malformed, or holds a value that cannot be scored.",
    500: "A bug, which the service has logged.",
    503: "The service is busy, or the ledger is unavailable. Try again.",
}
# Python 3.13 renamed four statuses. Their titles must not depend on the interpreter.
_TITLES = {status.value: status.phrase for status in HTTPStatus} | {
    413: "Request Entity Too Large",
    414: "Request-URI Too Long",
    416: "Requested Range Not Satisfiable",
    422: "Unprocessable Entity",
}
_NOT_AN_OBJECT = ("invalid", "must be an object")
# The code and message for each pydantic error type. Any other type is `invalid`.
_PYDANTIC_ERRORS = {
    "missing": ("absent", "is absent"),
    "extra_forbidden": ("unknown", "is not a field"),
    "finite_number": ("not_a_number", "must be a finite number"),
    "string_unicode": ("invalid", "is not valid Unicode"),
    "bool_type": ("invalid", "must be true or false"),
    "list_type": ("invalid", "must be an array"),
    "dict_type": _NOT_AN_OBJECT,
    "model_type": _NOT_AN_OBJECT,
    "model_attributes_type": _NOT_AN_OBJECT,
}


class ProblemDetails(TypedDict):
    """An error response. It names the invalid fields and never includes their values."""

    type: str
    title: str
    status: int
    detail: str
    errors: list[FieldError]


class ProblemError(HTTPException):
    """An exception that the middleware converts to a `ProblemDetails` response."""

    def __init__(
        self,
        status: int,
        detail: str,
        errors: Sequence[FieldError] = (),
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, detail, headers)
        self.errors = list(errors)

    @property
    def details(self) -> ProblemDetails:
        return {
            "type": "about:blank",
            "title": get_status_title(self.status_code),
            "status": self.status_code,
            "detail": self.detail,
            "errors": self.errors,
        }


def get_status_title(status: int) -> str:
    return _TITLES.get(status, "Error")


def build_invalid_request_error(
    errors: Sequence[FieldError], max_errors: int = MAX_ERRORS
) -> ProblemError:
    return ProblemError(
        422, summarize_errors(errors[:max_errors], len(errors)), errors[:max_errors]
    )


def build_unavailable_error(detail: str) -> ProblemError:
    return ProblemError(503, detail, headers={"retry-after": "1"})


def summarize_errors(errors: Sequence[FieldError], total_count: int) -> str:
    suffix = f"; and {total_count - len(errors):,} more" if total_count > len(errors) else ""
    return "; ".join(error["message"] for error in errors) + suffix


class ErrorBudget:
    """Bounds the errors in a bulk response, which could otherwise number rows × fields."""

    def __init__(self) -> None:
        self._remaining_count = MAX_BULK_ERRORS

    def allocate(self, error_count: int) -> int:
        """Return how many of a row's `error_count` errors to list, and deduct them."""
        listed_count = max(1, min(error_count, MAX_ERRORS, self._remaining_count))
        self._remaining_count -= listed_count
        return listed_count

    def build_details(self, errors: Sequence[FieldError]) -> ProblemDetails:
        return build_invalid_request_error(errors, self.allocate(len(errors))).details

    def limit_warnings(self, score: Any) -> None:
        """Truncate the `warnings` of a `ScoreRecord`, and count the rest in `warnings_omitted`."""
        if score and (warnings := score.warnings):
            listed_count = self.allocate(len(warnings))
            if listed_count < len(warnings):
                score.warnings = warnings[:listed_count]
                score.warnings_omitted = len(warnings) - listed_count


def limit_single_warnings(score: Any) -> None:
    """Truncate the `warnings` of a single application's `ScoreRecord` to `MAX_ERRORS`."""
    if score and len(score.warnings) > MAX_ERRORS:
        ErrorBudget().limit_warnings(score)


def build_field_error(field: str, code: str, text: str) -> FieldError:
    name = to_printable_name(field)
    return {"field": name, "code": code, "message": f"{name} {text}"}


def to_printable_name(key: str) -> str:
    """Truncate `key` to `MAX_NAME_LENGTH` and escape any lone surrogates."""
    return key[:MAX_NAME_LENGTH].encode(errors="backslashreplace").decode()


def convert_field_errors(errors: Iterable[Mapping[str, Any]]) -> list[FieldError]:
    """Convert pydantic `errors` to the service's error codes, omitting the input values."""
    return [
        build_field_error(_format_location(error["loc"]), *_get_code_and_message(error))
        for error in errors
    ]


def _format_location(location: Sequence[str | int]) -> str:
    """Return the name of a model input, or the dotted path of any other key."""
    if len(location) > 1 and location[0] in ("features", "columns"):
        location = location[1:]
    return ".".join(map(str, location)) if location else "body"


def _get_code_and_message(error: Mapping[str, Any]) -> tuple[str, str]:
    kind, message = error["type"], error["msg"]
    if error["input"] is REPEATED and kind != "extra_forbidden":
        return "repeated", "is given more than once"
    if kind in _PYDANTIC_ERRORS:
        return _PYDANTIC_ERRORS[kind]
    if kind in ("invalid", "too_large", "unsupported"):  # Raised by the validators in `schemas`.
        return kind, message
    if kind == "string_pattern_mismatch" and ID_PATTERN in message:
        return "invalid", "must hold no control character"
    if message.startswith(("Input should", "String should", "List should")):
        return "invalid", "must " + message.split(" ", 2)[2]
    return "invalid", f"is invalid: {message.removeprefix('Value error, ')}"


def describe_error_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Build a route's OpenAPI `responses` for the error `statuses` that it raises."""
    schema = {"$ref": "#/components/schemas/ProblemDetails"}
    return {
        status: {
            "description": _STATUS_DESCRIPTIONS[status],
            "content": {PROBLEM_JSON: {"schema": schema}},
        }
        for status in statuses
    }
