"""Generate a starter config from the data, for the lender to complete."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pdscore.scoring.errors import DataError
from pdscore.scoring.fields import CategoryField, Field, NumberField, normalize_level
from pdscore.scoring.values import Floats
from pdscore.training.data import codes, kept_out
from pdscore.training.data.duration_settings import infer_duration_settings, rank_start_dates
from pdscore.training.data.loans import Loans, read_loans
from pdscore.training.data.screening import ScreenedFields, screen_columns
from pdscore.training.data.split import hold_out
from pdscore.training.evaluation.leakage import FieldStrength, measure_field_strengths
from pdscore.training.io.names import format_list
from pdscore.training.io.reading import Source, read_table
from pdscore.training.io.vocabulary import Vocabulary
from pdscore.training.options import DEFAULT_HORIZON_MONTHS
from pdscore.training.settings import Settings

_SAMPLE_ROWS = 50_000
_MAX_LISTED_TOKENS = 100

_DEFAULT_DATE = re.compile(r"\b(default|charged? ?off|writ(e|ten) ?off)")

_DEFINITION_HEADER = """
# What the PD is a probability of. Both are stored with the model, and monitoring needs the horizon.
# default_definition = "90 days past due"\
"""
_POLICY_SECTION = """
# max_fields = 10       # by default, validation decides how many
# shapes = "monotone"   # by default, an effect may turn where the evidence is clear
# holdout = 0.2         # the share of loans that judges the model
# unknown = "average"   # score levels and nulls that training never saw; do not refuse them"""
_BASE_RATE_LINE = (
    "# base_rate = 0.04      # the true default rate, if these loans were sampled by outcome"
)
_SCALE_SECTION = """
# Points and grades. Each grade runs up to its max_pd, and the last must reach 1.
# [scale]
# base_points = 600
# base_odds = 50
# points_to_double = 20
# grades = [
#     { name = "A", max_pd = 0.01 },
#     { name = "B", max_pd = 0.05 },
#     { name = "C", max_pd = 1.0 },
# ]"""
_FIELDS_HEADER = """
# The candidate fields. Training keeps those that improve the model.
# A number may also have a valid `minimum` and `maximum`, and a category the `order` of its levels.
# `direction = "increasing"` means that PD never falls as the number rises.
# A committee's constraints are `knots`, `floor`, `cap`, `points` and `curve = "linear"`.
# A declined applicant is told the `reason_code`, and a sentence made from the `description`.
# To word that sentence yourself, fill in `reasons`."""


@dataclass(frozen=True)
class StarterConfig:
    text: str
    words: dict[str, list[str]]
    """The non-numeric tokens in each numeric column. Training rejects them until declared."""
    notes: tuple[str, ...]
    """Where durations were found, or why a column that is named like them was not used."""


def build_starter_config(source: Source, settings: Settings) -> StarterConfig:
    """Build a config in which `settings` and durations are active, and suggestions are comments."""
    expected_names = settings.get_columns("target", "id", "date", "fit_only")
    inferred = infer_duration_settings(
        read_table(source, settings.reading, expect=expected_names, text=expected_names), settings
    )
    settings = inferred.settings
    notes = (*inferred.notes, *_describe_durations(settings))
    loans = read_loans(source, settings)
    # The suggestions affect the model, so they are computed from training rows only.
    held_out = hold_out(loans.outcomes, settings.holdout, settings.seed)
    screened = screen_columns(loans, held_out, settings, tolerate_non_numeric=True)
    sample, defaults = screened.training.sample(_SAMPLE_ROWS), loans.outcomes.defaults
    if sample.outcomes.defaults.all() or not sample.outcomes.defaults.any():
        raise DataError(f"All the loans have one outcome. Check {settings.target} and --bad.")
    vocabulary = Vocabulary(settings.vocabulary)
    strengths = {
        strength.name: strength
        for strength in measure_field_strengths(
            screened.training, settings.seed, vocabulary, _SAMPLE_ROWS
        )
    }
    counts = f"{len(defaults):,} loans, {defaults.sum():,} of them defaults"
    lines = [
        _to_comment(f"From {loans.name}: {counts}."),
        *map(_to_comment, (*notes, *loans.notes, *screened.notes)),
        "",
        *_render_column_roles(loans, settings, screened.kept_out, strengths),
        *_render_exclude_list(settings, strengths),
        *_render_allow_list(screened.kept_out),
        *_render_horizon_section(settings),
        _POLICY_SECTION,
        *([] if settings.has_durations else [_BASE_RATE_LINE]),
        *_render_reading_section(settings, screened),
        _SCALE_SECTION,
        _FIELDS_HEADER,
    ]
    for field, coded in zip(sample.fields, sample.coded, strict=True):
        lines += _render_field_section(field, coded, strengths[field.name].auc, settings)
    return StarterConfig("\n".join(lines) + "\n", screened.words, notes)


