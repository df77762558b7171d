"""How many blocks fit on a machine, and how its devices and their memory are shared out."""

import bisect
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from petalgate_proto.launching import Order, Plan, Share, Wish
from petalgate_proto.process import StartupError
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import choose_dtype, require_memory

# Where the number of blocks is ours to choose, their weights take at most this share of their memory. The
# rest is for the KV cache and activations.
WEIGHT_SHARE = 0.7
# What a process takes before it holds any weights: its libraries, or its CUDA context.
_PROCESS_BYTES = 500 * 2**20


class _Placed(NamedTuple):
    wish: Wish
    blocks: range
    device: torch.device
    needed_bytes: int

    @property
    def taken_bytes(self) -> int:
        return self.wish.max_memory or self.needed_bytes


@dataclass(frozen=True)
class Sizing:
    order: Order
    architecture: Architecture
    free: Mapping[torch.device, int]
    draft: Architecture | None = None

    def most_blocks(self) -> int:
        total = self.architecture.num_blocks

        def too_many(count: int) -> bool:
            # Where the span will lie is not yet known, and a model's first blocks may differ from its last.
            return not (self._fits(range(count)) and self._fits(range(total - count, total)))

        return bisect.bisect_left(range(1, total + 1), True, key=too_many)

    def share_out(self, span: range) -> Plan:
        """`span` is cut among the nodes that name no blocks. What the weights leave is split among the caches."""
        placed = self._place(span, weight_share=1)
        shares = []
        for process in placed:
            neighbours = [other for other in placed if other.device == process.device]
            taken, usable = sum(other.taken_bytes for other in neighbours), self._usable(neighbours)
            require_memory(process.needed_bytes, process.taken_bytes, process.device)
            require_memory(taken, usable, process.device)
            # KV memory per token goes by blocks, so this gives every span the same window.
            sharing = sum(len(other.blocks) for other in neighbours if not other.wish.max_memory)
            spare = (usable - taken) * len(process.blocks) // max(sharing, 1)
            shares.append(
                Share(
                    device=str(process.device),
                    max_memory=process.wish.max_memory or process.needed_bytes + spare,
                    blocks=(process.blocks.start, process.blocks.stop)
                    if process.blocks and not self.order.local
                    else None,
                )
            )
        nodes = len(shares) - len(self.order.workers)
        return Plan(
            revision=self.architecture.checkpoint.revision,
            num_blocks=self.architecture.num_blocks,
            nodes=tuple(shares[:nodes]),
            workers=tuple(shares[nodes:]),
        )

    def _fits(self, span: range) -> bool:
        placed = self._place(span, WEIGHT_SHARE)
        groups = [[process for process in placed if process.device == device] for device in self.free]
        return all(process.needed_bytes <= process.taken_bytes for process in placed) and all(
            sum(process.taken_bytes for process in group) <= self._usable(group) for group in groups if group
        )

    def _usable(self, neighbours: list[_Placed]) -> int:
        return self.order.max_memory or self.free[neighbours[0].device] - len(neighbours) * _PROCESS_BYTES

    def _place(self, span: range, weight_share: float) -> list[_Placed]:
        """Puts each process, nodes first, on the device with the most room left."""
        order, architecture = self.order, self.architecture
        whole = range(architecture.num_blocks if order.local else 0)
        wanted = [(wish, blocks, False) for wish, blocks in self._cut(span) for _ in range(order.replicas)]
        wanted += [(wish, whole, True) for wish in order.workers]
        left = dict(self.free)
        placed = []
        for wish, blocks, is_worker in wanted:
            device = max(self._allowed(wish.device or order.device), key=left.__getitem__)
            dtype, quantize = choose_dtype(wish.dtype or order.dtype, device), wish.quantize or order.quantize
            size = int(architecture.block_bytes(blocks, dtype, quantize) / weight_share)
            size += (order.kv_memory or 0) if blocks else 0
            size += architecture.ends_bytes(dtype) if is_worker else 0
            if is_worker and (draft := self.draft):
                size += draft.ends_bytes(dtype) + draft.block_bytes(range(draft.num_blocks), dtype, quantize)
            placed.append(_Placed(wish, blocks, device, size))
            left[device] -= placed[-1].taken_bytes + _PROCESS_BYTES
        return placed

    def _cut(self, span: range) -> list[tuple[Wish, range]]:
        order, total = self.order, self.architecture.num_blocks
        named = [(wish, range(*wish.blocks)) for wish in order.nodes if wish.blocks]
        if max([span.stop, *(blocks.stop for _, blocks in named)]) > total:
            raise StartupError(f"{order.model} has {total} blocks, 0:{total}; ask for some of those")
        if len(order.nodes) > total and not order.enrolment:
            raise StartupError(f"{order.model} has {total} blocks, so --nodes can be {total} at most")
        count = min(len(order.nodes), len(span))
        if named or not count:
            return named
        cuts = [span.start + len(span) * index // count for index in range(count + 1)]
        return [
            (wish, range(*pair)) for wish, pair in zip(order.nodes, itertools.pairwise(cuts), strict=False)
        ]

    def _allowed(self, asked: str) -> list[torch.device]:
        wanted = "cuda" if asked == "auto" else asked
        return [device for device in self.free if wanted in (device.type, str(device))] or list(self.free)
