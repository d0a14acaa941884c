"""The steps from training rows to a collapsed model. `fit` runs them in order."""
