"""The text of a reply that has yet to be parsed. Each way to read it is a generator that yields for more text."""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import Literal, NamedTuple, TypeVar

from petalgate_common.partial_match import partial_match

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
PartKind = Literal["reasoning", "content", "call", "arguments"]

_FIELD = re.compile(r"[\w.-]*")
_MAX_FIELD_CHARACTERS = 256


class OutputPart(NamedTuple):
    # A "call" has the tool's name, and the "arguments" that follow belong to it.
    kind: PartKind
    text: str


class Match(NamedTuple):
    fields: dict[str, str]
    end: int


class TextStream:
    """Nothing is decided before the text settles it, so no result depends on how the text is split."""

    def __init__(self) -> None:
        self.text = ""
        self.ended = False
        self._parts: list[OutputPart] = []

    def emit(self, kind: PartKind, text: str) -> None:
        if text and self._parts and self._parts[-1].kind == kind == "arguments":
            text = self._parts.pop().text + text
        if text:
            self._parts.append(OutputPart(kind, text))

    def take_parts(self) -> list[OutputPart]:
        parts, self._parts = self._parts, []
        return parts

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def space_end(self, start: int = 0) -> Reading[int]:
        """The index of the first character from `start` on that is not white space."""
        while not (rest := self.text[start:].lstrip()) and not self.ended:
            yield
        return len(self.text) - len(rest)

    def has(self, literal: str, at: int) -> Reading[bool]:
        while not self.ended and len(self.text) < at + len(literal) and literal.startswith(self.text[at:]):
            yield
        return self.text.startswith(literal, at)

    def skip(self, literal: str) -> Reading[bool]:
        """Drops white space and the literal, if it comes next."""
        start = yield from self.space_end()
        if found := (yield from self.has(literal, start)):
            self.take(start + len(literal))
        return found

    def match(self, template: str, at: int = 0) -> Reading[Match | None]:
        """Reads a format's text, with its `$` fields, without taking it. Any white space may stand for its own."""
        fields = {}
        pieces = _pieces(template)
        for index, piece in enumerate(pieces):
            if piece.isspace():
                at = yield from self.space_end(at)
            elif piece.startswith("$"):
                if not (found := (yield from self._field(at, pieces[index + 1] if piece == "$key" else ""))):
                    return None
                fields[piece[1:]], at = found, at + len(found)
            elif (yield from self.has(piece, at)):
                at += len(piece)
            else:
                return None
        return Match(fields, at)

    def until(
        self, markers: Sequence[str], sink: Callable[[str], None], *, keep: str | None = None
    ) -> Reading[str]:
        """Passes on the text before the first marker, and returns that marker, or "" at the end of the reply.

        The marker stays in the stream, and so does the white space before it, or only `keep` if that is given.
        """

        def without_kept(text: str) -> int:
            return len(text.rstrip() if keep is None else text.removesuffix(keep))

        while True:
            found = min(((at, each) for each in markers if (at := self.text.find(each)) >= 0), default=None)
            partial = (
                len(self.text)
                if self.ended
                else min((partial_match(self.text, each) for each in markers), default=len(self.text))
            )
            if found and found[0] <= partial:
                sink(self.take(without_kept(self.text[: found[0]])))
                return found[1]
            if self.ended:
                sink(self.take(len(self.text)))
                return ""
            sink(self.take(without_kept(self.text[:partial]) if markers else partial))
            yield

    def _field(self, at: int, before: str) -> Reading[str]:
        """A word, or with `before` any text up to that."""
        while True:
            window = self.text[at : at + _MAX_FIELD_CHARACTERS]
            end = window.find(before) if before else _FIELD.match(window).end()  # type: ignore[union-attr]
            if 0 <= end < len(window):
                return window[:end]
            if self.ended or len(window) == _MAX_FIELD_CHARACTERS:
                return "" if before else window
            yield


@functools.cache
def _pieces(template: str) -> list[str]:
    return list(filter(None, re.split(r"(\s+|\$[a-z]+)", " " + template.strip())))
