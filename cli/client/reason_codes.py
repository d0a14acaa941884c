"""Compares the reason codes that a service publishes with those that a caller expects."""

from collections.abc import Iterator, Mapping

from pdscore.cli.client.differences import Schema
from pdscore.model_store import Store

SPEC_KEY = "x-reason-codes"


def add_reason_codes(spec: Schema, store: Store) -> None:
    """If `spec` lists no reason codes, add those of the version in `store` that it was typed to."""
    label = spec.get("info", {}).get("x-model", {})
    if label.get("version") in store.versions() and SPEC_KEY not in spec["info"]:
        version = store.load(label["version"])
        if version.sha256 == label.get("sha256"):
            spec["info"][SPEC_KEY] = version.model.reason_codes


def get_reason_codes(spec: Schema) -> dict[str, str]:
    """Return the reason code of each field, or an empty dictionary if `spec` lists none."""
    return dict(spec.get("info", {}).get(SPEC_KEY, {}))


def compare_reason_codes(expected: Mapping[str, str], actual: Mapping[str, str]) -> Iterator[str]:
    """Describe each field whose code changed, and each code that now means only other fields."""
    for name, code in expected.items():
        new_fields = [other for other in actual if actual[other] == code]
        if actual.get(name, code) != code:
            yield f"the reason code of {name} changes from {code} to {actual[name]}"
        elif new_fields and all(expected.get(other) != code for other in new_fields):
            yield f"reason code {code} meant {name}, and now means {', '.join(new_fields)}"
