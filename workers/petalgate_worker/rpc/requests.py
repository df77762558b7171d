"""Checks a gRPC request once, and makes the engine's frozen request of it."""

import math
import secrets
import time
from collections.abc import Sequence

from petalgate_proto import limits
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.engine.errors import InvalidRequestError, TooLongError
from petalgate_worker.engine.request import Progress, Prompt, Request
from petalgate_worker.engine.sampler import Sampling


def parse_request(message: pb.GenerateRequest, vocab_size: int, window: int) -> Request:
    n = message.n or 1
    choices = n * len(message.prompts)
    _require(0 < choices <= limits.MAX_CHOICES, f"prompts times n must be 1 to {limits.MAX_CHOICES}")
    _require(len(message.resume) in (0, choices), "resume needs one entry per choice")
    _require(math.isfinite(message.arrived), "arrived must be finite")
    stop = tuple(message.sampling.stop)
    _require(len(stop) <= limits.MAX_STOP_STRINGS, f"stop takes at most {limits.MAX_STOP_STRINGS} strings")
    _require(
        all(0 < len(text) <= limits.MAX_STOP_CHARACTERS for text in stop),
        f"a stop string has 1 to {limits.MAX_STOP_CHARACTERS} characters",
    )
    prompts = tuple(_parse_prompt(prompt, vocab_size, window) for prompt in message.prompts)
    for index, progress in enumerate(message.resume):
        _require(len(progress.token_ids) <= prompts[index // n].max_tokens, "resume is past max_tokens")
    return Request(
        id=message.request_id,
        prompts=prompts,
        sampling=_parse_sampling(message.sampling),
        arrived=message.arrived if message.HasField("arrived") else time.time(),
        n=n,
        stop=stop,
        ignore_eos=message.sampling.ignore_eos,
        resume=tuple(
            Progress(parse_ids(p.token_ids, vocab_size), p.text_offset, p.finished) for p in message.resume
        ),
    )


def parse_ids(token_ids: Sequence[int], vocab_size: int) -> tuple[int, ...]:
    ids = tuple(token_ids)
    highest = max(ids, default=0)
    _require(highest < vocab_size, f"token id {highest} is out of range; the model has {vocab_size} tokens")
    return ids


def _parse_prompt(prompt: pb.Prompt, vocab_size: int, window: int) -> Prompt:
    length = len(prompt.token_ids)
    _require(length > 0, "the prompt is empty")
    asked = prompt.max_tokens if prompt.HasField("max_tokens") else None
    if refusal := limits.window_refusal(length, asked, window):
        raise TooLongError(refusal)
    return Prompt(parse_ids(prompt.token_ids, vocab_size), window - length if asked is None else asked)


def _parse_sampling(message: pb.Sampling) -> Sampling:
    sampling = Sampling(
        temperature=message.temperature if message.HasField("temperature") else 1.0,
        top_p=message.top_p if message.HasField("top_p") else 1.0,
        top_k=message.top_k,
        seed=message.seed if message.HasField("seed") else secrets.randbits(64),
    )
    _require(0 <= sampling.temperature <= 100, "temperature must be 0 to 100")
    _require(0 <= sampling.top_p <= 1, "top_p must be 0 to 1")
    return sampling


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise InvalidRequestError(message)
