"""Fits the textbook pipeline that the peers serve, from `dataset.npz` in the current directory."""

from pathlib import Path

import joblib
import numpy as np
from skl2onnx import to_onnx
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

dataset = np.load("dataset.npz")
pipeline = make_pipeline(StandardScaler(), PCA(0.95), LogisticRegression())
pipeline.fit(dataset["values"], dataset["labels"])
joblib.dump(pipeline, "model.joblib")
graph = to_onnx(pipeline, dataset["values"][:1].astype(np.float32), options={"zipmap": False})
Path("model.onnx").write_bytes(graph.SerializeToString())
np.save("pds.npy", pipeline.predict_proba(dataset["values"])[:, 1])
scaler, pca, logistic = pipeline
weights = logistic.coef_[0] @ pca.components_ / scaler.scale_
np.savez("linear.npz", means=scaler.mean_, weights=weights)
