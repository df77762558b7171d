"""How many blocks fit on a machine, and how its devices and their memory are divided among its processes."""

import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from petalgate_common.config.provision_messages import (
    Allocation,
    DeviceMemory,
    MachinePlan,
    PrepareRequest,
    ResourceRequest,
)
from petalgate_common.config.settings import ModelSettings
from petalgate_common.errors import StartupError
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import KV_SHARE, Placement, choose_dtype, require_memory
from petalgate_worker.model.footprint import MAX_DRAFT_KV_TOKENS, Footprint, machine_bytes, shared_bytes

# Where the number of blocks is ours to choose, their weights take at most this share of their memory.
WEIGHT_SHARE = 0.7


class MemoryUsage(NamedTuple):
    """The memory of a machine's processes together."""

    # The fewest tokens that one of its spans has room for; 0 where it holds no blocks.
    kv_tokens: int
    peak_bytes: int


class _Placed(NamedTuple):
    """A process on its device."""

    resources: ResourceRequest
    blocks: range
    footprint: Footprint
    needed_bytes: int

    @property
    def taken_bytes(self) -> int:
        return self.resources.max_memory or self.needed_bytes


def most_blocks_within(limit: int, model: Architecture, placement: Placement, settings: ModelSettings) -> int:
    """For a node that is started alone."""

    def fits(count: int) -> bool:
        span = model.heaviest_span(count, placement.dtype, placement.quantize)
        footprint = Footprint.measure(model, span, placement, settings)
        return footprint.needed_bytes + _headroom(model, span, placement) <= limit

    return _most(model.num_blocks, fits)


def usable_bytes(request: PrepareRequest, device: torch.device, free_bytes: int, process_bytes: int) -> int:
    """What a model's weights and KV caches may take of a device, beside its processes and the other models."""
    budget, name = request.budget, str(device)
    if request.max_memory:
        left = request.max_memory - budget.taken_bytes.get(name, 0)
    else:
        left = min(free_bytes, budget.left_bytes.get(name, free_bytes)) - _machine_bytes(request, device)
        left -= process_bytes * (1 + budget.later_models)
    return min([int(left * budget.share), *filter(None, (budget.earlier_bytes, budget.limit_bytes))])


def _machine_bytes(request: PrepareRequest, device: torch.device) -> int:
    # Outside a cluster, and in `plan`, the gateway runs beside the workers.
    params = request.enrolment
    return machine_bytes(device, gateway=not params.gateway if params else bool(request.workers))


