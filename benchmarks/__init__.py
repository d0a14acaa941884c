"""Benchmarks against alternative tools. Run as `python -m benchmarks.NAME`."""
