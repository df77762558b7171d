"""Validates a gRPC request once, and turns it into the engine's frozen `Request`."""

import json
import math
import secrets
import time
from collections.abc import Sequence
from typing import Any

from petalgate_common.rpc import limits
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.engine.request import Prompt, Request, ResumeState
from petalgate_worker.engine.sampling.metadata import SamplingParams
from petalgate_worker.errors import InvalidRequestError, TooLongError

_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (0, 2**31),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}


def parse_request(
    message: pb.GenerateRequest, defaults: pb.Sampling, vocab_size: int, context_length: int
) -> Request:
    n = message.n or 1
    choices = n * len(message.prompts)
    _require(0 < choices <= limits.MAX_CHOICES, f"prompts times n must be 1 to {limits.MAX_CHOICES}")
    _require(len(message.resume) in (0, choices), "resume needs one entry per choice")
    _require(math.isfinite(message.arrived), "arrived must be finite")
    sampling, stop = message.sampling, tuple(message.sampling.stop)
    _require(len(stop) <= limits.MAX_STOP_STRINGS, f"stop takes at most {limits.MAX_STOP_STRINGS} strings")
    longest, most_logprobs = limits.MAX_STOP_CHARACTERS, limits.MAX_TOP_LOGPROBS
    _require(all(0 < len(text) <= longest for text in stop), f"a stop string has 1 to {longest} characters")
    _require(len(sampling.stop_token_ids) <= limits.MAX_STOP_TOKENS, "too many stop_token_ids")
    _require(message.logprobs <= most_logprobs, f"logprobs may be {most_logprobs} at most")
    if message.HasField("constraint"):
        _require(not sampling.ignore_eos, "ignore_eos cannot be used with a constraint or a tool call")
        _require(not sampling.min_tokens, "min_tokens cannot be used with a constraint or a tool call")
    prompts = tuple(_parse_prompt(prompt, vocab_size, context_length) for prompt in message.prompts)
    for index, progress in enumerate(message.resume):
        _require(len(progress.token_ids) <= prompts[index // n].max_tokens, "resume is past max_tokens")
    return Request(
        id=message.request_id,
        prompts=prompts,
        sampling=_parse_sampling(sampling, defaults, vocab_size),
        arrived=message.arrived if message.HasField("arrived") else time.time(),
        n=n,
        cache_salt=message.cache_salt,
        own_markers=message.own_markers,
        independent_prompts=message.independent_prompts or not sampling.HasField("seed"),
        stop=stop,
        ignore_eos=sampling.ignore_eos,
        min_tokens=sampling.min_tokens,
        stop_token_ids=frozenset(parse_ids(sampling.stop_token_ids, vocab_size)),
        logprobs=message.logprobs if message.HasField("logprobs") else None,
        score_prompt=message.score_prompt,
        embed_prompt=message.embed_prompt,
        resume=tuple(
            ResumeState(parse_ids(p.token_ids, vocab_size), p.text_offset, p.finished, p.prompt_read)
            for p in message.resume
        ),
    )


def parse_ids(token_ids: Sequence[int], vocab_size: int) -> tuple[int, ...]:
    ids = tuple(token_ids)
    highest = max(ids, default=0)
    _require(highest < vocab_size, f"token id {highest} is out of range; the model has {vocab_size} tokens")
    return ids


def parse_chat(chat: pb.Chat) -> tuple[list[Any], dict[str, Any]]:
    """The messages, and the other variables of the chat template."""
    try:
        messages, variables = json.loads(chat.messages_json), json.loads(chat.variables_json or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the chat is not JSON: {error}") from error
    objects = isinstance(messages, list) and all(isinstance(item, dict) for item in [*messages, variables])
    _require(objects, "messages_json must be a list of objects, and variables_json an object")
    last = messages[-1] if messages else {}
    open_turn = last.get("role") == "assistant" and not last.get("tool_calls")
    _require(
        open_turn or not chat.continue_final_message,
        "only an assistant's message without calls can be continued",
    )
    return messages, variables


def _parse_prompt(prompt: pb.Prompt, vocab_size: int, context_length: int) -> Prompt:
    length = len(prompt.token_ids)
    _require(length > 0, "the prompt is empty")
    asked = prompt.max_tokens if prompt.HasField("max_tokens") else None
    if refusal := limits.context_length_error(length, asked, context_length):
        raise TooLongError(refusal)
    return Prompt(
        parse_ids(prompt.token_ids, vocab_size), context_length - length if asked is None else asked
    )


def sampling_defaults(generation_config: dict[str, Any]) -> pb.Sampling:
    """The model's own values where it has usable ones, else OpenAI's."""
    defaults = pb.Sampling(temperature=1, top_p=1, top_k=0, min_p=0, repetition_penalty=1)
    for field, _ in defaults.ListFields():
        value, (low, high) = generation_config.get(field.name), _RANGES[field.name]
        if isinstance(value, int | float) and low <= value <= high:
            setattr(defaults, field.name, int(value) if field.name == "top_k" else value)
    if generation_config.get("do_sample") is False:
        defaults.temperature = 0
    return defaults


def _parse_sampling(given: pb.Sampling, defaults: pb.Sampling, vocab_size: int) -> SamplingParams:
    message = pb.Sampling(seed=secrets.randbits(64))
    message.MergeFrom(defaults)
    message.MergeFrom(given)
    values = {name: getattr(message, name) for name in _RANGES}
    for name, (low, high) in _RANGES.items():
        _require(low <= values[name] <= high, f"{name} must be {low} to {high}")
    biases = message.logit_bias
    _require(len(biases) <= limits.MAX_BIASED_TOKENS, "logit_bias has too many tokens")
    _require(all(abs(bias) <= 100 for bias in biases.values()), "a logit_bias must be -100 to 100")
    parse_ids(list(biases), vocab_size)
    return SamplingParams(seed=message.seed, logit_bias=tuple(biases.items()), **values)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise InvalidRequestError(message)
