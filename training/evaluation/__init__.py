"""Evaluation of a model on held-out rows: metrics, checks and cut-off strategy."""
