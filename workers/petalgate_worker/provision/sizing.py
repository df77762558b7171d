"""How many blocks fit on a machine, and how its devices and their memory are shared out."""

import bisect
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from petalgate_proto.launching import Order, Plan, Share, Wish
from petalgate_proto.process import StartupError
from petalgate_proto.settings import ModelSettings
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement, choose_dtype, kv_share, require_memory
from petalgate_worker.model.footprint import MAX_DRAFT_KV_TOKENS, Footprint, machine_bytes, shared_bytes

# Where the number of blocks is ours to choose, their weights take at most this share of their memory.
WEIGHT_SHARE = 0.7


class Usage(NamedTuple):
    """The memory of a machine's processes together."""

    # The fewest tokens that one of its spans has room for; 0 where it holds no blocks.
    kv_tokens: int
    peak_bytes: int


class _Placed(NamedTuple):
    wish: Wish
    blocks: range
    footprint: Footprint
    needed_bytes: int

    @property
    def taken_bytes(self) -> int:
        return self.wish.max_memory or self.needed_bytes


def most_blocks_within(limit: int, model: Architecture, placement: Placement, settings: ModelSettings) -> int:
    """For a node that is started alone."""

    def fits(count: int) -> bool:
        span = model.heaviest_span(count, placement.dtype, placement.quantize)
        footprint = Footprint.measure(model, span, placement, settings)
        return footprint.needed_bytes + _headroom(model, span, placement) <= limit

    return _most(model.num_blocks, fits)


