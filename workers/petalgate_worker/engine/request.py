"""A request as the engine takes it, and the deltas that it gives back."""

import enum
from dataclasses import dataclass, field

from petalgate_worker.engine.sampler import Sampling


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


@dataclass(frozen=True)
class Request:
    id: str
    prompts: tuple[Prompt, ...]
    sampling: Sampling
    arrived: float
    n: int = 1
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    resume: tuple[Progress, ...] = ()


@dataclass
class Delta:
    choice: int
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    finish: Finish | None = None
