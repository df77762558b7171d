"""One request while it runs: its choices, and the deltas that wait for its reader."""

import asyncio
from collections.abc import AsyncIterator

from petalgate_worker.engine.choice import Choice
from petalgate_worker.engine.grammar import Grammar
from petalgate_worker.engine.request import Delta, Progress, Request
from petalgate_worker.engine.tokenizer import Tokenizer


class Generation:
    """A slow reader gets merged deltas, so what waits for it is never more than the reply itself."""

    def __init__(self, request: Request, tokenizer: Tokenizer, grammar: Grammar | None) -> None:
        self.request = request
        self._pending: dict[int, Delta] = {}
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        count = len(request.prompts) * request.n
        self.choices = [Choice(self, index, tokenizer, grammar) for index in range(count)]
        for choice in self.choices:
            choice.replay(request.resume[choice.index] if request.resume else Progress())

    @property
    def finished(self) -> bool:
        return all(choice.finished for choice in self.choices)

    def publish(self, delta: Delta) -> None:
        waiting = self._pending.setdefault(delta.choice, delta)
        if waiting is not delta:
            waiting.token_ids += delta.token_ids
            waiting.logprobs += delta.logprobs
            waiting.text += delta.text
            waiting.finish = delta.finish
        self._changed.set()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._changed.set()

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        while True:
            self._changed.clear()
            if self._pending:
                deltas, self._pending = list(self._pending.values()), {}
                yield deltas
            elif self.finished:
                return
            elif self._error:
                raise self._error
            else:
                await self._changed.wait()