@dataclass(frozen=True)
class MemoryPlanner:
    """Places one machine's processes on its devices, and divides the memory among them. It does no I/O.

    `free` is each device's free bytes before any process starts. `prepare` and `plan` both ask this class.
    """

    request: PrepareRequest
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
        return min(kv_tokens, self.architecture.context_length, self.request.max_context or kv_tokens)

    def weight_bytes(self, span: range) -> int:
        footprints = [process.footprint for process in self._place(span)]
        return sum(each.all_weight_bytes for each in footprints) - shared_bytes(footprints)

    def model_bytes(self) -> int:
        """One copy of all the weights, wherever they are held."""
        model, placement = (
            self.architecture,
            self._placement(ResourceRequest(), next(iter(self.free), torch.device("cpu"))),
        )
        blocks = model.block_bytes(range(model.num_blocks), placement.dtype, placement.quantize)
        return blocks + model.embedding_and_head_size(placement.dtype).total_bytes

    def overhead_bytes(self, span: range) -> int:
        """What --max-memory does not cover."""
        return sum(map(self._overhead, self._by_device(self._place(span))))

    def usable_bytes(self, span: range) -> int:
        """Of the devices that this span's processes would be on."""
        return sum(max(self._usable(group), 0) for group in self._by_device(self._place(span)))

    def usage(self, span: range) -> MemoryUsage:
        placed = self._place(span)
        limited = [(each.footprint, limit) for each, limit in zip(placed, self._limits(placed), strict=True)]
        shared = shared_bytes([footprint for footprint, _ in limited])
        once = sum(_machine_bytes(self.request, device) for device in {each.device for each, _ in limited})
        serving = sum(footprint.serving_peak_bytes(limit) for footprint, limit in limited)
        loading = sum(footprint.loading_peak_bytes for footprint, _ in limited)
        return MemoryUsage(
            kv_tokens=min((each.kv_tokens(limit) for each, limit in limited if each.token_bytes), default=0),
            peak_bytes=once + max(serving, loading) - shared,
        )

    def allocate(self, span: range) -> MachinePlan:
        """`span` is cut among the nodes that name no blocks. What the weights leave is split among the caches."""
        placed = self._place(span)
        allocations = []
        for (_, blocks, footprint, _), limit in zip(placed, self._limits(placed), strict=True):
            served = (blocks.start, blocks.stop) if blocks and not self.request.local else None
            allocations.append(Allocation(device=str(footprint.device), max_memory=limit, blocks=served))
        nodes = len(allocations) - len(self.request.workers)
        return MachinePlan(
            revision=self.architecture.checkpoint.revision,
            num_blocks=self.architecture.num_blocks,
            nodes=tuple(allocations[:nodes]),
            workers=tuple(allocations[nodes:]),
            weight_bytes=self.model_bytes(),
            memory={
                str(group[0].footprint.device): self._device_memory(group)
                for group in self._by_device(placed)
            },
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
            sharing = [other.footprint for other in neighbours if not other.resources.max_memory]
            token_bytes = sum(each.token_bytes for each in sharing)
            draft_token_bytes = sum(each.draft.token_bytes for each in sharing if each.draft)
            left, draft_limit = usable - taken, int(MAX_DRAFT_KV_TOKENS / KV_SHARE[device.type])
            draft_tokens = min(left // max(token_bytes + draft_token_bytes, 1), draft_limit)
            spare = _cache_share(own, sharing, left - draft_tokens * draft_token_bytes)
            spare += draft_tokens * own.draft.token_bytes if own.draft else 0
            limits.append(process.resources.max_memory or process.needed_bytes + spare)
        return limits

    def _heaviest(self, count: int) -> range:
        """Stands for a span whose place is not yet known, since a model's blocks may differ in size."""
        placement = self._placement(ResourceRequest(), self._allowed(self.request.device)[0])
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
        device = neighbours[0].footprint.device
        return usable_bytes(self.request, device, self.free[device], _process_bytes(neighbours))

    def _overhead(self, neighbours: list[_Placed]) -> int:
        return _process_bytes(neighbours) + _machine_bytes(self.request, neighbours[0].footprint.device)

    def _device_memory(self, neighbours: list[_Placed]) -> DeviceMemory:
        limited = zip(neighbours, self._limits(neighbours), strict=True)
        footprints = [process.footprint for process in neighbours]
        full = sum(process.footprint.full_bytes(limit) for process, limit in limited)
        return DeviceMemory(
            free_bytes=self.free[footprints[0].device],
            usable_bytes=self._usable(neighbours),
            taken_bytes=full - shared_bytes(footprints),
            overhead_bytes=_process_bytes(neighbours),
        )

    def _place(self, span: range, *, with_headroom: bool = False) -> list[_Placed]:
        """Puts each process, nodes first, on a card of its own or else on the device with the most room left."""
        request, model = self.request, self.architecture
        for each in filter(None, (model, self.draft)):
            each.require_own_blocks()
        whole = range(model.num_blocks if request.local else 0)
        wanted = [
            (asked, blocks, False) for asked, blocks in self._cut(span) for _ in range(request.replicas)
        ]
        wanted += [(asked, whole, True) for asked in request.workers]
        left = dict(self.free)
        placed = []
        own_cards = iter(self._own_cards(len(wanted) - len(request.workers)))
        for asked, blocks, worker in wanted:
            allowed = self._allowed(asked.device or request.device)
            device = next(own_cards, None) or max(allowed, key=left.__getitem__)
            placement = self._placement(asked, device)
            footprint = Footprint.measure(
                model, blocks, placement, request, worker=worker, draft=self.draft if worker else None
            )
            headroom = _headroom(model, blocks, placement) if with_headroom else 0
            placed.append(_Placed(asked, blocks, footprint, footprint.needed_bytes + headroom))
            left[device] -= placed[-1].taken_bytes + footprint.overhead_bytes
        return placed

    def _placement(self, asked: ResourceRequest, device: torch.device) -> Placement:
        request = self.request
        return Placement(
            device,
            choose_dtype(asked.dtype or request.dtype, device, self.architecture.config.model_type),
            quantize=asked.quantize or request.quantize,
            kv_dtype=asked.kv_dtype or request.kv_dtype,
        )

    def _cut(self, span: range) -> list[tuple[ResourceRequest, range]]:
        request, total = self.request, self.architecture.num_blocks
        named = [(asked, range(*asked.blocks)) for asked in request.nodes if asked.blocks]
        if max([span.stop, *(blocks.stop for _, blocks in named)]) > total:
            raise StartupError(f"{request.model} has {total} blocks, 0:{total}; ask for some of those")
        if len(request.nodes) > total and not request.enrolment:
            raise StartupError(f"{request.model} has {total} blocks, so --nodes can be {total} at most")
        count = min(len(request.nodes), len(span))
        if named or not count:
            return named
        sizes = [self.free[card] for card in self._own_cards(count)] or [1] * count
        cuts = [span.start]
        for index in range(1, count + 1):
            share = span.start + len(span) * sum(sizes[:index]) // sum(sizes)
            cuts.append(min(max(share, cuts[-1] + 1), span.stop - count + index))
        return list(zip(request.nodes, map(range, cuts, cuts[1:]), strict=False))

    def _own_cards(self, nodes: int) -> list[torch.device]:
        """Where there is a node for each card: the cards, largest first. Their spans go by their free memory."""
        request, cards = self.request, self._allowed(self.request.device)
        alike = request.replicas == 1 and not any(asked.blocks or asked.device for asked in request.nodes)
        return sorted(cards, key=self.free.__getitem__, reverse=True) if alike and nodes == len(cards) else []

    def _allowed(self, name: str) -> list[torch.device]:
        wanted = "cuda" if name == "auto" else name
        return [device for device in self.free if wanted in (device.type, str(device))] or list(self.free)


def _most(total: int, fits: Callable[[int], bool]) -> int:
    return bisect.bisect_left(range(1, total + 1), True, key=lambda count: not fits(count))


def _cache_share(own: Footprint, sharing: list[Footprint], spare_bytes: int) -> int:
    """In proportion to what the longest sequence that fits needs, since windows and states do not grow with it."""
    caches = [each.cache for each in sharing if each.token_bytes]
    if not own.token_bytes or not caches:
        return 0

    def needed(tokens: int) -> int:
        return sum(cache.bytes_for(tokens) for cache in caches)

    budget = spare_bytes * KV_SHARE[own.device.type]
    longest = max(_most(own.cache.context_length, lambda tokens: needed(tokens) <= budget), 1)
    return spare_bytes * own.cache.bytes_for(longest) // needed(longest)


def _headroom(model: Architecture, blocks: range, placement: Placement) -> int:
    weight_bytes = model.block_bytes(blocks, placement.dtype, placement.quantize)
    return int(weight_bytes / WEIGHT_SHARE) - weight_bytes


def _process_bytes(neighbours: list[_Placed]) -> int:
    return sum(process.footprint.overhead_bytes for process in neighbours)


def _taken(neighbours: list[_Placed]) -> int:
    footprints = [process.footprint for process in neighbours]
    return sum(process.taken_bytes for process in neighbours) - shared_bytes(footprints)
