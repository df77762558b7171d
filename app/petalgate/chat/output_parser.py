"""Splits a reply's text into reasoning, content and tool calls as it arrives.

The result does not depend on how the text is cut. The parser is one generator that reads top to bottom
and yields whenever it needs more text.
"""

import json
import re
from collections.abc import Collection, Generator
from typing import Literal, NamedTuple, TypeVar

from petalgate.api.dialogue.calls import CallFormat

_T = TypeVar("_T")
_Reading = Generator[None, None, _T]

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_NAMED_HEAD = re.compile(r"([\w.-]*)(?:\[CALL_ID\]\w*|\w{0,9})?\[ARGS\]\s*(?=\{)")
_MAX_HEAD_CHARACTERS = 256
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}
_STRUCTURE = re.compile(r'[{}"\\]')


class Part(NamedTuple):
    # A "call" has the tool's name, and the "arguments" that follow belong to it.
    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class _Braces:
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


class ReplyParser:
    def __init__(
        self,
        reasoning: Literal["open", "possible", "no"],
        form: CallFormat | None = None,
        names: Collection[str] = (),
        *,
        several: bool = True,
    ) -> None:
        self.calls = 0
        self._form = form
        self._names = names
        self._several = several
        self._text = ""
        self._ended = False
        self._parts: list[Part] = []
        self._reading = self._read(reasoning)

    def feed(self, text: str, *, last: bool = False) -> list[Part]:
        self._text += text
        self._ended = last
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def _read(self, reasoning: str) -> _Reading[None]:
        if reasoning == "open" or (reasoning == "possible" and (yield from self._skip("<think>"))):
            yield from self._skip("")
            yield from self._pass_until("</think>", "reasoning")
            yield from self._skip("")
        form = self._form
        if form and not form.marker:
            # With no marker, only a reply that starts as a call of a known tool is one.
            space = yield from self._space()
            if self._text.startswith("{", space):
                lead, self._text = self._text[:space], self._text[space:]
                if not (yield from self._read_calls(form)):
                    self._emit("content", lead)
        while form and form.marker:
            if not (yield from self._skip(form.marker)) and not (
                yield from self._pass_until(form.marker, "content")
            ):
                return
            if not (yield from self._read_calls(form)):
                self._emit("content", form.marker)
        while True:
            self._emit("content", self._take(len(self._text)))
            yield

    def _read_calls(self, form: CallFormat) -> _Reading[bool]:
        """Reads the calls that follow a marker, and the punctuation after them; else leaves the text alone."""
        before, start = self.calls, (yield from self._space())
        if self._text.startswith("[", start):
            start = yield from self._space(start + 1)
        while (yield from self._read_call(form, start)):
            start = 0
            while not self._several:
                self._take(len(self._text))
                yield
            if not ((yield from self._skip(",")) or (yield from self._skip(";"))):
                break
            yield from self._skip("")
        if self.calls == before:
            return False
        for closing in ("]", "</tool_call>", ""):
            yield from self._skip(closing)
        return True

    def _read_call(self, form: CallFormat, start: int) -> _Reading[bool]:
        wrapped = bool(form.before_name)
        braces, scanned, end = _Braces(), start, None
        while not (
            head := (_HEAD if wrapped else _NAMED_HEAD).match(self._text, start, start + _MAX_HEAD_CHARACTERS)
        ):
            if wrapped and len(self._text) > start and self._text[start] != "{":
                return False
            if wrapped and (end := braces.end(self._text[scanned:])) is not None:
                return self._whole_call(start, scanned + end)
            if self._ended or (not wrapped and len(self._text) >= start + _MAX_HEAD_CHARACTERS):
                return False
            scanned = len(self._text)
            yield
        if head[1] not in self._names:
            return False
        self._take(head.end())
        self.calls += 1
        self._emit("call", head[1])
        yield from self._pass_object(_Braces(), "arguments")
        if wrapped:
            yield from self._pass_object(_Braces(depth=1), None)
        return True

    def _whole_call(self, start: int, end: int) -> bool:
        """A call whose keys are in another order, or that has no arguments."""
        try:
            call = json.loads(self._text[start:end])
            name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            text.encode()
        except (ValueError, KeyError, RecursionError):
            return False
        if not isinstance(name, str) or name not in self._names or call.keys() - _CALL_KEYS:
            return False
        self._take(end)
        self.calls += 1
        self._emit("call", name)
        self._emit("arguments", text)
        return True

    def _pass_object(self, braces: _Braces, kind: Literal["arguments"] | None) -> _Reading[None]:
        while True:
            end = braces.end(self._text)
            piece = self._take(len(self._text) if end is None else end)
            if kind:
                self._emit(kind, piece)
            if end is not None or self._ended:
                return
            yield

    def _pass_until(self, marker: str, kind: Literal["reasoning", "content"]) -> _Reading[bool]:
        """Passes on the text before the marker, without the space just before it, and drops the marker."""
        while (at := self._text.find(marker)) < 0:
            if self._ended:
                self._emit(kind, self._take(len(self._text)))
                return False
            held = max(size for size in range(len(marker)) if self._text.endswith(marker[:size]))
            self._emit(kind, self._take(len(self._text[: len(self._text) - held].rstrip())))
            yield
        self._emit(kind, self._take(at).rstrip())
        self._take(len(marker))
        return True

    def _skip(self, marker: str) -> _Reading[bool]:
        """Drops space and the marker, if the marker comes next."""
        start = yield from self._space()
        while (
            not self._ended
            and len(self._text) < start + len(marker)
            and marker.startswith(self._text[start:])
        ):
            yield
        found = self._text.startswith(marker, start)
        if found:
            self._take(start + len(marker))
        return found

    def _space(self, start: int = 0) -> _Reading[int]:
        """Where the space from `start` on ends."""
        while not (rest := self._text[start:].lstrip()) and not self._ended:
            yield
        return len(self._text) - len(rest)

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _emit(self, kind: Literal["reasoning", "content", "call", "arguments"], text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))
