"""The distinct tokens of a sequence, for penalties. It reads each token once, however long the sequence gets."""

from array import array
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Occurrences(NamedTuple):
    tokens: NDArray[np.int64]
    # How often each is in the reply. That is 0 for one that only the prompt has.
    in_reply: NDArray[np.int64]


class CountedHistory(list[int]):
    occurrences: Occurrences


class TokenCounter:
    """Belongs to one sequence, and runs on the compute thread."""

    def __init__(self, prompt_length: int) -> None:
        self._prompt_length, self._read = prompt_length, 0
        self._indexes: dict[int, int] = {}
        self._tokens, self._in_reply = array("q"), array("q")

    def history(self, tokens: Sequence[int], draft: Collection[int]) -> CountedHistory:
        history = CountedHistory(tokens)
        history.extend(draft)
        history.occurrences = self.count(tokens, draft)
        return history

    def count(self, tokens: Sequence[int], draft: Collection[int] = ()) -> Occurrences:
        """`tokens` may only have grown since the last call. The `draft` counts for this call alone."""
        for token in tokens[self._read :]:
            self._add(token, self._read >= self._prompt_length)
            self._read += 1
        known = len(self._tokens)
        for token in draft:
            self._add(token, 1)
        result = Occurrences(np.array(self._tokens), np.array(self._in_reply))
        for token in draft:
            self._add(token, -1)
        for token in self._tokens[known:]:
            del self._indexes[token]
        del self._tokens[known:], self._in_reply[known:]
        return result

    def _add(self, token: int, count: int) -> None:
        if (index := self._indexes.setdefault(token, len(self._tokens))) == len(self._tokens):
            self._tokens.append(token)
            self._in_reply.append(0)
        self._in_reply[index] += count
