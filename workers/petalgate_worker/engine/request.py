"""A request as the engine takes it, and the deltas that it gives back."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from petalgate_worker.engine.draw import Sampling


class Finish(enum.IntEnum):
    STOP = 1
    LENGTH = 2


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]
    max_tokens: int


@dataclass(frozen=True)
class Progress:
    """How far a choice got on another worker."""

    token_ids: tuple[int, ...] = ()
    text_offset: int = 0
    finished: bool = False
    prompt_read: bool = False


@dataclass(frozen=True)
class Request:
    id: str
    prompts: tuple[Prompt, ...]
    sampling: Sampling
    arrived: float
    n: int = 1
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None
    score_prompt: bool = False
    embed_prompt: bool = False
    resume: tuple[Progress, ...] = ()
    cache_salt: str = ""


class Score(NamedTuple):
    token: int
    logprob: float | None
    top: Sequence[tuple[int, float]] = ()


@dataclass
class Delta:
    choice: int
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    finish: Finish | None = None
    logprobs: list[Score] = field(default_factory=list)
    prompt_logprobs: Sequence[Score] = ()
    embedding: Sequence[float] = ()
    cached_tokens: int = 0
