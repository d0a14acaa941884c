"""Decodes request bodies (JSON, batches and Arrow) into coded applications."""
