"""Export a version as a scikit-learn estimator in a joblib file."""

from pathlib import Path

import joblib

from pdscore.model_store import Version
from pdscore.model_store.outputs import OutputKind, open_output_path
from pdscore.training.classifier import PDClassifier

_ESTIMATOR = OutputKind(
    "an estimator from pdscore", (), rb"(?s)\A\x80.{,200}pdscore", is_private=False
)


def export_estimator(version: Version, path: Path) -> None:
    with open_output_path(path, _ESTIMATOR) as temporary_path:
        joblib.dump(PDClassifier.from_model(version.model), temporary_path)
