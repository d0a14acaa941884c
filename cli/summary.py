"""The summary printed after training or recalibration."""

import shlex
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from pdscore.model_store import Artifact, Version
from pdscore.model_store.evidence import Metrics
from pdscore.model_store.pipeline import Cause, FieldChoice, Selection
from pdscore.model_store.provenance import Split
from pdscore.scoring.fields import Field, ReasonTexts
from pdscore.scoring.shapes import Shape, infer_shapes
from pdscore.training.data.split import HELD_OUT
from pdscore.training.io.names import format_list

Sections = dict[str, Iterable[str]]

# Limits that keep a summary of 2,000 columns readable. The JSON and the report are complete.
_MAX_LINES = 50
_MAX_NAMES = 120

_DROP_CAUSE_HEADINGS: dict[Cause, str] = {
    "redundant": "nearly the same as a field that was kept",
    "adds nothing": "adding too little to the fields that were kept",
    "over max_fields": "beyond --max-fields",
    "screened out": "screened out early, as adding little to stronger fields",
}


def build_summary_document(artifact: Artifact, version: Version, champion: int | None) -> object:
    model, pipeline, provenance = artifact.model, artifact.pipeline, artifact.provenance
    return {
        "version": version.number,
        "sha256": version.sha256,
        "champion": champion == version.number,
        "fields": [field.name for field in model.fields],
        "unused": [unused.name for unused in model.unused],
        "kept_out": provenance.kept_out,
        "unlabelled": provenance.unlabelled,
        "unworded_fields": _find_unworded_fields(model.fields),
        "selection": pipeline.selection,
        "shapes": infer_shapes(model),
        "columns": len(pipeline.columns),
        "components": provenance.components,
        "pairs": len(model.pairs),
        "penalty": pipeline.penalty,
        "calibrator": pipeline.calibrator,
        "split": provenance.split,
        "vintages": provenance.vintages,
        "metrics": artifact.metrics,
        "notes": provenance.notes,
    }


def format_summary(artifact: Artifact, version: Version, champion: int | None) -> str:
    model, pipeline, provenance = artifact.model, artifact.pipeline, artifact.provenance
    selection, shapes = pipeline.selection, infer_shapes(model)
    sections: Sections = {
        "Rows": _describe_split(provenance.split, model.term_structure is not None),
        "Fields": _describe_fields(selection, shapes),
        "Dropped": _describe_dropped_fields(
            [choice for choice in selection.fields if not choice.is_selected]
        ),
        "Kept out": _group_by_reason(provenance.kept_out.items()),
        "Validation": _describe_losses(selection),
        "Shapes": _describe_shapes(selection, shapes),
        "Reasons": _describe_wording(model.fields),
        "Model": [
            f"{provenance.components} components of {len(pipeline.columns)} columns, "
            f"pairs {len(model.pairs)}, penalty {pipeline.penalty:.3g}"
        ],
    }
    return format_sections(sections | build_evaluation_sections(artifact), version, champion)


def build_evaluation_sections(artifact: Artifact) -> Sections:
    """Build the metrics, checks, cautions and notes sections, common to all new versions."""
    metrics, base_rate = artifact.metrics, artifact.provenance.settings["base_rate"]
    return {
        metrics.judged_on.capitalize(): _describe_metrics(metrics),
        "By month": list(_describe_horizons(artifact)),
        "Base rate": [f"PDs, and the figures above, are for a default rate of {base_rate:.2%}."]
        if base_rate
        else [],
        "Checks": [
            f"{check.name}{'' if check.passed else ' FAILED'}: {check.detail}"
            for check in metrics.checks
        ],
        "Cautions": metrics.cautions,
        "Notes": _truncate_notes(artifact.provenance.notes),
    }


def format_sections(sections: Sections, version: Version, champion: int | None) -> str:
    """Format `sections` as titled columns of text, followed by the status of `version`."""
    lines = [
        textwrap.fill(
            text,
            100,
            initial_indent=f"{'' if row else title:13}",
            subsequent_indent=" " * 15,
            break_on_hyphens=False,
        )
        for title, texts in sections.items()
        for row, text in enumerate(texts)
    ]
    return "\n".join([*lines, "", _describe_status(version, champion)])


def _describe_horizons(artifact: Artifact) -> Iterator[str]:
    curves, structure = artifact.evidence.curves, artifact.model.term_structure
    if not (curves and structure):
        return
    for horizon in curves.horizons:
        auc = f", AUC {horizon.auc.value:.3f}" if horizon.auc else ""
        rates = f"mean PD {horizon.rate.mean_pd:.2%} against {horizon.rate.rate:.2%} observed"
        yield f"{horizon.months} months: {rates}{auc}"
    yield f"Months after {structure.observed_months} are extrapolated."


