"""One running request, as its reader sees it. It is also all that another worker needs to go on."""

import asyncio
import hashlib
import secrets
import sys
import time
from collections.abc import AsyncIterator, Callable

from petalgate.pool.errors import GatewayError, GenerationCancelledError
from petalgate.pool.request import Delta, FinishReason, Request
from petalgate_proto.logs import REQUEST_ID
from petalgate_proto.v1 import worker_pb2 as pb

_FINISH: dict[int, FinishReason] = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}
# Most replies end long before a large limit, so the limit counts as load only up to this.
_LIKELY_REPLY_TOKENS = 512


class Generation:
    """Deltas that the reader has not taken are merged, so a slow reader holds up no worker."""

    def __init__(self, request: Request, model: str, defaults: pb.Sampling) -> None:
        self.request = request
        self.model = model
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.opens_reasoning = False
        # Of the deltas that the reader has taken.
        self.completion_tokens = 0
        self.task: asyncio.Task[None] | None = None
        # When it first leaves the queue, which this may refuse by raising, and when it is over.
        self.on_start: Callable[[], None] = lambda: None
        self.on_end: Callable[[], None] = lambda: None
        self._message = _first_message(request, defaults)
        self._unfinished = request.choices
        self._accepted = self._queued = False
        self._pending: dict[int, Delta] = {}
        self._error: GatewayError | None = None
        self._changed = asyncio.Event()

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def usage(self) -> tuple[int, int]:
        """Prompt and reply tokens that workers have worked on, whether or not the reader took them."""
        reply = sum(len(progress.token_ids) for progress in self._message.resume)
        return self.prompt_tokens if self._accepted else 0, reply

    async def accepted(self, *, or_queued: bool = False) -> None:
        """Waits until a worker has taken the request; whatever refuses it is raised here."""
        while not self._accepted and not (or_queued and self._queued):
            if self._error:
                raise self._error
            await self._changed.wait()
            self._changed.clear()

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        while True:
            if self._pending:
                deltas, self._pending = list(self._pending.values()), {}
                self.completion_tokens += sum(len(delta.token_ids) for delta in deltas)
                yield deltas
            elif self.finished:
                return
            elif self._error:
                raise self._error
            else:
                await self._changed.wait()
                self._changed.clear()

    def close(self) -> None:
        """Frees the request's place here, its sequences on the worker and their KV on the nodes."""
        if self.task and not self.finished:
            self.fail(GenerationCancelledError("the request was cancelled"))
            self.task.cancel()

    def fail(self, error: GatewayError) -> None:
        self._error = self._error or error
        self._changed.set()

    def note_queued(self) -> None:
        self._queued = True
        self._changed.set()

    def add_prompt(self, token_ids: tuple[int, ...]) -> None:
        self._message.prompts.add(token_ids=token_ids, max_tokens=self.request.max_tokens)
        self.prompt_tokens += len(token_ids)

    def window_needed(self) -> int:
        """With no limit of its own, a request runs to the window of whichever worker has it."""
        so_far = max(len(progress.token_ids) for progress in self._message.resume)
        reply = so_far + 1 if self.request.max_tokens is None else self.request.max_tokens
        return max(len(prompt.token_ids) for prompt in self._message.prompts) + reply

    def message(self, fingerprint: str) -> pb.GenerateRequest:
        """The request with the progress so far; the same for the first worker and for every later one."""
        self._message.fingerprint = fingerprint
        return self._message

    def likely_reply_tokens(self) -> int:
        limit = self.request.max_tokens or sys.maxsize
        running = (progress for progress in self._message.resume if not progress.finished)
        return sum(min(limit - len(progress.token_ids), _LIKELY_REPLY_TOKENS) for progress in running)

    def record(self, response: pb.GenerateResponse) -> int:
        """Takes a worker's response, and returns how many tokens it brought."""
        tokens = 0
        for message in response.deltas:
            delta = Delta(
                message.choice, message.text, list(message.token_ids), _FINISH.get(message.finish_reason)
            )
            progress = self._message.resume[delta.choice]
            if message.logprobs:
                delta.logprobs = list(message.logprobs)
            if message.prompt_logprobs or message.embedding:
                delta.prompt_logprobs, delta.embedding = message.prompt_logprobs, message.embedding
                progress.prompt_read = True
            # A prompt is counted once, and as the first worker found it.
            if not progress.token_ids and not delta.choice % self.request.n:
                self.cached_tokens += message.cached_tokens
            progress.token_ids.extend(delta.token_ids)
            progress.text_offset += len(delta.text)
            if delta.finish:
                progress.finished = True
                self._unfinished -= 1
            tokens += len(delta.token_ids)
            if (waiting := self._pending.setdefault(delta.choice, delta)) is not delta:
                waiting.absorb(delta)
        self._accepted = True
        self._changed.set()
        return tokens


def _first_message(request: Request, defaults: pb.Sampling) -> pb.GenerateRequest:
    """Every sampling value is settled here, so that a later worker's own defaults do not matter."""
    message = pb.GenerateRequest(
        request_id=REQUEST_ID.get() or request.id,
        cache_salt=hashlib.sha256(request.owner.encode()).hexdigest(),
        n=request.n,
        arrived=time.time(),
        sampling=defaults,
        constraint=request.constraint.message() if request.constraint else None,
        logprobs=request.logprobs,
        score_prompt=request.score_prompt,
        embed_prompt=request.embed_prompt,
        resume=[pb.Progress() for _ in range(request.choices)],
    )
    seed = secrets.randbits(64) if request.sampling.seed is None else request.sampling.seed % 2**64
    message.sampling.MergeFrom(pb.Sampling(**{**vars(request.sampling), "seed": seed}))
    return message
