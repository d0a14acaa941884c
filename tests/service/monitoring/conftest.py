from tests.cli.conftest import pdscore
from tests.service.ledger.conftest import location, postgres

__all__ = ["location", "pdscore", "postgres"]
