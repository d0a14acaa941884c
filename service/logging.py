"""JSON-lines logging through `logging`. No line contains an applicant's value or an API key.

The loggers are `pdscore` and `pdscore.access`, and a record's message is the JSON itself.
"""

import logging
import traceback
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

import msgspec

from pdscore.service.log_writer import log_writer

_logger = logging.getLogger("pdscore")
_encoder = msgspec.json.Encoder()


def configure_logging() -> None:
    """Send every record to stderr as JSON, unless logging is already configured."""
    logging.basicConfig(handlers=[JsonHandler()])
    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.INFO)


def log(level: Literal["info", "warning", "error"], event: str, **fields: object) -> None:
    line = {"time": datetime.now(UTC), "level": level, "event": event, **fields}
    _logger.log(logging.getLevelNamesMapping()[level.upper()], JsonLines([line]))


def describe_exception(error: BaseException) -> dict[str, object]:
    """Return the type and stack of `error`, but not its message, which may quote a request."""
    frames = traceback.extract_tb(error.__traceback__)
    return {"error": type(error).__name__, "at": [f"{f.filename}:{f.lineno}" for f in frames]}


class JsonLines(list[object]):
    """A log message that is serialized to JSON lazily, when a handler formats it."""

    def __str__(self) -> str:
        return _encoder.encode_lines(self).decode().rstrip()


class JsonHandler(logging.Handler):
    """Writes records to stderr as JSON, including those of other libraries."""

    def emit(self, record: logging.LogRecord) -> None:
        lines = record.msg if isinstance(record.msg, JsonLines) else [self._to_json_line(record)]
        with suppress(ValueError):  # Text that is not valid Unicode must not fail a request.
            log_writer.write(_encoder.encode_lines(lines))

    def flush(self) -> None:
        log_writer.flush()

    def _to_json_line(self, record: logging.LogRecord) -> dict[str, object]:
        error = record.exc_info and record.exc_info[1]
        return {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "event": record.name,
            "message": record.getMessage().strip(),
            **(describe_exception(error) if error else {}),
        }
