"""Compares pdscore with other model servers: `python -m benchmarks.serving DATA_DIRECTORY`."""