def _describe_split(split: Split, has_durations: bool) -> Iterator[str]:
    defaults = "defaults at any age" if has_durations else "defaults"
    yield f"{split.training_rows:,} for training, with {split.training_defaults:,} {defaults}"
    if split.fit_only_rows:
        yield f"{split.fit_only_rows:,} more with inferred outcomes, for fitting only"
    if split.method != "none":
        counts = f"{split.held_out_rows:,} held out, with {split.held_out_defaults:,} {defaults}"
        yield f"{counts} ({HELD_OUT[split.method]})"


def _describe_fields(selection: Selection, shapes: dict[str, Shape]) -> Iterator[str]:
    selected = [choice for choice in selection.fields if choice.is_selected]
    if not selected:
        yield f"{len(shapes):,}: {_format_names(list(shapes))}"
        return
    yield f"{len(selected):,} of {len(selection.fields):,} candidates, strongest first"
    yield from (f"{choice.name}: {choice.why}" for choice in selected[:_MAX_LINES])
    if remaining := selected[_MAX_LINES:]:
        yield f"and {_format_names([choice.name for choice in remaining])}"


def _describe_dropped_fields(dropped: list[FieldChoice]) -> Iterator[str]:
    if not dropped:
        return
    yield f"{len(dropped):,}, which a request may send or leave out"
    if len(dropped) <= _MAX_LINES / 2:
        yield from _group_by_reason((choice.name, choice.why) for choice in dropped)
        return
    for cause, heading in _DROP_CAUSE_HEADINGS.items():
        names = [
            f"{choice.name} (like {choice.redundant_with})"
            if choice.redundant_with
            else choice.name
            for choice in dropped
            if choice.cause == cause
        ]
        if names:
            yield f"{len(names):,} {heading}: {_format_names(names)}"
    yield "The report, and --json, give the evidence for each."


def _group_by_reason(reasons: Iterable[tuple[str, str]]) -> list[str]:
    names = defaultdict(list)
    for name, reason in reasons:
        names[reason].append(name)
    return [f"{_format_names(group)}: {reason}" for reason, group in names.items()]


def _describe_losses(selection: Selection) -> Iterator[str]:
    if not selection.losses:
        return
    yield "log-loss by number of fields, before shapes and pairs are settled"
    width = len(str(selection.losses[-1].fields))
    cells = [f"{trial.fields:>{width}}: {trial.log_loss:.4f}" for trial in selection.losses]
    for start in range(0, len(cells), 6):
        yield "   ".join(cells[start : start + 6])


def _describe_shapes(selection: Selection, shapes: dict[str, Shape]) -> Iterator[str]:
    yield from _group_by_reason(
        (name, shape.words) for name, shape in shapes.items() if shape.direction
    )[:_MAX_LINES]
    if not (reversible := [name for name, shape in shapes.items() if shape.reversed_by]):
        yield "Each shape holds for every possible application."
        return
    yield f"Pairs can reverse the effect of {', '.join(reversible)}."
    if selection.free_pairs and (gain := selection.free_pairs_gain):
        yield f"They cut validation log-loss by {gain:.1%}. --shapes monotone keeps each direction."


def _find_unworded_fields(fields: Sequence[Field]) -> list[str]:
    """Return the names of the `fields` whose reasons are generated from their column names."""
    return [
        field.name
        for field in fields
        if not (field.description.strip() or field.reason_text) and field.reasons == ReasonTexts()
    ]


def _describe_wording(fields: Sequence[Field]) -> Iterator[str]:
    if names := _find_unworded_fields(fields):
        yield (
            f"No written wording for {format_list(names)}. Applicants will read the column's name: "
            "set description, reason_text or reasons under [fields.NAME] in the config."
        )


def _describe_metrics(metrics: Metrics) -> Iterator[str]:
    yield f"AUC       {metrics.auc:<8.4f} baseline 0.5"
    yield f"PR area   {metrics.pr_area:<8.4f} baseline {metrics.observed_rate:.4f}"
    yield f"log-loss  {metrics.log_loss:.4f}"
    yield f"mean PD   {metrics.mean_pd:<8.2%} observed rate {metrics.observed_rate:.2%}"
    if metrics.unknown_rows:
        yield f"rows with an unknown value, scored at the average: {metrics.unknown_rows}"


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= _MAX_NAMES else format_list(names)


def _truncate_notes(notes: Sequence[str]) -> Iterator[str]:
    yield from notes[:_MAX_LINES]
    if len(notes) > _MAX_LINES:
        yield f"and {len(notes) - _MAX_LINES:,} more, which the report and --json give"


def _describe_status(version: Version, champion: int | None) -> str:
    saved = f"Saved version {version.number} in {version.store_location}"
    if champion == version.number:
        return f"{saved}. It is the champion."
    command = f"pdscore promote {version.number} --store {shlex.quote(version.store_location)}"
    if not all(check.passed for check in version.metrics.checks):
        return f'{saved}. It failed a check. To use it anyway: {command} --force "your reason"'
    return f"{saved}. To make it the champion: {command}"
