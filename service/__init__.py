"""The HTTP service, its ledger and monitoring."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pdscore.service.app import create_app
    from pdscore.service.ledger.loans import read_ledger_table

__all__ = ["create_app", "read_ledger_table"]

_MODULES = {"create_app": "app", "read_ledger_table": "ledger.loans"}


def __getattr__(name: str) -> object:
    """Import FastAPI lazily, since the ledger commands do not need it."""
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
