"""The durable record of decisions, their overrides and their outcomes, in SQLite or PostgreSQL."""

from pdscore.service.ledger.backends.database import Location, UnstorableError, locate
from pdscore.service.ledger.decisions import Entry, Write, generate_ids
from pdscore.service.ledger.ledger import Ledger
from pdscore.service.ledger.retries import ErasedError, KeyReusedError, Retry
from pdscore.service.ledger.writer import Writer

__all__ = [
    "Entry",
    "ErasedError",
    "KeyReusedError",
    "Ledger",
    "Location",
    "Retry",
    "UnstorableError",
    "Write",
    "Writer",
    "generate_ids",
    "locate",
]
