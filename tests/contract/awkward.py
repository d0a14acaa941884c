"""A model with every field type, whose names and levels are edge cases for code generators."""

from pdscore.scoring.fields import CategoryField, NumberField, UnusedInput, normalize_level
from pdscore.scoring.model import Curve, Model

NUMBERS = [
    *("loan amount", "bureau.score", "âge", "收入", "30-59 days late", "% used", "PAY_0"),
    # Keywords, and names reserved by generated code or by schemas.
    *("class", "from", "None", "public", "function", "default", "constructor", "self"),
    *("type", "properties", "features", "d", "to_dict", "hashCode"),
    # These collide with names above once a generator has normalised them.
    *("loan_amount", "LoanAmount", "bureau score", "# used"),
    *("owner's age", 'size "m²"', "a\\b", "R&D > 0"),
]
LEVELS = {
    "home": ["own", "rent", "rent free", "rent-free"],
    "grade": ["A", "A+", "A-", "<1 year", "10+ years", "?"],
    "import": ["None", "class", "null", 'say "no"', "a\\b", "it's", "é", "e"],
    "Город": ["Москва", "Казань"],
    "Пол дома": ["1", "01", "2"],
    "2nd home": ["yes", "no"],
    "home.": ["two\nlines", "*/"],
}


def build_edge_case_model(**overrides):
    """Build a model with a distinct effect per field, so a misnamed value changes the PD."""
    numbers = [NumberField(name=name, training_range=(0, 100)) for name in NUMBERS]
    numbers += [
        NumberField(name="months employed", nullable=True, training_range=(0, 100), unit="%"),
        NumberField(name="Months_Employed", nullable=True, training_range=(0, 100)),
        NumberField(
            name="late",
            description='Ends a comment */ or a docstring """ \\u <script>alert(1)</script>',
            special=(-9, -7, 999, 50),
            unseen_special=(50,),
            minimum=0,
            maximum=100,
            training_range=(0, 100),
        ),
    ]
    categories = [_build_category(name, levels) for name, levels in LEVELS.items()]
    categories += [
        _build_category("état civil", ["marié", "célibataire"], nullable=True),
        _build_category("job", ["clerk", "cook"], nullable=True),
        _build_category("region", ["north", "south", "isles"], pooled=("isles",)),
        _build_category("is new", ["false", "true"]),
        _build_category("flagged", ["true"], nullable=True),
    ]
    curves = [_build_number_curve(field, 1 / rank) for rank, field in enumerate(numbers, 3)]
    curves += [_build_category_curve(field, 1 / rank) for rank, field in enumerate(categories, 9)]
    arguments = {"fields": (*numbers, *categories), "baseline": -3.0, "curves": tuple(curves)}
    arguments["unused"] = (
        UnusedInput(name="old score", kind="number"),
        UnusedInput(name="old band", kind="category", levels=("A+", "A-")),
        UnusedInput(name="old flag", kind="category", levels=("false", "true")),
        # Training lists no levels for an excluded category.
        UnusedInput(name="sex", kind="category"),
    )
    return Model(**arguments | overrides)


def _build_category(name, levels, **attributes):
    return CategoryField(name=name, levels=tuple(sorted(levels, key=normalize_level)), **attributes)


def _build_number_curve(field, effect):
    codes = {f"{code:g}": effect for code in field.special if code not in field.unseen_special}
    return Curve(
        field=field.name, knots=(0, 100), values=(-effect, effect), named=codes, missing=0.3
    )


def _build_category_curve(field, effect):
    unpooled = [level for level in field.levels if level not in field.pooled]
    named = {level: effect * (index - 1) for index, level in enumerate(unpooled)}
    return Curve(field=field.name, named=named, missing=0.2, other=0.1)
