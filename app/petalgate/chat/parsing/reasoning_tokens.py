"""Counts how many of a reply's tokens are reasoning."""

import math
from collections.abc import Mapping, Sequence

from petalgate.chat.parsing.text_stream import OutputPart
from petalgate.pool.request import Delta
from petalgate_common.chat_formats.spec import ReasoningFormat


class ReasoningTokens:
    """Exact where the end of reasoning begins with a token. Else the last delta is divided by its characters."""

    def __init__(self, reasoning: ReasoningFormat, markers: Mapping[str, int]) -> None:
        self.count = 0
        self._end = next((token for text, token in markers.items() if reasoning.end.startswith(text)), None)
        self._seen = 0
        self._over = False

    def add(self, delta: Delta, parts: Sequence[OutputPart]) -> None:
        before, self._seen = self._seen, self._seen + len(delta.token_ids)
        if self._over:
            return
        thought = sum(len(text) for kind, text in parts if kind == "reasoning")
        self._over = any(kind != "reasoning" for kind, _ in parts) or self._end in delta.token_ids
        if not self.count and not thought:
            return
        if self._end is not None and self._end in delta.token_ids:
            self.count = before + delta.token_ids.index(self._end) + 1
        else:
            share = min(thought / max(len(delta.text), 1), 1) if self._over else 1
            self.count = before + math.ceil(share * len(delta.token_ids))
