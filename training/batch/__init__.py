"""Batch scoring of frames and files, locally or on a cluster."""
