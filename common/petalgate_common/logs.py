"""The form of log lines, and the request that each belongs to.

A record's `extra` may hold `fields`, which a JSON line gains, and `details`, which a line of text ends with.
"""

import json
import logging
import re
import secrets
from contextvars import ContextVar
from datetime import UTC, datetime

# The `X-Request-Id` of the request that this task works for.
REQUEST_ID: ContextVar[str] = ContextVar("request_id", default="")


def adopt_request_id(given: str) -> str:
    """Takes the caller's id if it is safe in a header and in a log, and else makes one."""
    chosen = given if re.fullmatch(r"[A-Za-z0-9_.:-]{1,128}", given) else f"req_{secrets.token_hex(12)}"
    REQUEST_ID.set(chosen)
    return chosen


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        request = f" [{request_id}]" if (request_id := REQUEST_ID.get()) else ""
        # Text from a peer must not start a line of its own, or send the terminal escape codes.
        message = record.message + getattr(record, "details", "")
        message = re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], message)
        return f"{self.formatTime(record)} {record.levelname}{request} {message}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": REQUEST_ID.get(),
            "exception": self.formatException(record.exc_info) if record.exc_info else "",
        }
        return json.dumps(
            {key: value for key, value in line.items() if value} | getattr(record, "fields", {})
        )


def start_logging(level: str, form: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if form == "json" else _Text())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    for package in ("petalgate", "petalgate_worker", "petalgate_common"):
        logging.getLogger(package).setLevel(level.upper())
