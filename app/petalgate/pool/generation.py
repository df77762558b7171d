"""One running request: its progress, and the deltas that its HTTP handler has yet to read."""

import asyncio
import hashlib
import secrets
import sys
import time
from collections.abc import Callable, Sequence
from typing import Self

from petalgate.pool.errors import GenerationCancelledError
from petalgate.pool.request import ChatPrompt, Delta, FinishReason, GenerationRequest, SettledRequest
from petalgate.pool.request_stats import current_stats
from petalgate_common.delta_queue import DeltaQueue
from petalgate_common.logs import REQUEST_ID
from petalgate_proto.v1 import worker_pb2 as pb

_FINISH: dict[int, FinishReason] = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}
# Most replies end long before a large limit, so the limit counts as load only up to this.
_LIKELY_REPLY_TOKENS = 512


class Generation(DeltaQueue[Delta]):
    """`WorkerPool` records a worker's responses here, and an HTTP handler iterates over them, on the event loop.

    It owns the pool's task for the request, and all that another worker needs to resume it.
    """

    def __init__(self, request: GenerationRequest, model: str, defaults: pb.Sampling) -> None:
        super().__init__()
        self.request = request
        self.model = model
        self.stats = current_stats()
        self.stats.model = model
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.opens_reasoning = False
        # Of the worker that tokenized the prompt, and of the weights of the first that admitted it.
        self.prompt_fingerprint = self.fingerprint = ""
        # Of the deltas that the reader has taken.
        self.completion_tokens = 0
        self.task: asyncio.Task[None] | None = None
        # Hooks for quotas. `on_start` runs when a worker first admits the request, and may raise to refuse it.
        self.on_start: Callable[[], None] = lambda: None
        self.on_end: Callable[[], None] = lambda: None
        self._message = _first_message(request, defaults)
        if self.stats.span:
            # A checkpoint keeps it, so that a takeover continues the trace.
            self._message.trace_context.update(self.stats.span.trace_context())
        self._unfinished = request.choices
        # The prompts whose limit, if they have one, lies beyond the context length.
        self._open_ended: set[int] = set()
        self._accepted = self._queued = self._replayed = self._disowned = False

    @classmethod
    def restore(cls, request_id: str, model: str, owner: str, settled: SettledRequest) -> Self:
        """The generation that gave `settled`, for `WorkerPool.resume`."""
        message = pb.GenerateRequest.FromString(settled.message)
        prompt = tuple(message.prompts[0].token_ids)
        request = GenerationRequest(request_id, model, (prompt,), max_tokens=settled.max_tokens, owner=owner)
        generation = cls(request, model, pb.Sampling())
        generation._message, generation.prompt_tokens = message, len(prompt)
        # Only the Responses API has requests that outlive their gateway.
        generation.stats.id, generation.stats.route = message.request_id, "/v1/responses"
        generation._open_ended = {0} if settled.open_ended else set()
        generation.opens_reasoning = settled.opens_reasoning
        generation.prompt_fingerprint = settled.prompt_fingerprint
        return generation

    def settled(self) -> SettledRequest:
        """For a request of one choice, once it is queued or accepted."""
        message = pb.GenerateRequest()
        message.CopyFrom(self._message)
        message.resume[0].Clear()
        return SettledRequest(
            message.SerializeToString(),
            self.request.max_tokens,
            bool(self._open_ended),
            self.opens_reasoning,
            self.prompt_fingerprint,
        )

    def replay(self, deltas: Sequence[Delta], fingerprint: str, cached_tokens: int) -> None:
        """Takes what an earlier gateway's reader has read. This one's reader gets only what follows."""
        progress = self._message.resume[0]
        for delta in deltas:
            progress.token_ids.extend(delta.token_ids)
            progress.text_offset += len(delta.text)
        self.completion_tokens = len(progress.token_ids)
        # `record` adds them with the first token.
        self.cached_tokens = cached_tokens if progress.token_ids else 0
        self.fingerprint, self._replayed = fingerprint, True

    def disown(self) -> None:
        """Another gateway goes on with it and counts all its tokens, so here it has no `usage`."""
        self._disowned = True

    @property
    def prompts(self) -> Sequence[Sequence[int]]:
        """Empty until they are tokenized."""
        return [prompt.token_ids for prompt in self._message.prompts]

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def all_read(self) -> bool:
        return self.finished and not self._pending

    @property
    def trace_context(self) -> dict[str, str]:
        return dict(self._message.trace_context)

    @property
    def unfinished_choices(self) -> int:
        return self._unfinished

    @property
    def usage(self) -> tuple[int, int]:
        """Prompt and reply tokens that workers have worked on, whether or not the reader took them."""
        reply = sum(len(progress.token_ids) for progress in self._message.resume)
        prompt = self.prompt_tokens if self._accepted or self._replayed else 0
        return (0, 0) if self._disowned else (prompt, reply)

    async def accepted(self, *, or_queued: bool = False) -> None:
        """Waits until a worker has taken the request; whatever refuses it is raised here."""
        while not self._accepted and not (or_queued and self._queued):
            await self._wait_for_change()

    def _take(self) -> list[Delta]:
        deltas = super()._take()
        self.completion_tokens += sum(len(delta.token_ids) for delta in deltas)
        return deltas

    def close(self) -> None:
        """Cancels the pool's task, which frees the request's place and tells the worker to end its sequences."""
        if self.task and not self.finished:
            self.fail(GenerationCancelledError("the request was cancelled"))
            self.task.cancel()

    def mark_queued(self) -> None:
        self._queued = True
        self._changed.set()

    def add_prompt(
        self, token_ids: tuple[int, ...], context_length: int = sys.maxsize, second_segment: int = 0
    ) -> None:
        """`context_length` is the longest that any worker has."""
        limit = self.request.max_tokens
        if limit is None or len(token_ids) + limit > context_length:
            self._open_ended.add(len(self._message.prompts))
        self._message.prompts.add(token_ids=token_ids, max_tokens=limit, second_segment=second_segment)
        self.prompt_tokens += len(token_ids)

    def add_stop_tokens(self, token_ids: Sequence[int]) -> None:
        self._message.sampling.stop_token_ids.extend(() if self.request.sampling.ignore_eos else token_ids)

    def context_length_needed(self) -> int:
        """With no limit that it can reach, a reply runs to the context length of whichever worker has it."""
        n, resume = self.request.n, self._message.resume

        def reply(index: int) -> int:
            if index not in self._open_ended:
                return self.request.max_tokens or 0
            return max(
                len(progress.token_ids) + (not progress.finished)
                for progress in resume[index * n : (index + 1) * n]
            )

        return max(len(prompt.token_ids) + reply(index) for index, prompt in enumerate(self._message.prompts))

    def message(self, fingerprint: str, context_length: int = sys.maxsize) -> pb.GenerateRequest:
        """The request with the progress so far, for a worker of this context length."""
        self._message.fingerprint = fingerprint
        if (limit := self.request.max_tokens) is not None:
            for prompt in (self._message.prompts[index] for index in self._open_ended):
                prompt.max_tokens = max(min(limit, context_length - len(prompt.token_ids)), 1)
        return self._message

    def likely_reply_tokens(self) -> int:
        limit = self.request.max_tokens or sys.maxsize
        running = (progress for progress in self._message.resume if not progress.finished)
        return sum(min(limit - len(progress.token_ids), _LIKELY_REPLY_TOKENS) for progress in running)

    def record(self, response: pb.GenerateResponse) -> int:
        """Takes a worker's response, and returns how many tokens it brought."""
        tokens = 0
        for message in response.deltas:
            finish = _FINISH.get(message.finish_reason)
            delta = Delta(
                message.choice, message.text, list(message.token_ids), finish, stop_string=message.stop_string
            )
            progress = self._message.resume[delta.choice]
            if message.logprobs:
                delta.logprobs = list(message.logprobs)
            if message.prompt_logprobs or message.embedding:
                delta.prompt_logprobs, delta.embedding = message.prompt_logprobs, message.embedding
                progress.prompt_read = True
            # A prompt is counted once, and with the cache hits of the first worker.
            if not progress.token_ids and not delta.choice % self.request.n:
                self.cached_tokens += message.cached_tokens
            progress.token_ids.extend(delta.token_ids)
            progress.text_offset += len(delta.text)
            if delta.finish:
                progress.finished = True
                self._unfinished -= 1
            tokens += len(delta.token_ids)
            self.publish(delta)
        self._accepted = True
        self._changed.set()
        return tokens


def _first_message(request: GenerationRequest, defaults: pb.Sampling) -> pb.GenerateRequest:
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
        own_markers=any(isinstance(prompt, ChatPrompt) and prompt.own_markers for prompt in request.prompts),
        embed_prompt=request.embed_prompt,
        independent_prompts=request.sampling.seed is None,
        resume=[pb.Progress() for _ in range(request.choices)],
    )
    seed = secrets.randbits(64) if request.sampling.seed is None else request.sampling.seed % 2**64
    message.sampling.MergeFrom(pb.Sampling(**{**vars(request.sampling), "seed": seed}))
    return message
