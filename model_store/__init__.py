"""The artifact's format, its versions, and which of them are the champion and the canary."""

from pdscore.model_store.artifact import Artifact
from pdscore.model_store.history import Deployment
from pdscore.model_store.store import Store
from pdscore.model_store.version import Version

__all__ = ["Artifact", "Deployment", "Store", "Version"]
