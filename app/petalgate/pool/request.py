"""The one request that every route parses into, and the deltas that come back."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Chat:
    messages_json: str


Prompt = str | Chat | tuple[int, ...]


@dataclass(frozen=True)
class Sampling:
    """None leaves the value to the model."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False


@dataclass(frozen=True)
class Request:
    id: str
    # None: the only model.
    model: str | None
    prompts: tuple[Prompt, ...]
    sampling: Sampling
    n: int = 1
    # None: up to the end of the window.
    max_tokens: int | None = None

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n


@dataclass(slots=True)
class Delta:
    choice: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish: FinishReason | None = None

    def absorb(self, later: "Delta") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        self.finish = later.finish
