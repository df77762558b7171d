"""The merged log of a command and its children, on standard error."""

import contextlib
import json
import re
import sys
from dataclasses import dataclass
from datetime import UTC, datetime


@dataclass(frozen=True)
class LogMux:
    """Writes each line with the name of its process. It holds no state, so any thread may call it."""

    name: str
    log_format: str
    # Tells the lines of a further model from those of the first.
    model: str = ""

    def info(self, text: str) -> None:
        # Text from another machine must not start a line of its own, or send the terminal escape codes.
        self.relay(self.name, re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text))

    def relay(self, name: str, line: str) -> None:
        name = f"{self.model}/{name}" if self.model else name
        with contextlib.suppress(OSError):
            sys.stderr.write(
                f"{_as_json(name, line)}\n" if self.log_format == "json" else f"{name:<10}| {line}\n"
            )
            sys.stderr.flush()


def _as_json(name: str, line: str) -> str:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return json.dumps({**json.loads(line), "process": name})
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": time, "level": "info", "message": line, "process": name})
