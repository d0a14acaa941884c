"""FastAPI with onnxruntime, following FastAPI's documentation."""

import json
from operator import attrgetter
from pathlib import Path

import numpy as np
import onnxruntime
from fastapi import FastAPI
from pydantic import BaseModel, create_model

NAMES = json.loads(Path("names.json").read_text())
Features = create_model("Features", **dict.fromkeys(NAMES, (float, ...)))
get_values = attrgetter(*NAMES)

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession("model.onnx", options)
app = FastAPI()


class Batch(BaseModel):
    applications: list[Features]


def predict(applications: list[Features]) -> list[float]:
    values = np.array([get_values(application) for application in applications], np.float32)
    return session.run(["probabilities"], {"X": values})[0][:, 1].tolist()


@app.post("/score")
async def score(application: Features) -> dict[str, float]:
    return {"pd": predict([application])[0]}


@app.post("/batch")
async def score_batch(batch: Batch) -> dict[str, list[float]]:
    return {"pd": predict(batch.applications)}
