"""The request fields that all generating routes share."""

import dataclasses
import secrets
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.request import Prompt, Request, Sampling
from petalgate_proto import limits

TokenCount = Annotated[int, Field(ge=0, lt=2**31)]
TokenId = Annotated[int, Field(strict=True, ge=0, lt=2**32)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True, max_length=2**21)]
Texts = Annotated[list[str], Field(fail_fast=True)]
_BiasedToken = Annotated[int, Field(ge=0, lt=2**32)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_Stop = Annotated[str, StringConstraints(max_length=limits.MAX_STOP_CHARACTERS)]


class Shape(BaseModel):
    """A null is the same as an absent field, and an unknown field is ignored."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    # Options that would change the output and that we lack, with the values at which they do not.
    refused: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {key: value for key, value in data.items() if value is not None}
        for key in cls.refused.keys() & data.keys():
            if data[key] not in cls.refused[key]:
                raise InvalidRequestError(f"{key} is not supported", key)
        return data


class StreamOptions(Shape):
    include_usage: bool = False
    """Ends the stream with a chunk that has the usage and no choices."""
    continuous_usage_stats: bool = False
    """Puts the usage so far in every chunk."""


class SamplingOptions(Shape):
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
    stop: _Stop | Annotated[list[_Stop], Field(max_length=limits.MAX_STOP_STRINGS)] = []
    stop_token_ids: list[TokenId] = Field(default=[], max_length=limits.MAX_STOP_TOKENS)
    min_tokens: TokenCount = 0
    ignore_eos: bool = False

    def request(
        self, id_prefix: str, prompts: tuple[Prompt, ...], max_tokens: int | None, **rest: Any
    ) -> Request:
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise InvalidRequestError(
                f"min_tokens is more than the {max_tokens} tokens allowed", "min_tokens"
            )
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(Sampling)}
        given["top_k"] = self.top_k and max(self.top_k, 0)
        given["stop"] = tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        given["stop_token_ids"] = tuple(self.stop_token_ids)
        request_id = id_prefix + secrets.token_hex(12)
        request = Request(
            request_id, self.model or None, prompts, Sampling(**given), max_tokens=max_tokens, **rest
        )
        if request.choices > limits.MAX_CHOICES:
            raise InvalidRequestError(f"prompts times n may be {limits.MAX_CHOICES} at most", "n")
        return request
