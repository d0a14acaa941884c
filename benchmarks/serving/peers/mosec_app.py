"""mosec with dynamic batching, and no validation."""

import json
from operator import itemgetter
from pathlib import Path

import joblib
import numpy as np
from mosec import Server, Worker


class Model(Worker):
    def __init__(self):
        super().__init__()
        self.pipeline = joblib.load("model.joblib")
        self.get_values = itemgetter(*json.loads(Path("names.json").read_text()))

    def forward(self, data):
        values = np.array([self.get_values(application) for application in data], float)
        return [{"pd": pd} for pd in self.pipeline.predict_proba(values)[:, 1].tolist()]


if __name__ == "__main__":
    server = Server()
    server.append_worker(Model, max_batch_size=32, max_wait_time=2)
    server.run()
