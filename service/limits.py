"""Limits on request size, and on a worker's concurrent bulk requests."""

MAX_SINGLE_BYTES = 2**20
MAX_OUTCOMES_BYTES = 4 * 2**20
MAX_BULK_BYTES = 32 * 2**20
MAX_UNPACKED_BYTES = 128 * 2**20
"""The maximum decompressed size of an Arrow stream."""
MAX_BATCH_ROWS = 10_000
MAX_BATCH_CURVE_MONTHS = 600_000
"""The maximum total length of a batch's `cumulative_pd` arrays: about 25 MB of curves in JSON."""
MAX_TABLE_ROWS = 100_000
MAX_JSON_VALUES = 100_000
"""The maximum for one application, or for any request other than a batch or a table."""
MAX_TEXT_LENGTH = 4096
MAX_ID_LENGTH = 255

MAX_BULK_RUNNING = 2
MAX_BULK_HELD = 256
MAX_BULK_HELD_BYTES = 256 * 2**20
"""With `MAX_BULK_HELD`, bounds the bulk requests that are being received, queued or processed."""
