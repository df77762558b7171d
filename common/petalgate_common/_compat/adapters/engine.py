"""The engine's members that are gone, most of them for `table_switch`, which became `kv_reset_lengths`."""

from dataclasses import dataclass, field
from typing import Any

import torch

from petalgate_worker.engine.scheduling.batcher import SequenceState
from petalgate_worker.engine.scheduling.prefix_cache import PrefixCache
from petalgate_worker.engine.scheduling.scheduler import SchedulerConfig
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.layers.rotary import kv_reset_lengths


@dataclass(frozen=True)
class Limits(SchedulerConfig):
    kv_reset_lengths: tuple[int, ...] = field(default=(), init=False)
    table_switch: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "kv_reset_lengths", (self.table_switch,) if self.table_switch else ())


class PrefixIndex(PrefixCache):
    def __init__(self, max_parked_tokens: int, table_switch: int | None = None) -> None:
        super().__init__(max_parked_tokens, (table_switch,) if table_switch else ())
        self.table_switch = table_switch


def table_switch(config: Any) -> int | None:
    return min(kv_reset_lengths(config), default=None)


architecture_table_switch = property(lambda self: table_switch(self.config))
guided = property(lambda self: self.matcher is not None)


def extend(self: object, sequence: SequenceState, token: int) -> None:
    sequence.append(token)


def ends_bytes(self: Architecture, dtype: torch.dtype) -> int:
    return self.embedding_and_head_size(dtype).total_bytes
