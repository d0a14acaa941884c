"""Refits a version's calibration intercept and slope to newer loans."""
