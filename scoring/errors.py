"""The exception hierarchy. Each message tells the user how to fix its cause."""


class PDScoreError(Exception):
    """Invalid input, configuration or stored state, as opposed to a bug in pdscore."""


class SettingsError(PDScoreError, ValueError):
    """A setting is unknown, out of range or in conflict with another."""


class DataError(PDScoreError, ValueError):
    """A table or an application cannot be read, trained on or scored."""


class StoreError(PDScoreError):
    """A version is missing or corrupt, or cannot be promoted."""


class LedgerError(PDScoreError):
    """The ledger cannot be opened, read or written."""