def _describe_durations(settings: Settings) -> Iterator[str]:
    if not settings.has_durations:
        return
    source = settings.duration or f"{settings.date} to {settings.end_date}, as of {settings.as_of}"
    yield f"Durations come from {source}. Open loans are used, and every month gets a PD."
    if not settings.term:
        yield "No column of terms in months was found. Set `term` to get lifetime PDs."


def _render_column_roles(
    loans: Loans, settings: Settings, reasons: dict[str, str], strengths: dict[str, FieldStrength]
) -> Iterator[str]:
    """Yield each column role: its configured value, or a comment with the best candidate."""
    ids = [name for name, reason in reasons.items() if reason == kept_out.IDENTIFIER]
    dates = {
        name: codes.normalize_name(name)
        for name, reason in reasons.items()
        if reason == kept_out.DATE
    }
    start_dates = rank_start_dates(list(dates), Vocabulary(settings.vocabulary))
    default_dates = [
        name for name, normalized_name in dates.items() if _DEFAULT_DATE.search(normalized_name)
    ]
    weights = [
        name
        for name, strength in strengths.items()
        if strength.could_be_weight and strength.suspicion
    ]

    outcome_roles: list[tuple[str, Sequence[object], str]]
    if settings.has_durations:
        outcome_roles = [
            ("good", [["0"]], "the labels of open and repaid loans; any other is left out"),
            ("prepaid", [["prepaid"]], "the labels that mean repaid early"),
            ("date", start_dates, "when each loan began"),
            ("duration", [], "the months for which each loan was observed")
            if settings.duration
            else ("end_date", [], "when each loan ended"),
            ("term", [], "each loan's term in months; always a field"),
        ]
    else:
        outcome_roles = [
            ("good", [["0"]], "the labels that mean repaid; loans with any other are left out"),
            ("date", start_dates, "when each loan began; the latest are held out"),
            ("default_date", default_dates, "only defaults within the horizon count"),
        ]

    yield f"target = {_to_toml(loans.table.find(settings.target))}"
    for name, candidates, description in (
        ("bad", [["1"]], "the labels that mean default"),
        *outcome_roles,
        ("id", ids, "carried into scored files"),
        ("group", [], "one borrower's loans stay on one side of every split"),
        ("weight", weights, "the number of loans that each row represents"),
        *([("fit_only", [], "marks rows with inferred outcomes")] if settings.fit_only else []),
    ):
        configured_value = getattr(settings, name)
        value = _to_toml(configured_value or next(iter(candidates), "column"))
        yield f"{'' if configured_value else '# '}{name} = {value}  # {description}"


def _render_exclude_list(settings: Settings, strengths: dict[str, FieldStrength]) -> Iterator[str]:
    yield "\n# Exclude every column that was not known when the loan was applied for."
    yield "exclude = ["
    yield from (f"    {_to_toml(name)}," for name in settings.exclude)
    for name, strength in strengths.items():
        if strength.suspicion:
            label = (
                "a leak, unless it is the `weight`"
                if strength.could_be_weight
                else "suspected leak"
            )
            yield f"    # {_to_toml(name)},  # {label}: {strength.suspicion}"
    yield "]"


