"""One request while it runs: its choices, and the deltas that wait for its reader."""

import asyncio
from collections.abc import AsyncIterator

from petalgate_worker.engine.errors import InvalidRequestError
from petalgate_worker.engine.request import Delta, Finish, Progress, Request
from petalgate_worker.engine.sampler import Draw
from petalgate_worker.engine.scheduler import Sequence
from petalgate_worker.engine.text import ReplyText
from petalgate_worker.engine.tokenizer import Tokenizer

# Orders the choices of one request, so that the first can take the others' KV memory and finish.
_CHOICE_LAG_SECONDS = 1e-6


class Choice(Sequence):
    def __init__(self, generation: "Generation", index: int, tokenizer: Tokenizer) -> None:
        request = generation.request
        prompt = request.prompts[index // request.n]
        limit = len(prompt.token_ids) + prompt.max_tokens
        super().__init__(list(prompt.token_ids), limit, request.arrived + index * _CHOICE_LAG_SECONDS)
        self.generation = generation
        self.index = index
        self._prompt_tokens = len(prompt.token_ids)
        self._tokenizer = tokenizer
        self._text = ReplyText(request.stop)
        self._already_sent = 0
        self.finished = False

    @property
    def generated(self) -> int:
        return len(self.tokens) - self._prompt_tokens

    def draw(self) -> Draw:
        request = self.generation.request
        return Draw(request.sampling, self.index % request.n, self.generated)

    def replay(self, progress: Progress) -> None:
        """Comes to the state that the last worker had after these tokens."""
        self._already_sent = progress.text_offset
        for token in progress.token_ids:
            if self.finished:
                raise InvalidRequestError(f"the resumed tokens of choice {self.index} go on past its end")
            self.tokens.append(token)
            text, finish = self._read_last_token()
            if not progress.finished and (text or finish):
                self.generation.publish(Delta(self.index, [], text, finish))
        if not self.finished and not progress.finished and len(self.tokens) == self.limit:
            self.finished = True
            self.generation.publish(Delta(self.index, finish=Finish.LENGTH))
        self.finished |= progress.finished

    def publish_last_token(self) -> None:
        self.generation.publish(Delta(self.index, [self.tokens[-1]], *self._read_last_token()))

    def _read_last_token(self) -> tuple[str, Finish | None]:
        token = self.tokens[-1]
        ended = token in self._tokenizer.end_ids and not self.generation.request.ignore_eos
        full = len(self.tokens) >= self.limit
        text = self._text.push(b"" if ended else self._tokenizer.text_bytes[token], last=ended or full)
        finish = Finish.STOP if ended or self._text.stopped else Finish.LENGTH if full else None
        self.finished = finish is not None
        skipped = min(self._already_sent, len(text))
        self._already_sent -= skipped
        return text[skipped:], finish


class Generation:
    """A slow reader gets merged deltas, so what waits for it is never more than the reply itself."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.request = request
        self._pending: dict[int, Delta] = {}
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        self.choices = [Choice(self, index, tokenizer) for index in range(len(request.prompts) * request.n)]
        for choice in self.choices:
            choice.replay(request.resume[choice.index] if request.resume else Progress())

    @property
    def finished(self) -> bool:
        return all(choice.finished for choice in self.choices)

    def publish(self, delta: Delta) -> None:
        waiting = self._pending.setdefault(delta.choice, delta)
        if waiting is not delta:
            waiting.token_ids += delta.token_ids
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
