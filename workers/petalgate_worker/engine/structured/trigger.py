"""Where in a reply its grammar begins: after any reasoning, and after the trigger if there is one."""

_THINK, _END_OF_THINKING = b"<think>", b"</think>"


class GrammarTrigger:
    """Reads one reply token by token, and sets `opened_after` when its unconstrained part is over."""

    def __init__(self, trigger: bytes, *, may_reason: bool, reasoning: bool) -> None:
        self._trigger = trigger
        self._awaited = [text for text in (_END_OF_THINKING if reasoning else b"", trigger) if text]
        self.may_begin_reasoning = may_reason and not reasoning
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
        if self.may_begin_reasoning and piece == _THINK:
            self._awaited.insert(0, _END_OF_THINKING)
            self.opened_after = None
        self.may_begin_reasoning &= self.opened_after is None and not piece.strip()
        if self.opened_after is not None:
            return
        self._recent += piece
        while self._awaited and self._awaited[0] in self._recent:
            self._recent = self._recent.partition(self._awaited.pop(0))[2]
        if self._awaited:
            self._recent = self._recent[-len(self._awaited[0]) :]
        else:
            self.opened_after, self.overrun = self._tokens, self._recent if self._trigger else b""
