"""Reads a Harmony reply: messages that each have a header, `<|message|>`, a body and `<|end|>`."""

import re
from functools import partial

from petalgate.chat.parsing.calls import CallReader
from petalgate.chat.parsing.text_stream import PartKind, Reading, TextStream
from petalgate_common.chat_formats.families.harmony import MESSAGE_BODY, MESSAGE_END

_HEADER_STARTS = ("<|start|>", "<|channel|>", " to=")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")
_MAX_HEADER_CHARACTERS = 256


def read_channels(stream: TextStream, calls: CallReader | None) -> Reading[None]:
    while True:
        kind = yield from _read_header(stream, calls)
        if not (yield from stream.until([MESSAGE_END], partial(stream.emit, kind), keep="")):
            return
        stream.take(len(MESSAGE_END))


def _read_header(stream: TextStream, calls: CallReader | None) -> Reading[PartKind]:
    """What the body is. A message with no header, as a continued one, is content."""
    for start in _HEADER_STARTS:
        if (yield from stream.has(start, 0)):
            break
    else:
        return "content"
    while (at := stream.text.find(MESSAGE_BODY, 0, _MAX_HEADER_CHARACTERS)) < 0:
        if len(stream.text) >= _MAX_HEADER_CHARACTERS or (stream.ended and start == " to="):
            return "content"
        if stream.ended:
            stream.take(len(stream.text))
            return "content"
        yield
    if recipient := _RECIPIENT.search(stream.text, 0, at):
        # A message to anyone but an offered tool is shown with its header.
        return "arguments" if calls and calls.begin(recipient[1], at + len(MESSAGE_BODY)) else "content"
    return "reasoning" if "analysis" in stream.take(at + len(MESSAGE_BODY)) else "content"
