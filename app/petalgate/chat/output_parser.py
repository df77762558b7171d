"""Splits a reply's text into reasoning, content and tool calls as it arrives.

The result does not depend on how the text is split into deltas. The parser is one generator that reads top to bottom
and yields whenever it needs more text.
"""

import json
import re
from collections.abc import Collection, Generator
from typing import Literal, NamedTuple, TypeVar

from petalgate.chat.tool_formats import ToolCallFormat

_T = TypeVar("_T")
_Reading = Generator[None, None, _T]
# "open": the prompt ends inside <think>. "possible": the reply may begin with it.
ReasoningMode = Literal["open", "possible", "no"]
_Kind = Literal["reasoning", "content", "call", "arguments"]

# The start of a call, up to its arguments: as a JSON object, and as Mistral's NAME[ARGS].
_JSON_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_NAMED_HEAD = re.compile(r"([\w.-]*)(?:\[CALL_ID\]\w*|\w{0,9})?\[ARGS\]\s*(?=\{)")
_MAX_HEAD_CHARACTERS = 256
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}
_STRUCTURE = re.compile(r'[{}"\\]')


class OutputPart(NamedTuple):
    # A "call" has the tool's name, and the "arguments" that follow belong to it.
    kind: _Kind
    text: str


class _ObjectScanner:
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


class OutputParser:
    """The reasoning and tool-call parser of one choice. An API's encoder feeds it on the event loop.

    It holds back text that may still turn out to be a marker or a call.
    """

    def __init__(
        self,
        reasoning: ReasoningMode,
        call_format: ToolCallFormat | None = None,
        names: Collection[str] = (),
        *,
        parallel: bool = True,
    ) -> None:
        self.calls = 0
        self._call_format = call_format
        self._names = names
        self._parallel = parallel
        self._text = ""
        self._ended = False
        self._parts: list[OutputPart] = []
        self._reading = self._read(reasoning)

    def feed(self, text: str, *, last: bool = False) -> list[OutputPart]:
        self._text += text
        self._ended = last
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def _read(self, reasoning: ReasoningMode) -> _Reading[None]:
        if reasoning == "open" or (reasoning == "possible" and (yield from self._skip("<think>"))):
            yield from self._skip("")
            yield from self._emit_until("</think>", "reasoning")
            yield from self._skip("")
        call_format = self._call_format
        if call_format and not call_format.marker:
            # With no marker, only a reply that starts as a call of a known tool is one.
            space = yield from self._space_end()
            if self._text.startswith("{", space):
                lead, self._text = self._text[:space], self._text[space:]
                if not (yield from self._read_calls(call_format)):
                    self._emit("content", lead)
        while call_format and call_format.marker:
            marker = call_format.marker
            if not (yield from self._skip(marker)) and not (yield from self._emit_until(marker, "content")):
                return
            if not (yield from self._read_calls(call_format)):
                self._emit("content", marker)
        while True:
            self._emit("content", self._take(len(self._text)))
            yield

    def _read_calls(self, call_format: ToolCallFormat) -> _Reading[bool]:
        """Reads the calls that follow a marker, and the punctuation after them; else leaves the text alone."""
        before, start = self.calls, (yield from self._space_end())
        if self._text.startswith("[", start):
            start = yield from self._space_end(start + 1)
        while (yield from self._read_call(call_format, start)):
            start = 0
            while not self._parallel:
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

    def _read_call(self, call_format: ToolCallFormat, start: int) -> _Reading[bool]:
        is_json = bool(call_format.before_name)
        scanner, scanned, end = _ObjectScanner(), start, None
        pattern = _JSON_HEAD if is_json else _NAMED_HEAD
        while not (head := pattern.match(self._text, start, start + _MAX_HEAD_CHARACTERS)):
            if is_json and len(self._text) > start and self._text[start] != "{":
                return False
            if is_json and (end := scanner.end(self._text[scanned:])) is not None:
                return self._whole_call(start, scanned + end)
            if self._ended or (not is_json and len(self._text) >= start + _MAX_HEAD_CHARACTERS):
                return False
            scanned = len(self._text)
            yield
        if head[1] not in self._names:
            return False
        self._take(head.end())
        self.calls += 1
        self._emit("call", head[1])
        yield from self._emit_object(_ObjectScanner(), "arguments")
        if is_json:
            yield from self._emit_object(_ObjectScanner(depth=1), None)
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

    def _emit_object(self, scanner: _ObjectScanner, kind: Literal["arguments"] | None) -> _Reading[None]:
        while True:
            end = scanner.end(self._text)
            piece = self._take(len(self._text) if end is None else end)
            if kind:
                self._emit(kind, piece)
            if end is not None or self._ended:
                return
            yield

    def _emit_until(self, marker: str, kind: _Kind) -> _Reading[bool]:
        """Emits the text before the marker, without the space just before it, and drops the marker."""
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
        start = yield from self._space_end()
        end = start + len(marker)
        while not self._ended and len(self._text) < end and marker.startswith(self._text[start:]):
            yield
        if found := self._text.startswith(marker, start):
            self._take(end)
        return found

    def _space_end(self, start: int = 0) -> _Reading[int]:
        """The index of the first character from `start` on that is not whitespace."""
        while not (rest := self._text[start:].lstrip()) and not self._ended:
            yield
        return len(self._text) - len(rest)

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _emit(self, kind: _Kind, text: str) -> None:
        if text:
            self._parts.append(OutputPart(kind, text))
