"""The parser of one reply. It is one generator that reads top to bottom, and yields when it needs more text."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Literal

from petalgate.chat.parsing.calls import CallReader
from petalgate.chat.parsing.channels import read_channels
from petalgate.chat.parsing.text_stream import OutputPart, Reading, TextStream
from petalgate.chat.schema.nodes import ANY_OBJECT, Node
from petalgate_common.chat_formats.spec import THINK, ReasoningFormat, ToolFormat

# "open": the prompt ends inside reasoning. "possible": the reply may begin with it.
ReasoningMode = Literal["open", "possible", "no"]


class OutputParser:
    """The reasoning and tool-call parser of one choice. An API's encoder feeds it on the event loop.

    It holds back text that may still turn out to be a marker or a call. What is neither comes out as content.
    """

    def __init__(
        self,
        reasoning: ReasoningMode,
        call_format: ToolFormat | None = None,
        names: Collection[str] | Mapping[str, Node] = (),
        *,
        parallel: bool = True,
        markers: ReasoningFormat = THINK,
    ) -> None:
        """Where `names` maps each tool to its schema, that gives their types to values that have no quotes."""
        tools = names if isinstance(names, Mapping) else dict.fromkeys(names, ANY_OBJECT)
        self._stream = TextStream()
        self._markers = markers
        self._trigger = call_format.trigger if call_format else ""
        self._calls = CallReader(self._stream, call_format, tools, parallel=parallel) if call_format else None
        self._reading = (
            read_channels(self._stream, self._calls) if markers.channels else self._read(reasoning)
        )

    @property
    def written_ids(self) -> list[str]:
        """For each call so far, the id that the model gave it, or ""."""
        return self._calls.ids if self._calls else []

    @property
    def calls(self) -> int:
        return len(self.written_ids)

    def feed(self, text: str, *, last: bool = False) -> list[OutputPart]:
        self._stream.text += text
        self._stream.ended = last
        next(self._reading, None)
        return self._stream.take_parts()

    def _read(self, reasoning: ReasoningMode) -> Reading[None]:
        stream, markers = self._stream, self._markers
        if reasoning == "possible" and markers.start and (yield from stream.skip(markers.start)):
            yield from stream.skip(markers.label)
            reasoning = "open"
        if reasoning == "open":
            yield from stream.skip("")
            yield from stream.until([markers.end], partial(stream.emit, "reasoning"))
            yield from stream.skip(markers.end)
            yield from stream.skip("")
        # With no trigger, only a reply that starts as a call of a known tool is one.
        if self._calls and not self._trigger:
            yield from self._calls.read()
        awaited = list(
            filter(None, (self._trigger, markers.answer_start, markers.answer_end, markers.reply_end))
        )
        while marker := (yield from stream.until(awaited, partial(stream.emit, "content"))):
            if marker == self._trigger and self._calls and (yield from self._calls.read()):
                continue
            text = stream.take(stream.text.index(marker) + len(marker))
            stream.emit("content", text if marker == self._trigger else text.removesuffix(marker))
