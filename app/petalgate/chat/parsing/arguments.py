"""Turns arguments that are not written as JSON into JSON, as they arrive. Those that are cut stay unclosed."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Callable
from typing import Any

import orjson

from petalgate.chat.parsing.text_stream import Match, Reading, TextStream
from petalgate.chat.schema.nodes import ANY, Node
from petalgate_common.chat_formats.spec import QuotedArguments, TaggedArguments
from petalgate_common.chat_formats.writing import fill

_NO_VALUE = object()
_WORD_END = re.compile(r"[:,{}\[\]]")
_MAX_DEPTH = 100
# Python's parser is given no long text, since it has no bound of its own on memory.
_MAX_PYTHON_CHARACTERS = 2**14


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _parse(text: str, *, python: bool) -> tuple[Any, str]:
    """The value that the text spells, with its JSON. With `python`, it may be any literal of Python's."""
    with contextlib.suppress(ValueError, RecursionError):
        # `int` refuses NaN and Infinity, which are no JSON.
        return json.loads(text, parse_constant=int), text.strip()
    if not python and text.strip() not in ("True", "False", "None"):
        return _NO_VALUE, ""
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text.strip()) if len(text) <= _MAX_PYTHON_CHARACTERS else _NO_VALUE
        written = json.dumps(value, ensure_ascii=False, allow_nan=False)
        return (value, written) if orjson.loads(written) == value else (_NO_VALUE, "")
    except (ValueError, SyntaxError, TypeError, OverflowError, MemoryError, RecursionError):
        return _NO_VALUE, ""


def _typed(text: str, node: Node) -> str:
    """An unquoted value as JSON: a string, unless it spells a value of another type that the schema allows."""
    value, written = _parse(text, python="string" not in node.types)
    if value is _NO_VALUE or ("string" in node.types and (isinstance(value, str) or not node.admits(value))):
        return _quoted(text)
    return written


class _Reader:
    def __init__(self, stream: TextStream) -> None:
        self._stream = stream

    def _emit(self, text: str) -> None:
        self._stream.emit("arguments", text)

    def _emit_in_string(self, text: str) -> None:
        self._emit(_quoted(text)[1:-1])


class QuotedReader(_Reader):
    def __init__(self, stream: TextStream, syntax: QuotedArguments) -> None:
        super().__init__(stream)
        self._quote = syntax.quote

    def read(self) -> Reading[None]:
        """The stream is at the opening brace."""
        stream, depth = self._stream, 0
        while True:
            yield from stream.skip("")
            if (yield from stream.skip(self._quote)):
                self._emit('"')
                if not (yield from stream.until([self._quote], self._emit_in_string, keep="")):
                    return
                stream.take(len(self._quote))
                self._emit('"')
                continue
            while not (end := _WORD_END.search(stream.text)) and not stream.ended:
                yield
            if not end:
                self._emit(stream.take(len(stream.text)))
                return
            if word := stream.take(end.start()).strip():
                self._emit(_quoted(word) if end[0] == ":" else _typed(word, ANY))
            self._emit(stream.take(1) + " " * (end[0] in ":,"))
            depth += (end[0] in "{[") - (end[0] in "}]")
            if not depth:
                return


class TaggedReader(_Reader):
    """A value that can only be a string is passed on as it comes. Any other waits for its end."""

    def __init__(self, stream: TextStream, tags: TaggedArguments, call_end: str) -> None:
        super().__init__(stream)
        self._tags = tags
        self._call_end = call_end.strip()
        self._pad = "\n" * tags.padded
        # What ends a string, and what may follow that.
        self._end = tags.end.partition("</$key")[0] if tags.item_key else tags.end
        self._followers = tags.start.partition("$")[0].split()[0], self._call_end.split()[0]

    def read(self, node: Node) -> Reading[None]:
        yield from self._read_elements(node, 0, is_array=False)

    def _read_elements(self, node: Node, depth: int, *, is_array: bool) -> Reading[bool]:
        """False if they were not whole."""
        self._emit("[" if is_array else "{")
        count = 0
        while start := (yield from self._next_start()):
            self._stream.take(start.end)
            key = start.fields["key"]
            self._emit(", " * bool(count) + ("" if is_array else f"{_quoted(key)}: "))
            if not (yield from self._read_value(node.child(count if is_array else key), start, depth)):
                return False
            count += 1
        at = yield from self._stream.space_end()
        closed = depth == 0 and (yield from self._stream.has(self._followers[1], at))
        if not closed and (yield from self._is_cut(at)):
            # As it stands, so that the client sees no JSON and does not run the call without it.
            yield from self._stream.until([self._followers[1]], self._emit)
            return False
        self._emit("]" if is_array else "}")
        return True

    def _next_start(self) -> Reading[Match | None]:
        start = yield from self._stream.match(self._tags.start)
        return None if start and self._tags.item_key and start.fields["key"].startswith("/") else start

    def _is_cut(self, at: int) -> Reading[bool]:
        """Whether the reply ends here, or goes on with a tag that cannot be read."""
        stream = self._stream
        for follower in self._followers:
            yield from stream.has(follower, at)
        rest = stream.text[at:]
        if stream.ended and any(follower.startswith(rest) for follower in self._followers):
            return True
        return rest.startswith(self._followers[0]) and not (
            self._tags.item_key and (yield from stream.match(self._tags.end))
        )

    def _read_value(self, node: Node, start: Match, depth: int) -> Reading[bool]:
        stream, tags = self._stream, self._tags
        if self._pad and (yield from stream.has(self._pad, 0)):
            stream.take(len(self._pad))
        if (
            tags.item_key
            and depth < _MAX_DEPTH
            and (yield from stream.has(self._end, 0))
            and (inner := (yield from self._next_start()))
        ):
            is_array = inner.fields["key"] == tags.item_key and "array" in node.types
            return (yield from self._read_elements(node, depth + 1, is_array=is_array)) and (
                yield from self._skip_end()
            )
        stated = start.fields.get("type")
        is_string = stated == tags.types["string"] if stated else node.types == {"string"}
        if is_string:
            self._emit('"')
            whole = yield from self._read_text(self._emit_in_string)
            self._emit('"' * whole)
            return whole
        pieces: list[str] = []
        whole = yield from self._read_text(pieces.append)
        text = "".join(pieces)
        if tags.item_key and not text and "string" not in node.types:
            text = "[]" if "array" in node.types else "{}" if "object" in node.types else "null"
        self._emit(_typed(text, Node() if stated else node) if whole else _quoted(text)[:-1])
        return whole

    def _read_text(self, sink: Callable[[str], None]) -> Reading[bool]:
        stream = self._stream
        while (yield from stream.until([self._end], sink, keep=self._pad)):
            end = stream.text.index(self._end) + len(self._end)
            if self._tags.item_key:
                if (yield from self._skip_end()):
                    return True
            elif (yield from self._ends_value(end)):
                stream.take(end)
                return True
            sink(stream.take(end))
        return False

    def _ends_value(self, end: int) -> Reading[bool]:
        """An end tag that neither an argument nor the end of the call follows is a part of the value."""
        at = yield from self._stream.space_end(end)
        for follower in self._followers:
            if (yield from self._stream.has(follower, at)) or follower.startswith(self._stream.text[at:]):
                return True
        return False

    def _skip_end(self) -> Reading[bool]:
        if end := (yield from self._stream.match(fill(self._tags.end))):
            self._stream.take(end.end)
        return bool(end)
