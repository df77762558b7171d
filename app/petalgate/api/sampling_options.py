"""The request fields that all generating routes share."""

import dataclasses
import secrets
from typing import Annotated, Any, ClassVar

from pydantic import Field, StringConstraints

from petalgate.api.request_schema import RequestSchema
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.request import GenerationRequest, Prompt, SamplingParams
from petalgate_common.rpc import limits

TokenCount = Annotated[int, Field(ge=0, lt=2**31)]
TokenId = Annotated[int, Field(strict=True, ge=0, lt=2**32)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True, max_length=2**21)]
Texts = Annotated[list[str], Field(fail_fast=True)]
_BiasedToken = Annotated[int, Field(ge=0, lt=2**32)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_Stop = Annotated[str, StringConstraints(max_length=limits.MAX_STOP_CHARACTERS)]
StopStrings = _Stop | Annotated[list[_Stop], Field(max_length=limits.MAX_STOP_STRINGS)]
# The spellings of a constraint, in OpenAI's chat API, vLLM, llama.cpp and SGLang. A route obeys them or refuses them.
CONSTRAINT_FIELDS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("response_format", "structured_outputs", "json_schema"), ()),
    **{f"guided_{kind}": () for kind in ("json", "regex", "choice", "grammar")},
    **dict.fromkeys(("grammar", "regex", "ebnf"), ("",)),
}


class StreamOptions(RequestSchema):
    include_usage: bool = False
    """Ends the stream with a chunk that has the usage and no choices."""
    continuous_usage_stats: bool = False
    """Puts the usage so far in every chunk."""


class SamplingOptions(RequestSchema):
    """An omitted value is that of the model's generation_config.json, or else OpenAI's default."""

    refused: ClassVar[dict[str, tuple[object, ...]]] = {
        "use_beam_search": (False,),
        "typical_p": (1,),
        "top_a": (0,),
        "mirostat": (0,),
        "bad_words": ([],),
        "allowed_token_ids": (),
        "truncate_prompt_tokens": (),
        "prompt_logprobs": (),
        "include_stop_str_in_output": (False,),
        "skip_special_tokens": (True,),
        "structural_tag": (),
        "guided_whitespace_pattern": (),
        "grammar_lazy": (False,),
        "grammar_triggers": ([],),
        "stop_regex": ([], ""),
        "logits_processors": ([],),
        "custom_logit_processor": (),
    }

    model: str | None = None
    """May be left out where only one model is served."""
    stream: bool = False
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    """0 and -1 mean no limit."""
    min_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    logit_bias: dict[_BiasedToken, _Bias] = Field(default={}, max_length=limits.MAX_BIASED_TOKENS)
    stop: StopStrings = []
    stop_token_ids: list[TokenId] = Field(default=[], max_length=limits.MAX_STOP_TOKENS)
    min_tokens: TokenCount = 0
    ignore_eos: bool = False

    def request(
        self, id_prefix: str, prompts: tuple[Prompt, ...], max_tokens: int | None, **rest: Any
    ) -> GenerationRequest:
        if max_tokens is not None and self.min_tokens > max_tokens:
            message = f"min_tokens is more than the {max_tokens} tokens allowed"
            raise InvalidRequestError(message, "min_tokens")
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(SamplingParams)}
        given["top_k"] = self.top_k and max(self.top_k, 0)
        given["stop"] = tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        given["stop_token_ids"] = tuple(self.stop_token_ids)
        request_id, sampling = id_prefix + secrets.token_hex(12), SamplingParams(**given)
        model = self.model or None
        request = GenerationRequest(request_id, model, prompts, sampling, max_tokens=max_tokens, **rest)
        if request.choices > limits.MAX_CHOICES:
            raise InvalidRequestError(f"prompts times n may be {limits.MAX_CHOICES} at most", "n")
        return request