@dataclass(frozen=True)
class Sizing:
    """One machine: the processes of an `Order`, on devices that have `free` bytes before any of them starts."""

    order: Order
    architecture: Architecture
    free: Mapping[torch.device, int]
    draft: Architecture | None = None

    def most_blocks(self) -> int:
        return _most(self.architecture.num_blocks, lambda count: self._fits(self._heaviest(count)))

    def context_lengths(self, most_blocks: int) -> tuple[int, ...]:
        """With 1, 2, ... `most_blocks` blocks, wherever they lie."""
        return tuple(self.context_length(self._heaviest(count)) for count in range(1, most_blocks + 1))

    def context_length(self, span: range) -> int:
        """0 if the span does not fit."""
        try:
            kv_tokens = self.usage(span).kv_tokens
        except StartupError:
            return 0
        return min(kv_tokens, self.architecture.window, self.order.max_context or kv_tokens)

    def weight_bytes(self, span: range) -> int:
        footprints = [process.footprint for process in self._place(span)]
        return sum(each.all_weight_bytes for each in footprints) - shared_bytes(footprints)

    def overhead_bytes(self, span: range) -> int:
        """What --max-memory does not cover."""
        return sum(map(self._overhead, self._by_device(self._place(span))))

    def usage(self, span: range) -> Usage:
        placed = self._place(span)
        limited = [(each.footprint, limit) for each, limit in zip(placed, self._limits(placed), strict=True)]
        shared = shared_bytes([footprint for footprint, _ in limited])
        once = sum(map(self._machine_bytes, {footprint.device for footprint, _ in limited}))
        serving = sum(footprint.serving_peak_bytes(limit) for footprint, limit in limited)
        loading = sum(footprint.loading_peak_bytes for footprint, _ in limited)
        return Usage(
            kv_tokens=min((each.kv_tokens(limit) for each, limit in limited if each.token_bytes), default=0),
            peak_bytes=once + max(serving, loading) - shared,
        )

    def share_out(self, span: range) -> Plan:
        """`span` is cut among the nodes that name no blocks. What the weights leave is split among the caches."""
        placed = self._place(span)
        shares = [
            Share(
                device=str(process.footprint.device),
                max_memory=limit,
                blocks=(process.blocks.start, process.blocks.stop)
                if process.blocks and not self.order.local
                else None,
            )
            for process, limit in zip(placed, self._limits(placed), strict=True)
        ]
        nodes = len(shares) - len(self.order.workers)
        return Plan(
            revision=self.architecture.checkpoint.revision,
            num_blocks=self.architecture.num_blocks,
            nodes=tuple(shares[:nodes]),
            workers=tuple(shares[nodes:]),
        )

    def _limits(self, placed: list[_Placed]) -> list[int]:
        """Each process's --max-memory. The caches on a device get room for equally many tokens."""
        limits = []
        for process in placed:
            device, own = process.footprint.device, process.footprint
            neighbours = [other for other in placed if other.footprint.device == device]
            taken, usable = _taken(neighbours), self._usable(neighbours)
            require_memory(process.needed_bytes, process.taken_bytes, device)
            require_memory(taken, usable, device)
            sharing = [other.footprint for other in neighbours if not other.wish.max_memory]
            token_bytes = sum(each.token_bytes for each in sharing)
            draft_token_bytes = sum(each.draft.token_bytes for each in sharing if each.draft)
            draft_tokens = min(
                (usable - taken) // max(token_bytes + draft_token_bytes, 1),
                int(MAX_DRAFT_KV_TOKENS / kv_share(device)),
            )
            spare = (
                (usable - taken - draft_tokens * draft_token_bytes) * own.token_bytes // max(token_bytes, 1)
            )
            spare += draft_tokens * own.draft.token_bytes if own.draft else 0
            limits.append(process.wish.max_memory or process.needed_bytes + spare)
        return limits

    def _heaviest(self, count: int) -> range:
        """Stands for a span whose place is not yet known, since a model's blocks may differ in size."""
        placement = self._placement(Wish(), self._allowed(self.order.device)[0])
        return self.architecture.heaviest_span(count, placement.dtype, placement.quantize)

    def _fits(self, span: range) -> bool:
        placed = self._place(span, with_headroom=True)
        return all(process.needed_bytes <= process.taken_bytes for process in placed) and all(
            _taken(group) <= self._usable(group) for group in self._by_device(placed)
        )

    def _by_device(self, placed: list[_Placed]) -> list[list[_Placed]]:
        groups = ([each for each in placed if each.footprint.device == device] for device in self.free)
        return [group for group in groups if group]

    def _usable(self, neighbours: list[_Placed]) -> int:
        return self.order.max_memory or self.free[neighbours[0].footprint.device] - self._overhead(neighbours)

    def _overhead(self, neighbours: list[_Placed]) -> int:
        own = sum(process.footprint.overhead_bytes for process in neighbours)
        return own + self._machine_bytes(neighbours[0].footprint.device)

    def _machine_bytes(self, device: torch.device) -> int:
        # `plan` has no enrolment, and puts the workers beside the gateway.
        enrolment = self.order.enrolment
        return machine_bytes(device, gateway=not enrolment.gateway if enrolment else bool(self.order.workers))

    def _place(self, span: range, *, with_headroom: bool = False) -> list[_Placed]:
        """Puts each process, nodes first, on the device with the most room left."""
        order, model = self.order, self.architecture
        model.require_own_blocks()
        whole = range(model.num_blocks if order.local else 0)
        wanted = [(wish, blocks, False) for wish, blocks in self._cut(span) for _ in range(order.replicas)]
        wanted += [(wish, whole, True) for wish in order.workers]
        left = dict(self.free)
        placed = []
        for wish, blocks, worker in wanted:
            device = max(self._allowed(wish.device or order.device), key=left.__getitem__)
            placement = self._placement(wish, device)
            footprint = Footprint.measure(
                model, blocks, placement, order, worker=worker, draft=self.draft if worker else None
            )
            headroom = _headroom(model, blocks, placement) if with_headroom else 0
            placed.append(_Placed(wish, blocks, footprint, footprint.needed_bytes + headroom))
            left[device] -= placed[-1].taken_bytes + footprint.overhead_bytes
        return placed

    def _placement(self, wish: Wish, device: torch.device) -> Placement:
        order = self.order
        return Placement(
            device,
            choose_dtype(wish.dtype or order.dtype, device),
            quantize=wish.quantize or order.quantize,
            kv_dtype=wish.kv_dtype or order.kv_dtype,
        )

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


def _most(total: int, fits: Callable[[int], bool]) -> int:
    return bisect.bisect_left(range(1, total + 1), True, key=lambda count: not fits(count))


def _headroom(model: Architecture, blocks: range, placement: Placement) -> int:
    weight_bytes = model.block_bytes(blocks, placement.dtype, placement.quantize)
    return int(weight_bytes / WEIGHT_SHARE) - weight_bytes


def _taken(neighbours: list[_Placed]) -> int:
    footprints = [process.footprint for process in neighbours]
    return sum(process.taken_bytes for process in neighbours) - shared_bytes(footprints)
