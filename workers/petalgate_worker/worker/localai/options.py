"""From LocalAI's messages to ours. Its scalars have no presence, so a zero also means "not given"."""

import json
import os
from typing import Any

from pydantic import ValidationError

from petalgate_common.config.settings import WorkerSettings
from petalgate_common.errors import StartupError
from petalgate_proto.v1 import localai_pb2 as localai
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.errors import InvalidRequestError

_DEFAULT_MAX_TOKENS = 8192
# The flags that a model's `options` may set.
_OPTIONS = (
    "peer",
    "dht_prefix",
    "revision",
    "quantize",
    "kv_dtype",
    "max_active",
    "max_memory",
    "kv_memory",
    "prefix_cache",
    "speculate",
    "draft_model",
)
# They are for llama.cpp, but LocalAI added them to every model's options until July 2026.
_IGNORED_OPTIONS = ("cache_reuse", "parallel")


def model_settings(own: WorkerSettings, options: localai.ModelOptions) -> WorkerSettings:
    """The worker's own settings, overridden by the options in LocalAI's model file."""
    if not options.Model:
        raise StartupError("no model was named; set parameters.model in the model's file")
    values: dict[str, Any] = {"peer": own.peer, "model": options.Model, "device": _device(own, options.CUDA)}
    if options.Model.lower().endswith(".gguf") and os.path.isfile(options.ModelFile):  # noqa: PTH113
        values["model_folder"] = options.ModelFile
    if options.DType:
        values["dtype"] = options.DType
    if options.ContextSize > 0:
        values["max_context"] = min(options.ContextSize, own.max_context or options.ContextSize)
    for option in options.Options:
        name, _, value = (part.strip() for part in option.partition(":"))
        if (name := name.replace("-", "_")) in _OPTIONS:
            values[name] = (*values[name], value) if name == "peer" else value
        elif name not in _IGNORED_OPTIONS:
            known = ", ".join(_OPTIONS)
            raise StartupError(f"unknown option {name!r}; write NAME:VALUE, with one of {known}")
    values["local"] = own.local or not (values["peer"] or own.peer_dir)
    try:
        return WorkerSettings.merge(own, **values)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        raise StartupError(": ".join([*map(str, problem["loc"][:1]), reason])) from error


def _device(own: WorkerSettings, cuda: bool) -> str:
    if own.device == "auto":
        return "cuda" if cuda else "cpu"
    if cuda and own.device == "cpu":
        raise StartupError("the model asks for CUDA, and this worker was started with --device cpu")
    return own.device


def tokenize_input(options: localai.PredictOptions) -> pb.TokenizeInput:
    if options.UseTokenizerTemplate and options.Messages:
        messages = [{"role": message.role, "content": message.content} for message in options.Messages]
        return pb.TokenizeInput(chat=pb.Chat(messages_json=json.dumps(messages)))
    return pb.TokenizeInput(text=options.Prompt)


def generate_request(
    options: localai.PredictOptions, ids: pb.TokenIds, context_length: int
) -> pb.GenerateRequest:
    wanted = options.Tokens if options.Tokens > 0 else _DEFAULT_MAX_TOKENS
    room = context_length - len(ids.token_ids)
    return pb.GenerateRequest(
        # Without room, the limit is left unset and the prompt is refused for its own length.
        prompts=[pb.Prompt(token_ids=ids.token_ids, max_tokens=min(wanted, room) if room > 0 else None)],
        sampling=pb.Sampling(
            temperature=options.Temperature,
            top_p=options.TopP or 1,
            top_k=max(options.TopK, 0),
            min_p=options.MinP,
            seed=options.Seed if options.Seed > 0 else None,
            stop=filter(None, options.StopPrompts),
            ignore_eos=options.IgnoreEOS,
            presence_penalty=options.PresencePenalty,
            frequency_penalty=options.FrequencyPenalty,
            repetition_penalty=options.Penalty or 1,
            logit_bias=_logit_bias(options.LogitBias),
        ),
        constraint=pb.Constraint(grammar=options.Grammar) if options.Grammar else None,
    )


def _logit_bias(text: str) -> dict[int, float]:
    try:
        biases = {int(token): float(bias) for token, bias in json.loads(text or "{}").items()}
        if not all(0 <= token < 2**32 for token in biases):
            raise ValueError("a token id is out of range")
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f'LogitBias must be JSON such as {{"42": -100}}: {error}') from error
    return biases
