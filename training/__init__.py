"""Offline functionality: reading tables, fitting, reports and batch scoring."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pdscore.training.classifier import PDClassifier
    from pdscore.training.data.synthetic import synthetic_book
    from pdscore.training.model import TrainedModel
    from pdscore.training.pipeline import recalibrate, train

__all__ = ["PDClassifier", "TrainedModel", "recalibrate", "synthetic_book", "train"]

_MODULES = {
    "PDClassifier": "classifier",
    "TrainedModel": "model",
    "recalibrate": "pipeline",
    "synthetic_book": "data.synthetic",
    "train": "pipeline",
}


def __getattr__(name: str) -> object:
    """Import `name` lazily, so that batch scoring avoids scikit-learn's one-second import."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
