"""LightGBM on loan-months, with a model for each hazard. It runs in the peers' environment."""

import sys
import time

import lightgbm as lgb
import numpy as np
import pandas as pd

MAX_MONTH = 36
SETTINGS = {
    "objective": "binary",
    "learning_rate": 0.03,
    "num_leaves": 15,
    "feature_fraction": 0.7,
    "bagging_fraction": 0.8,
    "bagging_freq": 1,
    "min_data_in_leaf": 200,
    "lambda_l2": 10,
    "verbose": -1,
}


def fit_hazard(features, loans, event):
    rows = np.repeat(np.arange(len(loans)), loans["months"])
    ages = pd.Series(rows).groupby(rows).cumcount().to_numpy() + 1
    labels = (ages == loans["months"].to_numpy()[rows]) & (loans["status"] == event).to_numpy()[
        rows
    ]
    table, is_validation = features.iloc[rows].assign(age=ages), rows % 5 == 0
    training, validation = (
        lgb.Dataset(table[mask], labels[mask]) for mask in (~is_validation, is_validation)
    )
    callbacks = [lgb.early_stopping(50, verbose=False)]
    return lgb.train(SETTINGS, training, 2_000, [validation], callbacks=callbacks)


def main(directory):
    loans, test = (pd.read_parquet(f"{directory}/{name}.parquet") for name in ("training", "test"))
    features = loans.drop(columns=["status", "months"])
    text_columns = features.select_dtypes(exclude="number")
    types = {name: features[name].astype("category").dtype for name in text_columns}
    started = time.process_time()
    models = [fit_hazard(features.astype(types), loans, event) for event in ("default", "prepaid")]
    seconds = time.process_time() - started
    test = test[features.columns].astype(types)
    survival, cumulative_pd = np.ones(len(test)), np.zeros((len(test), MAX_MONTH + 1))
    for age in range(1, MAX_MONTH + 1):
        default, prepayment = (model.predict(test.assign(age=age)) for model in models)
        cumulative_pd[:, age] = cumulative_pd[:, age - 1] + survival * default
        survival *= 1 - default - prepayment
    np.savez(f"{directory}/result.npz", cumulative_pd=cumulative_pd, seconds=seconds)


if __name__ == "__main__":
    main(sys.argv[1])
