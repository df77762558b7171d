"""What one run of a skeleton shows: what each layer caches, what crosses a cut, and where a cut may be."""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from petalgate_worker.model.kv_cache.spec import KVCacheSpec, LayerCacheSpec
from petalgate_worker.model.tracing.shell import Arguments


class Segment(NamedTuple):
    """A part of the vector that crosses a cut for each token."""

    start: int
    # Without the batch and the tokens.
    shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    def read(self, states: Tensor) -> Tensor:
        """From [tokens, width] to [1, tokens, *shape]."""
        return states[:, self.start : self.stop].reshape(1, -1, *self.shape).contiguous()


@dataclass
class LayerTrace:
    # Which of its arguments is the hidden states.
    hidden_key: int | str = 0
    # Its other arguments that the embedding gives, such as Gemma 4's per-layer inputs.
    inputs: dict[int | str, Segment] = field(default_factory=dict)
    # The length of the tuple that it returns, or 0 if it returns the hidden states alone.
    outputs: int = 0
    heads: int = 0
    # Its dtype is float32 here.
    kv: KVCacheSpec | None = None
    kv_source: int | None = None
    state_size: int = 0
    # The first layer from which it reads anything but the hidden states; else its own index.
    needs: int = 0
    # The most values for one token that a product or the chosen experts give, and the number of those experts.
    widest: int = 0
    experts_per_token: int = 0

    def cache_spec(self, dtype: torch.dtype) -> LayerCacheSpec:
        kv = self.kv and replace(self.kv, dtype=dtype)
        return LayerCacheSpec(kv, self.kv_source, self.state_size)

    def result(self, hidden: Tensor) -> Any:
        """What a layer that gave these hidden states returns."""
        return (hidden, *[None] * (self.outputs - 1)) if self.outputs else hidden

    def skip(self, arguments: Arguments) -> Any:
        return self.result(arguments[self.hidden_key])


@dataclass
class Trace:
    layers_path: str
    layers: list[LayerTrace] = field(default_factory=list)
    # The hidden states, and then the layers' other inputs.
    segments: list[Segment] = field(default_factory=list)
    # The names of the stored tensors that are used before the first layer, and after the last.
    embedding: set[str] = field(default_factory=set)
    head: set[str] = field(default_factory=set)
    # Where the embedding or the head is nothing but modules applied one after another, as in most models: their paths.
    embedding_chain: list[str] | None = None
    head_chain: list[str] | None = None
    # The names of the matrices that are used other than in `F.linear` or `F.embedding`.
    dense: set[str] = field(default_factory=set)
    vocab_size: int = 0
    # Why the layers cannot run a packed step.
    refusal: str | None = None

    @property
    def width(self) -> int:
        return self.segments[-1].stop

    @property
    def blocks(self) -> list[range]:
        """The layers of each block. No layer reads anything but hidden states from another block."""
        earliest = list(itertools.accumulate((layer.needs for layer in reversed(self.layers)), min))[::-1]
        starts = [index for index, needs in enumerate(earliest) if needs >= index]
        return [range(*ends) for ends in itertools.pairwise([*starts, len(self.layers)])]
