"""The request fields that all generating routes share."""

import secrets
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.request import Prompt, Request, Sampling
from petalgate_proto import limits

TokenCount = Annotated[int, Field(ge=0, lt=2**31)]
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


class GenerationOptions(Shape):
    refused: ClassVar[dict[str, tuple[object, ...]]] = {
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "logit_bias": ({},),
        "min_p": (0,),
        "min_tokens": (0,),
        "stop_token_ids": ([],),
        "response_format": ({"type": "text"},),
    }

    model: str | None = None
    """May be left out where only one model is served."""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1, le=128)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    """0 and -1 mean no limit."""
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=limits.MAX_STOP_STRINGS)] = []
    ignore_eos: bool = False

    def request(self, id_prefix: str, prompts: tuple[Prompt, ...], max_tokens: int | None) -> Request:
        if len(prompts) * self.n > limits.MAX_CHOICES:
            raise InvalidRequestError(f"prompts times n may be {limits.MAX_CHOICES} at most", "n")
        sampling = Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=None if self.top_k is None else max(self.top_k, 0),
            seed=self.seed,
            stop=tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)),
            ignore_eos=self.ignore_eos,
        )
        return Request(
            id_prefix + secrets.token_hex(12), self.model or None, prompts, sampling, self.n, max_tokens
        )
