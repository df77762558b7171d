"""Reads a JSON object from a stream, as it was written."""

import re
from collections.abc import Callable

from petalgate.chat.parsing.text_stream import Reading, TextStream

_STRUCTURE = re.compile(r'[{}"\\]')


class ObjectScanner:
    """Finds the end of a JSON object that comes in pieces."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._in_string = False
        self._escaped = -1
        self._seen = 0

    def end(self, piece: str) -> int | None:
        for match in _STRUCTURE.finditer(piece):
            character, at = match[0], self._seen + match.start()
            if at == self._escaped:
                continue
            if character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = at + 1 if character == "\\" else -1
            elif character != "\\":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return match.end()
        self._seen += len(piece)
        return None


def read_object(stream: TextStream, sink: Callable[[str], None], depth: int = 0) -> Reading[None]:
    """Passes on the text up to the end of the object that begins next, or of the `depth` that are open."""
    scanner = ObjectScanner(depth)
    while True:
        end = scanner.end(stream.text)
        sink(stream.take(len(stream.text) if end is None else end))
        if end is not None or stream.ended:
            return
        yield
