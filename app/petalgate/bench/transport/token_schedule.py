"""When a synthetic upstream has tokens to send. All servers in a comparison use the same schedule."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

MODEL = "synthetic"
# One byte that no JSON around a token holds, so a reader can count tokens without parsing.
TOKEN_MARKER = "~"
TOKEN_TEXT = f" to{TOKEN_MARKER}"


@dataclass(frozen=True)
class TokenSchedule:
    # Of each stream. Zero: as fast as the reader takes them.
    tokens_per_second: float = 0
    tokens_per_write: int = 1

    def sizes(self, tokens: int) -> Iterator[int]:
        for sent in range(0, tokens, self.tokens_per_write):
            yield min(self.tokens_per_write, tokens - sent)

    async def writes(self, tokens: int) -> AsyncIterator[int]:
        """The number of tokens in each write, when it is due."""
        due = time.monotonic()
        for size in self.sizes(tokens):
            yield size
            if self.tokens_per_second:
                due += size / self.tokens_per_second
            await asyncio.sleep(max(due - time.monotonic(), 0))
