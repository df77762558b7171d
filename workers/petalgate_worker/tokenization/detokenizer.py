"""Turns a reply's bytes into text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from collections.abc import Sequence

from petalgate_common.partial_match import partial_match


class IncrementalDetokenizer:
    """One sequence's. Holds back an incomplete UTF-8 character, and text that may begin a stop string."""

    def __init__(self, stop: Sequence[str]) -> None:
        self._stop = stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False
        self.stop_string = ""

    def push(self, piece: bytes, *, last: bool = False, may_stop: bool = True) -> str:
        """The text that this piece releases. With `last`, nothing stays held."""
        text = self._held + self._decoder.decode(piece, final=last)
        if not may_stop:
            self._held = ""
            return text
        # The match that ends first wins, so the result does not depend on how the text was split.
        matches = [(at + len(stop), at, stop) for stop in self._stop if (at := text.find(stop)) >= 0]
        if matches:
            self.stopped = True
            _, at, self.stop_string = min(matches)
            return text[:at]
        partial_matches = () if last else (partial_match(text, stop) for stop in self._stop)
        safe = min(partial_matches, default=len(text))
        self._held = text[safe:]
        return text[:safe]