def _render_allow_list(reasons: dict[str, str]) -> Iterator[str]:
    yield "\n# Kept out by default. Uncomment a column to let training consider it. List here, too,"
    yield "# a suspected leak that is known in time. `include` would also force it into the model."
    yield "allow = ["
    overridable_reasons = (kept_out.IDENTIFIER, kept_out.DATE, kept_out.FREE_TEXT, kept_out.UNNAMED)
    for name, reason in reasons.items():
        if reason in overridable_reasons or kept_out.is_protected(reason):
            yield f"    # {_to_toml(name)},  # {reason}"
    yield "]"
    for unusable_reason in (kept_out.EMPTY, kept_out.CONSTANT, kept_out.DURATION):
        if names := [name for name, reason in reasons.items() if reason == unusable_reason]:
            yield _to_comment(f"{unusable_reason.capitalize()}: {format_list(names)}.")
    protected = [name for name, reason in reasons.items() if kept_out.is_protected(reason)]
    yield f"# audit = {_to_toml(protected)}  # the report compares these groups; never fields"


def _render_horizon_section(settings: Settings) -> Iterator[str]:
    yield _DEFINITION_HEADER
    horizon_months = settings.horizon_months or DEFAULT_HORIZON_MONTHS
    yield f"{'' if settings.horizon_months else '# '}horizon_months = {horizon_months}"
    if settings.as_of:
        yield f"as_of = {settings.as_of}  # the date on which the outcomes were taken: check it"
    elif not settings.has_durations:
        yield "# as_of = 2024-06-30    # the outcomes' date: loans under the horizon are left out"


def _render_reading_section(settings: Settings, screened: ScreenedFields) -> Iterator[str]:
    options = settings.reading.model_dump(exclude_defaults=True)
    if options or screened.words:
        yield "\n[reading]"
    yield from (f"{name} = {_to_toml(value)}" for name, value in options.items())
    if screened.words:
        yield "# These columns of numbers also hold words, which training refuses. List the words"
        yield '# that mean missing; for any other, mend the cells or set type = "category".'
        for name, tokens in screened.words.items():
            yield _to_comment(f"  In {name}: {', '.join(tokens[:_MAX_LISTED_TOKENS])}")
        all_tokens = [
            token for tokens in screened.words.values() for token in tokens[:_MAX_LISTED_TOKENS]
        ]
        missing = list(dict.fromkeys([*settings.reading.missing, *all_tokens]))
        yield f"# missing = {_to_toml(missing)}"


def _render_field_section(
    field: Field, coded: Floats, auc: float, settings: Settings
) -> Iterator[str]:
    missing = np.isnan(coded)
    statistics = f"{missing.mean():.1%} missing; " if missing.any() else ""
    statistics += f"AUC {auc:.2f} by itself"
    yield f"\n[fields.{_to_toml(field.name)}]"
    if isinstance(field, CategoryField):
        # Among numeric codes NA is missing, and declaring the type would make it a level.
        comment_prefix = "# " if set(field.missing) - set(settings.reading.missing) else ""
        summary = _to_comment(f"{format_list(field.levels)}; {statistics}")
        yield f'{comment_prefix}type = "category"  {summary}'
        reasons = f'values = {{ {_to_toml(field.levels[0])} = "" }}'
    else:
        yield from _render_number_settings(field, coded[~missing], statistics)
        reasons = 'high = "", low = ""'
    yield '# description = ""'
    yield '# reason_code = ""'
    yield f"""# reasons = {{ {reasons}{', missing = ""' if missing.any() else ""} }}"""


def _render_number_settings(field: NumberField, values: Floats, statistics: str) -> Iterator[str]:
    value_range = f"{values.min():.6g} to {values.max():.6g}" if len(values) else "rarely filled"
    unit = f" ({field.unit})" if field.unit else ""
    yield f'type = "number"  # {value_range}{unit}; {statistics}'
    if codes.could_be_codes(field.name, values):
        yield '# Only a few whole values: if they are codes, make the type "category".'
    if special := codes.find_suspected_codes(values):
        yield f"# special = [{', '.join(map(normalize_level, special))}]  # these look like codes"
    yield '# direction = "increasing"  # or "decreasing"'


def _to_toml(value: object) -> str:
    """Serialize `value` as JSON, which is valid TOML once U+007F is escaped."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _to_comment(text: str) -> str:
    return "# " + "".join(character if character.isprintable() else " " for character in text)
