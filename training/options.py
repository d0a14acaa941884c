"""The type, default and description of each training setting that has a flag.

`settings` validates the values. This module imports only the standard library, so that
`pdscore --help` does not load numpy or polars.
"""

from typing import Any, Literal, NamedTuple

DEFAULT_PAIRS, MAX_PAIRS = 100, 200
"""The default limit on pair terms, and the highest, which is the default of free shapes."""
DEFAULT_HORIZON_MONTHS = 12

Basis = Literal["curves", "linear"]
Shapes = Literal["auto", "monotone", "free"]
Resample = Literal["none", "weights", "under", "over", "smote"]


class Option(NamedTuple):
    """The declaration of one flag."""

    value_type: Any
    metavar: str | None
    description: str
    default: Any = None

    def format_help(self) -> str:
        suffix = "" if self.default is None else f"  [default: {self.default}]"
        return self.description + suffix


_CROSS_VALIDATED_SUFFIX = "  [default: by validation]"

OPTIONS = {
    "target": Option(str, "COL", "The outcome."),
    "bad": Option(list[str], "LABEL", "A label of default, unless that is 1 or true. Repeatable."),
    "good": Option(list[str], "LABEL", "A label of no default; others are left out. Repeatable."),
    "prepaid": Option(list[str], "LABEL", "A label of early repayment. Repeatable."),
    "id": Option(str, "COL", "Names each loan; never a field."),
    "date": Option(str, "COL", "When each loan began."),
    "group": Option(str, "COL", "Keep each borrower on one side of every split."),
    "weight": Option(str, "COL", "The number of loans that each row represents."),
    "fit_only": Option(str, "COL", "Marks rows with inferred outcomes: fitted, never evaluated."),
    "horizon_months": Option(int, "N", "The months within which a default counts."),
    "as_of": Option(str, "DATE", "The date on which the outcomes were taken."),
    "default_date": Option(str, "COL", "When each loan defaulted."),
    "duration": Option(str, "COL", "The months for which each loan was observed."),
    "end_date": Option(
        str, "COL", "When each loan ended. With --date and --as-of, gives durations."
    ),
    "term": Option(str, "COL", "Each loan's term in months. It becomes a field."),
    "exclude": Option(list[str], "COL", "A column to keep out. Repeatable."),
    "allow": Option(
        list[str], "COL", "Consider a column that is kept out, or suspected as a leak. Repeatable."
    ),
    "include": Option(list[str], "COL", "Allow a column, and force it into the model. Repeatable."),
    "max_fields": Option(int, "N", "The most fields to use." + _CROSS_VALIDATED_SUFFIX),
    "shapes": Option(
        Shapes, None, "Whether effects may turn: on clear evidence, never, freely.", "auto"
    ),
    "holdout": Option(float, "SHARE", "The share of rows held out.", 0.2),
    "basis": Option(Basis, None, "Fit a curve or a line to each number.", "curves"),
    "pairs": Option(
        int,
        "N",
        f"The most pair terms; 0 for none.  [default: {DEFAULT_PAIRS}, or {MAX_PAIRS} if free]",
    ),
    "components": Option(
        int, "N", "Components to keep.  [default: all; by validation with --basis linear]"
    ),
    "penalty": Option(float, "X", "The ridge penalty." + _CROSS_VALIDATED_SUFFIX),
    "resample": Option(Resample, None, "How to rebalance training rows.", "none"),
    "base_rate": Option(float, "R", "The default rate to shift PDs to."),
    "unknown": Option(
        Literal["refuse", "average"],
        None,
        "What the model does with values it never saw.",
        "refuse",
    ),
    "seed": Option(int, "N", "The seed of the split and the folds.", 0),
}
