"""Flatten stored decisions into one table, with a column for each input."""

import json
from contextlib import suppress
from typing import Any, get_type_hints

import polars as pl
from pydantic_core import to_json

from pdscore.model_store import Store
from pdscore.scoring.errors import StoreError
from pdscore.scoring.pricing import PRICING_KEYS, AnnuityPricing, LoanPricing
from pdscore.scoring.reasons import MAX_REASONS
from pdscore.scoring.results import Decision, Score, get_decision_column_name
from pdscore.service.ledger.export import COLUMNS, Page
from pdscore.service.ledger.reading import BYTE_ORDER_MARK

FILE_SIGNATURE = rb"(?s)final_action.{1,300}override_action.{1,300}override_reason"
"""Matches an earlier export, which may be overwritten."""
_NOT_EXPORTED = ("warnings_omitted", "baseline")


def _get_number_columns(row_type: Any) -> dict[str, Any]:
    dtypes = {float: pl.Float64, float | None: pl.Float64, int: pl.Int64, int | None: pl.Int64}
    hints = get_type_hints(row_type).items()
    return {key: dtypes[hint] for key, hint in hints if hint in dtypes and key not in _NOT_EXPORTED}


_STORED_SCHEMA = {
    name: pl.Int64 if name in ("number", "decided_at", "version", "purged_at") else pl.String
    for name in COLUMNS
}
_SCORE_SCHEMA = _get_number_columns(Score) | {"grade": pl.String}
_AMOUNT_SCHEMA = _get_number_columns(Decision)
_PRICING_COLUMNS = [key for key in PRICING_KEYS if key not in _AMOUNT_SCHEMA]
_PREFIXED_KEYS = AnnuityPricing.model_fields.keys() - LoanPricing.model_fields.keys()
"""Inputs often have these names, and must keep their columns."""
_REASON_KEYS = ("code", "text")
_RESPONSE_DTYPE = pl.Struct(
    {
        "score": pl.Struct(_SCORE_SCHEMA),
        "decision": pl.Struct(
            {
                "action": pl.String,
                **_AMOUNT_SCHEMA,
                "reasons": pl.List(pl.Struct(dict.fromkeys(_REASON_KEYS, pl.String))),
            }
        ),
    }
)
_TIMESTAMP_DTYPE = pl.Datetime("ms", "UTC")
_OVERRIDE_SCHEMA: dict[str, Any] = {
    "number": pl.Int64,
    "override_action": pl.String,
    "override_reason": pl.String,
    "override_by": pl.String,
    "overridden_at": _TIMESTAMP_DTYPE,
    "overrides": pl.String,
}


class DecisionTable:
    """Builds export frames. The columns depend only on the store, so all pages share a schema."""

    def __init__(self, store: Store) -> None:
        self._is_number: dict[str, bool] = {}
        self._known_hashes: list[str] = []
        for number in store.versions():
            with suppress(StoreError):
                version = store.load(number)
                self._known_hashes.append(version.sha256)
                for field in (*version.model.fields, *version.model.unused):
                    is_number = self._is_number.get(field.name, True) and field.kind == "number"
                    self._is_number[field.name] = is_number
        self._columns = self._build_fixed_columns()
        self._labels = self._build_input_labels()

    def build_frame(self, page: Page) -> pl.DataFrame:
        columns = zip(*page.rows, strict=True) if page.rows else [()] * len(COLUMNS)
        stored = pl.DataFrame(dict(zip(COLUMNS, columns, strict=True)), _STORED_SCHEMA)
        overrides = pl.DataFrame(
            [
                (number, *(history[-1][key] for key in ("action", "reason", "by", "recorded_at")),
                 to_json(history).decode())
                for number, history in page.overrides.items()
            ],
            _OVERRIDE_SCHEMA,
            orient="row",
        )  # fmt: skip
        # Inputs are read as text, since an unused input may be sent in any type.
        request = {"pricing": pl.Struct(dict.fromkeys(_PRICING_COLUMNS, pl.Float64))}
        if self._is_number:
            request["features"] = pl.Struct(dict.fromkeys(self._is_number, pl.String))
        stored = stored.with_columns(inputs=_decode_requests(stored["request"], pl.Struct(request)))
        frame = stored.join(overrides, "number", "left", maintain_order="left").with_columns(
            pl.col("answer").str.json_decode(_RESPONSE_DTYPE),
        )
        # As series, since an expression would treat a name such as ^a$ as a regex.
        inputs = frame["inputs"].struct["features"].struct.unnest() if self._is_number else ()
        return frame.select(self._columns).hstack(
            [
                (column.cast(pl.Float64, strict=False) if is_number else column).alias(label)
                for column, is_number, label in zip(
                    inputs, self._is_number.values(), self._labels, strict=True
                )
            ]
        )

    def _build_fixed_columns(self) -> list[pl.Expr]:
        response, inputs = pl.col("answer").struct, pl.col("inputs").struct
        decision = response["decision"].struct
        reasons = [
            decision["reasons"].list.get(index, null_on_oob=True).struct[key].alias(name)
            for index in range(MAX_REASONS)
            for key, name in zip(
                _REASON_KEYS, (f"reason_{index + 1}_{x}" for x in _REASON_KEYS), strict=True
            )
        ]
        return [
            pl.col("id"),
            pl.col("decided_at").cast(_TIMESTAMP_DTYPE),
            *map(pl.col, ("caller", "application_id", "idempotency_key", "request_id", "trace_id")),
            *map(pl.col, ("version", "sha256")),
            *(response["score"].struct[name] for name in _SCORE_SCHEMA),
            *(
                decision[name].alias(get_decision_column_name(name))
                for name in ("action", *_AMOUNT_SCHEMA)
            ),
            *reasons,
            *(
                inputs["pricing"]
                .struct[name]
                .alias(f"pricing_{name}" if name in _PREFIXED_KEYS else name)
                for name in _PRICING_COLUMNS
            ),
            pl.coalesce("override_action", decision["action"]).alias("final_action"),
            *map(pl.col, list(_OVERRIDE_SCHEMA)[1:]),
            pl.col("outcome"),
            pl.col("date").str.to_date("%Y-%m-%d").alias("outcome_date"),
            # The store cannot name the inputs of a version that it does not hold.
            pl.when(~pl.col("sha256").is_in(self._known_hashes)).then("request").alias("request"),
            pl.col("purged_at").cast(_TIMESTAMP_DTYPE),
        ]

    def _build_input_labels(self) -> list[str]:
        """Return a column name for each input, prefixed with `input_` if it collides."""
        used_names, labels = {column.meta.output_name() for column in self._columns}, []
        for label in self._is_number:
            while label.casefold() in used_names:
                label = f"input_{label}"
            used_names.add(label.casefold())
            labels.append(label)
        return labels


def _decode_requests(requests: pl.Series, dtype: pl.Struct) -> pl.Series:
    requests = requests.str.strip_prefix(BYTE_ORDER_MARK)
    try:
        return requests.str.json_decode(dtype)
    except pl.exceptions.ComputeError:
        # polars rejects some numbers that the service accepts, such as a 40-digit integer.
        normalized = [
            json.dumps(json.loads(text, parse_int=lambda x: int(x) if len(x) < 19 else x))
            for text in requests
        ]
        return pl.Series(normalized).str.json_decode(dtype)
