"""The type of a report section."""

from typing import Any

ReportData = dict[str, Any]
"""A JSON-serialisable report section, as `--json` prints it and the HTML template reads it."""
