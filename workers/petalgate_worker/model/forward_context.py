"""The step that is being run, for the functions that transformers' layers call with no argument of ours.

Attention, causal convolutions and scans are the only operations that mix tokens. They go through the context,
which knows where each sequence of the step begins and what it has cached.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor

from petalgate_worker.model.rows import Row


class Scan(NamedTuple):
    """Linear attention. For each token, state = decay * state + key^T value, and the result is query @ state.

    With `betas` it is the delta rule: a value first becomes beta * (value - key @ (decay * state)).
    """

    # [tokens, key_heads, key_dim]. Consecutive heads share a query and a key.
    queries: Tensor
    keys: Tensor
    # [tokens, heads, value_dim]
    values: Tensor
    # [tokens, heads, 1 or key_dim]
    decays: Tensor
    # [tokens, heads]
    betas: Tensor | None = None
    # Whether queries and keys are first scaled to a length of 1. Queries are then multiplied by `scale`.
    normalize: bool = False
    scale: float = 1.0

    @property
    def state_size(self) -> int:
        return self.keys.shape[2] * self.values.shape[1] * self.values.shape[2]


class ForwardContext(ABC):
    """One forward pass. The thread that runs the pass makes it, and is the only one to use it."""

    rows: Sequence[Row]
    # Of each token in its sequence.
    positions: Tensor
    # The layer that is running.
    layer: int | None = None

    @abstractmethod
    def attend_heads(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor | None, options: Mapping[str, Any]
    ) -> Tensor:
        """From [1, heads, tokens, dim] each to [1, tokens, heads, dim]. With no `value`, the key is a latent.

        `options` are the other arguments of transformers' attention interface.
        """

    @abstractmethod
    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        """A causal depthwise convolution of [tokens, channels] with [channels, width]."""

    @abstractmethod
    def scan(self, scan: Scan) -> Tensor:
        """Gives float32 [tokens, heads, value_dim]."""

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        token = ACTIVE.set(self)
        try:
            yield
        finally:
            ACTIVE.reset(token)


ACTIVE: ContextVar[Any] = ContextVar("forward_context")
