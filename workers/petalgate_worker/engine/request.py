"""A request as the engine takes it, and the deltas that it gives back."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from petalgate_worker.engine.sampling.metadata import SamplingParams


class FinishReason(enum.IntEnum):
    STOP = 1
    LENGTH = 2


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]
    max_tokens: int


@dataclass(frozen=True)
class ResumeState:
    """How far a sequence got on another worker."""

    token_ids: tuple[int, ...] = ()
    text_offset: int = 0
    finished: bool = False
    prompt_read: bool = False


@dataclass(frozen=True)
class Request:
    """Already validated. `GenerateRequest` in worker.proto describes the fields."""

    id: str
    prompts: tuple[Prompt, ...]
    sampling: SamplingParams
    arrived: float
    n: int = 1
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None
    score_prompt: bool = False
    embed_prompt: bool = False
    resume: tuple[ResumeState, ...] = ()
    cache_salt: str = ""
    own_markers: bool = False
    independent_prompts: bool = False


class TokenLogprob(NamedTuple):
    token: int
    logprob: float | None
    top: Sequence[tuple[int, float]] = ()


@dataclass
class Delta:
    choice: int
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    finish: FinishReason | None = None
    logprobs: list[TokenLogprob] = field(default_factory=list)
    prompt_logprobs: Sequence[TokenLogprob] = ()
    embedding: Sequence[float] = ()
    cached_tokens: int = 0

    def merge(self, later: "Delta") -> None:
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.text += later.text
        self.finish = later.finish
