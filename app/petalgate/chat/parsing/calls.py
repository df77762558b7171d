"""Reads the calls that follow a format's trigger."""

import json
import re
from collections.abc import Mapping
from functools import partial

from petalgate.chat.parsing.arguments import QuotedReader, TaggedReader
from petalgate.chat.parsing.json_objects import ObjectScanner, read_object
from petalgate.chat.parsing.text_stream import Match, Reading, TextStream
from petalgate.chat.schema.nodes import Node
from petalgate_common.chat_formats.spec import QuotedArguments, TaggedArguments, ToolFormat

_JSON_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_JSON_TAIL = re.compile(r'(\s*,\s*"(id|type)"\s*:\s*"[^"]*")*\s*\}?')
_MAX_HEAD_CHARACTERS = 256
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}


class CallReader:
    """One choice's. Text that turns out to be no call of an offered tool is left in the stream."""

    def __init__(
        self, stream: TextStream, tool_format: ToolFormat, tools: Mapping[str, Node], *, parallel: bool
    ) -> None:
        # For each call so far, the id that the model gave it, or "".
        self.ids: list[str] = []
        self._stream = stream
        self._format = tool_format
        self._tools = tools
        self._parallel = parallel

    def begin(self, name: str, end: int, written_id: str = "") -> bool:
        """Starts a call whose arguments begin at `end`, if one of this name may be made."""
        if name not in self._tools or (self.ids and not self._parallel):
            return False
        self._stream.take(end)
        self.ids.append(written_id)
        self._stream.emit("call", name)
        return True

    def read(self) -> Reading[bool]:
        """Reads the calls that begin here, with the punctuation after them. False if there is none."""
        before = len(self.ids)
        yield from self._read_objects() if self._format.is_json_object else self._read_named()
        if len(self.ids) == before:
            return False
        yield from self._stream.skip("")
        return True

    def _read_named(self) -> Reading[None]:
        stream, tool_format = self._stream, self._format
        opening = (yield from stream.match(tool_format.opening)) if tool_format.opening else Match({}, 0)
        at = opening.end if opening else None
        while at is not None and (start := (yield from self._match_start(at))):
            name, syntax, at = start.fields["name"], tool_format.arguments, 0
            if not self.begin(name, start.end, start.fields.get("id", "")):
                return
            if isinstance(syntax, TaggedArguments):
                yield from TaggedReader(stream, syntax, tool_format.call_end).read(self._tools[name])
            elif isinstance(syntax, QuotedArguments):
                yield from QuotedReader(stream, syntax).read()
            else:
                yield from read_object(stream, partial(stream.emit, "arguments"))
            yield from self._skip_texts(tool_format.call_end, tool_format.closing)

    def _match_start(self, at: int) -> Reading[Match | None]:
        for spelling in (self._format.call_start, *self._format.other_starts):
            if start := (yield from self._stream.match(spelling, at)):
                if isinstance(self._format.arguments, TaggedArguments):
                    return start
                brace = yield from self._stream.space_end(start.end)
                if self._stream.text.startswith("{", brace):
                    return start._replace(end=brace)
        return None

    def _skip_texts(self, *texts: str) -> Reading[None]:
        for text in filter(None, texts):
            if found := (yield from self._stream.match(text)):
                self._stream.take(found.end)

    def _read_objects(self) -> Reading[None]:
        """Calls that are JSON objects, alone or in a list, with any separator."""
        stream, before = self._stream, len(self.ids)
        start = yield from stream.space_end()
        start = yield from stream.space_end(start + len(self._format.trigger))
        if stream.text.startswith("[", start) and self._format.trigger:
            start = yield from stream.space_end(start + 1)
        while (yield from self._read_object(start)):
            start = yield from stream.space_end()
            if stream.text.startswith((",", ";"), start):
                start = yield from stream.space_end(start + 1)
        if len(self.ids) > before:
            yield from self._skip_texts("]", (self._format.call_end + self._format.closing).lstrip("}]"))

    def _read_object(self, start: int) -> Reading[bool]:
        stream, scanner, scanned = self._stream, ObjectScanner(), start
        while not (head := _JSON_HEAD.match(stream.text, start, start + _MAX_HEAD_CHARACTERS)):
            if len(stream.text) > start and stream.text[start] != "{":
                return False
            if (end := scanner.end(stream.text[scanned:])) is not None:
                return self._whole_object(start, scanned + end)
            if stream.ended:
                return False
            scanned = len(stream.text)
            yield
        if not self.begin(head[1], head.end()):
            return False
        yield from read_object(stream, partial(stream.emit, "arguments"))
        tail: list[str] = []
        # Some models leave out the last brace.
        if not (ending := self._format.call_end.lstrip("}").strip()) or not (yield from stream.match(ending)):
            yield from read_object(stream, tail.append, depth=1)
        if not _JSON_TAIL.fullmatch(text := "".join(tail)):
            stream.emit("content", text)
        return True

    def _whole_object(self, start: int, end: int) -> bool:
        """A call whose keys are in another order, or that has no arguments."""
        try:
            call = json.loads(self._stream.text[start:end])
            name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            text.encode()
        except (ValueError, KeyError, RecursionError):
            return False
        if not isinstance(name, str) or call.keys() - _CALL_KEYS or not self.begin(name, end):
            return False
        self._stream.emit("arguments", text)
        return True
