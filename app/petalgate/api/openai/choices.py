"""What the completion and chat encoders share: the envelope around `choices`, and the end of a stream."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import ClassVar

from petalgate.api.openai.logprobs import LogprobAligner
from petalgate.api.sampling_options import StreamOptions
from petalgate.json_values import Json, dumps
from petalgate.pool.errors import GatewayError
from petalgate.pool.generation import Generation
from petalgate.pool.request import Delta
from petalgate.server.http.encoding import SSE_DONE, SSE_PING, sse_event
from petalgate.server.http.errors import error_body


class ChoicesEncoder(ABC):
    """Encodes one generation's envelope, usage and SSE framing, on the event loop. Subclasses encode a choice."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, generation: Generation, options: StreamOptions) -> None:
        self._generation = generation
        self._options = options
        self._aligners: dict[int, LogprobAligner] = defaultdict(LogprobAligner)
        self._envelope = {"id": generation.request.id, "created": int(time.time()), "model": generation.model}
        # Everything around the choice is the same in each chunk, so it is encoded once.
        self._head = b"data: " + dumps({**self._envelope, "object": self.chunk_object})[:-1] + b',"choices":['
        self._tail = b'],"usage":null}\n\n' if options.include_usage else b"]}\n\n"

    @abstractmethod
    def streamed_choices(self, delta: Delta) -> list[Json]: ...

    @abstractmethod
    def whole_choice(self, delta: Delta) -> Json: ...

    def opening(self) -> bytes:
        return b""

    def events(self, deltas: list[Delta]) -> bytes:
        return b"".join(self._chunk(choice) for delta in deltas for choice in self.streamed_choices(delta))

    def keep_alive(self) -> bytes:
        return SSE_PING

    def closing(self) -> bytes:
        if not self._options.include_usage:
            return SSE_DONE
        chunk = {**self._envelope, "object": self.chunk_object, "choices": [], "usage": self._usage()}
        return sse_event(chunk) + SSE_DONE

    def failure(self, error: GatewayError) -> bytes:
        return sse_event(error_body(error))

    def whole(self, choices: list[Delta]) -> Json:
        encoded = [self.whole_choice(choice) for choice in choices]
        return {**self._envelope, "object": self.whole_object, "choices": encoded, "usage": self._usage()}

    def _chunk(self, choice: Json) -> bytes:
        if self._options.continuous_usage_stats:
            return self._head + dumps(choice) + b'],"usage":' + dumps(self._usage()) + b"}\n\n"
        return self._head + dumps(choice) + self._tail

    def _usage(self) -> Json:
        prompt, completion = self._generation.prompt_tokens, self._generation.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._generation.cached_tokens},
        }
