"""Where in a reply its grammar begins: after any reasoning, and after the trigger if there is one."""

from petalgate_common.chat_formats.spec import THINK, ReasoningFormat


class GrammarTrigger:
    """Reads one reply token by token, and sets `opened_after` when its unconstrained part is over."""

    def __init__(
        self, trigger: bytes, *, may_reason: bool, reasoning: bool, markers: ReasoningFormat = THINK
    ) -> None:
        self._trigger = trigger
        self._start, self._end = markers.start.encode(), markers.end.encode()
        self._awaited = [text for text in (self._end if reasoning else b"", trigger) if text]
        self.may_begin_reasoning = may_reason and not reasoning and bool(self._start)
        # The reply so far, while it may be the start of reasoning.
        self._opening = b""
        self._recent = b""
        self._tokens = 0
        # The number of unconstrained tokens, once known, and the bytes of the last one past the trigger.
        self.opened_after: int | None = None if self._awaited else 0
        self.overrun = b""

    @property
    def must_go_on(self) -> bool:
        """The reply is still unconstrained, but may not end before its constrained part."""
        return self.opened_after is None and not self._trigger

    def push(self, piece: bytes) -> None:
        self._tokens += 1
        if self.may_begin_reasoning:
            self._opening = (self._opening + piece).lstrip()
            # Where the grammar applies from the first token, only a marker that is one token can escape it.
            free = self.opened_after is None
            if self._opening.startswith(self._start) if free else piece == self._start:
                self._awaited.insert(0, self._end)
                self.opened_after = None
            self.may_begin_reasoning = free and self._start[:-1].startswith(self._opening)
        if self.opened_after is not None:
            return
        self._recent += piece
        while self._awaited and self._awaited[0] in self._recent:
            self._recent = self._recent.partition(self._awaited.pop(0))[2]
        if self._awaited:
            self._recent = self._recent[-len(self._awaited[0]) :]
        else:
            self.opened_after, self.overrun = self._tokens, self._recent if self._trigger else b""
