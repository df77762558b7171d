"""The sampler's inputs besides the logits: `SamplingParams` per request, `SamplingMetadata` per token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()

    @property
    def penalises(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty) or self.repetition_penalty != 1


class SamplingMetadata(NamedTuple):
    sampling: SamplingParams
    choice: int
    # The number of tokens that were generated before this one.
    position: int
    # The prompt and the reply so far. Needed only for penalties, which count it unless it is a `CountedHistory`.
    history: Sequence[int] = ()
    banned: Sequence[int] = ()
    # A byte per token, zero for those that a grammar forbids.
    allowed: bytes | None = None
