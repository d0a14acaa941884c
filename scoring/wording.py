"""Reason texts for each state of a field's value."""

import re

from pdscore.scoring.fields import CategoryField, Field, NumberField, normalize_level

_WORD_BREAK = re.compile(
    r"[_.\s]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z]{2})"
    r"|(?<=[A-Za-z]{3})(?=[0-9])|(?<=[0-9])(?=[A-Za-z]{3})"
)
_ABBREVIATIONS = {
    "amnt": "amount",
    "amt": "amount",
    "avg": "average",
    "bal": "balance",
    "mths": "months",
    "yrs": "years",
} | {acronym: acronym.upper() for acronym in ("apr", "cltv", "dpd", "dti", "fico", "ltv")}
_COUNT = re.compile(r"^(?:num|nb|n) (?:of )?")
_QUESTION = re.compile(r"^(?:has|have|had|is|was|owns) | flag$", re.IGNORECASE)
_YES_NO = {"1": "yes", "true": "yes", "y": "yes", "0": "no", "false": "no", "n": "no"}
_PREPOSITION = re.compile(r" (?:of|in|on|to|at|by|for|per|with|since|over|from)\b| ?[(,]")
_PLURAL = re.compile(r"[a-z]{2}[^siu\W\d]s$")


def describe_too_high(field: Field) -> str:
    return field.reasons.high or field.reason_text or _describe_amount(field, "too high", "1")


def describe_too_low(field: Field) -> str:
    return field.reasons.low or field.reason_text or _describe_amount(field, "too low", "0")


def describe_missing(field: Field) -> str:
    return field.reasons.missing or _build_sentence(field, "missing")


def describe_values(field: Field) -> dict[float, str]:
    """Return the sentence for each level or special code, by its coded value."""
    if isinstance(field, CategoryField):
        texts = {
            float(index): field.reason_text or _describe_level(field, level)
            for index, level in enumerate(field.levels)
        }
        overrides = {field.encode(level): text for level, text in field.reasons.values.items()}
    else:
        # `reason_text` describes an amount, which a special code is not.
        texts = {
            code: _build_sentence(field, f"reported as code {code:.15g}") for code in field.special
        }
        overrides = {float(code): text for code, text in field.reasons.values.items()}
    return {value: overrides.get(value, text) for value, text in texts.items()}


def describe_reported(field: Field) -> str:
    return field.reason_text or _build_sentence(field, "on record")


def describe_unseen_level(field: Field) -> str:
    return field.reason_text or _build_sentence(field, "of a kind that is rarely seen")


def _describe_amount(field: Field, state: str, flag_value: str) -> str:
    """Describe a number as `state`, or as `flag_value` for a 0/1 flag such as `has_phone`."""
    if field.opposes_trend:  # "Late payments are too low" would be absurd.
        return f"{_build_subject(field)}, in relation to other details of the application"
    is_flag = isinstance(field, NumberField) and field.training_range == (0, 1)
    return (is_flag and _describe_flag(field, flag_value)) or _build_sentence(field, state)


def _describe_level(field: CategoryField, level: str) -> str:
    return _describe_flag(field, level) or _build_sentence(field, f'"{level}"')


def _describe_flag(field: Field, value: str) -> str | None:
    """Return 'The answer to "Has phone" is no' for a yes/no field, or else None."""
    subject, key = _build_subject(field), normalize_level(value)
    if not _QUESTION.search(subject) or (key not in _YES_NO and key not in ("yes", "no")):
        return None
    return f'The answer to "{subject.removesuffix(" flag")}" is {_YES_NO.get(key, key)}'


def _build_sentence(field: Field, state: str) -> str:
    """Build a sentence such as "Bureau score is too low" or "Late payments are too high"."""
    subject = _build_subject(field)
    verb = "are" if _PLURAL.search(_PREPOSITION.split(subject)[0]) else "is"
    return f"{subject} {verb} {state}"


def _build_subject(field: Field) -> str:
    subject = field.description.strip().rstrip(".") or _humanize_name(field.name)
    return subject[:1].upper() + subject[1:]


def _humanize_name(name: str) -> str:
    """Expand `name` to words, keeping likely acronyms: "FICO score", but "loan amount"."""
    tokens = [token for token in _WORD_BREAK.split(name) if token]
    is_upper_case = name.isupper() and len(tokens) > 1
    tokens = [token.lower() if is_upper_case or token.istitle() else token for token in tokens]
    return (
        _COUNT.sub("number of ", " ".join(_ABBREVIATIONS.get(token, token) for token in tokens))
        or name
    )
