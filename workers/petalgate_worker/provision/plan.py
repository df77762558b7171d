"""`petalgate plan`: whether a model fits on some machines, without its weights."""

import dataclasses
import functools
import json
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from petalgate_common.cluster.partition import longest_context, partition
from petalgate_common.config.launch_settings import PlanSettings
from petalgate_common.config.loading import flag
from petalgate_common.config.provision_messages import PrepareRequest, ResourceRequest
from petalgate_common.config.values import format_size
from petalgate_common.errors import StartupError
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import choose_dtype, list_devices
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.provision.sizing import MemoryPlanner

# A more exact type is preferred only if it leaves this context length.
_USEFUL_CONTEXT_TOKENS = 2048
_MIB = 2**20


def _changed(planner: MemoryPlanner, **options: object) -> MemoryPlanner:
    return dataclasses.replace(planner, request=planner.request.model_copy(update=options))


class _Machine:
    """A machine with the --max-memory that its processes leave of `memory`."""

    def __init__(self, planner: MemoryPlanner, memory: int) -> None:
        self._planner, self.memory = planner, memory
        self.kv_tokens = functools.cache(self._kv_tokens)

    def planner(self, span: range) -> MemoryPlanner:
        # In whole MiB, as the command gives it. 0 would mean no limit.
        limit = max((self.memory - self._planner.overhead_bytes(span)) // _MIB * _MIB, 1)
        return _changed(self._planner, max_memory=limit)

    def fits(self, span: range) -> bool:
        try:
            return self.planner(span).usage(span).peak_bytes <= self.memory
        except StartupError:
            return False

    def _kv_tokens(self, span: range) -> int:
        return self.planner(span).usage(span).kv_tokens if self.fits(span) else 0


class _MachinePart(NamedTuple):
    memory_bytes: int
    weight_bytes: int = 0
    kv_tokens: int = 0
    overhead_bytes: int = 0
    peak_bytes: int = 0
    # None for a machine that is not needed.
    command: str | None = None

    def cells(self) -> tuple[str, ...]:
        if not self.command:
            return format_size(self.memory_bytes), "", "", "", "", "(not needed)"
        return (
            format_size(self.memory_bytes),
            format_size(self.weight_bytes),
            f"{self.kv_tokens:,} tokens",
            format_size(self.overhead_bytes),
            f"{-(-self.peak_bytes // _MIB):,} MiB",
            self.command,
        )


class _Candidate:
    """The model in one type and quantisation, spread over the machines. `whole` has it all on the first."""

    def __init__(self, whole: MemoryPlanner, memory: Sequence[int]) -> None:
        request, model = whole.request, whole.architecture
        self.whole = whole
        self.options = f"--dtype {request.dtype} --quantize {request.quantize}"
        self.blocks = range(model.num_blocks)
        self.joining = _changed(whole, workers=(), nodes=(ResourceRequest(),))
        others = {size: _Machine(self.joining, size) for size in memory[1:]}
        self.machines = [_Machine(whole, memory[0]), *(others[size] for size in memory[1:])]
        limit = min(model.context_length, request.max_context or model.context_length)
        rooms = [machine.kv_tokens for machine in self.machines]
        self.context = longest_context(self.blocks, rooms, limit) if self.machines[0].fits(range(0)) else 0

    def spans(self) -> list[range]:
        """Each machine adds a hop, so those that the context length does not need get no blocks, smallest first."""
        used = {index: machine.kv_tokens for index, machine in enumerate(self.machines)}
        for index in sorted(used, key=lambda index: (self.machines[index].memory, -index)):
            if partition(self.blocks, [used[other] for other in used if other != index], self.context):
                del used[index]
        # Room beyond the context length serves more sequences at once.
        rooms = list(used.values())
        tokens = longest_context(self.blocks, rooms, max(machine.memory for machine in self.machines))
        spans = dict(zip(used, partition(self.blocks, rooms, tokens) or (), strict=True))
        return [spans.get(index, range(0)) for index in range(len(self.machines))]


def print_plan(settings: PlanSettings) -> None:
    model = Architecture(open_source(settings.model, settings.revision))
    draft = Architecture(open_source(settings.draft_model)) if settings.draft_model else None
    # The machines in question may have GPUs where this one has none.
    name = settings.device
    device = list_devices(name, packed=model.packed)[0] if name == "auto" else torch.device(name)
    candidates = [
        _Candidate(MemoryPlanner(request, model, {device: settings.memory[0]}, draft), settings.memory)
        for request in _requests(settings, device, packed=model.packed or bool(draft and draft.packed))
    ]
    best = max(candidates, key=lambda candidate: min(candidate.context, _USEFUL_CONTEXT_TOKENS))
    if settings.json:
        print(json.dumps(_as_json(candidates, best, settings, device), indent=2))
    else:
        _print_candidates(candidates, settings, device)
    if not best.context:
        raise StartupError(_shortage(candidates[-1], settings))
    if not settings.json:
        print(f"\nIt fits with {best.options}, which leaves a context of {best.context:,} tokens:\n")
        heading = "memory", "weights", "KV cache", "overhead", "peak", "command"
        _print_table([heading, *(part.cells() for part in _machine_parts(best, settings))])
        print("\nGive `up` this --model, and a --host. It then prints the rest of the `join` command.")


def _as_json(
    candidates: Sequence[_Candidate], best: _Candidate, settings: PlanSettings, device: torch.device
) -> dict[str, object]:
    def describe(candidate: _Candidate) -> dict[str, object]:
        weight_bytes = candidate.whole.weight_bytes(candidate.blocks)
        return {
            "options": candidate.options,
            "weight_bytes": weight_bytes,
            "context_length": candidate.context,
        }

    return {
        "model": settings.model,
        "num_blocks": len(best.blocks),
        "device": device.type,
        "candidates": [describe(candidate) for candidate in candidates],
        "best": describe(best) if best.context else None,
        "machines": [part._asdict() for part in _machine_parts(best, settings)] if best.context else [],
    }


def _print_candidates(candidates: Sequence[_Candidate], settings: PlanSettings, device: torch.device) -> None:
    model = candidates[0].whole.architecture
    rows = [("options", "weights", "context")]
    for candidate in candidates:
        context = f"{candidate.context:,}" if candidate.context else "does not fit"
        rows.append((candidate.options, format_size(candidate.whole.weight_bytes(candidate.blocks)), context))
    print(
        f"{settings.model} has {model.num_blocks} blocks and a context length of up to "
        f"{model.context_length:,} tokens. On {device.type}:\n"
    )
    _print_table(rows)


def _requests(settings: PlanSettings, device: torch.device, *, packed: bool) -> Iterator[PrepareRequest]:
    """The first machine's options for each candidate, from the most exact to the smallest."""
    if settings.dtype != "auto":
        dtypes = [choose_dtype(settings.dtype, device)]
    elif device.type == "cuda":
        dtypes = [torch.bfloat16]
    else:
        dtypes = [torch.float32] if packed else [torch.float32, torch.bfloat16]
    if packed and settings.quantize not in (None, "none"):
        raise StartupError("--quantize is for unquantised safetensors files; leave it out")
    options = settings.model_dump(include={"model", "kv_dtype", "max_context"})
    options |= {role: [ResourceRequest()] * getattr(settings, role) for role in ("workers", "nodes")}
    for quantize in [settings.quantize or "none"] if settings.quantize or packed else ["none", "int8", "nf4"]:
        for name in (str(dtype).removeprefix("torch.") for dtype in dtypes):
            yield PrepareRequest.model_validate(options | {"dtype": name, "quantize": quantize})


def _machine_parts(candidate: _Candidate, settings: PlanSettings) -> Iterator[_MachinePart]:
    asked = settings.model_dump(include={"kv_dtype", "draft_model", "max_context"}, exclude_defaults=True)
    extras = "".join(f" {flag(key)} {shlex.quote(str(value))}" for key, value in asked.items())
    for index, (machine, span) in enumerate(zip(candidate.machines, candidate.spans(), strict=True)):
        if index and not span:
            yield _MachinePart(machine.memory)
            continue
        planner = machine.planner(span)
        usage = planner.usage(span)
        blocks = f"{span.start}:{span.stop}" if span else "none"
        own = f"--blocks {blocks} --max-memory {(planner.request.max_memory or 0) // _MIB}M"
        first = f"up --workers {settings.workers} --nodes {settings.nodes} {own} {candidate.options}{extras}"
        yield _MachinePart(
            machine.memory,
            planner.weight_bytes(span),
            usage.kv_tokens,
            planner.overhead_bytes(span),
            usage.peak_bytes,
            f"join {own}" if index else first,
        )


def _shortage(candidate: _Candidate, settings: PlanSettings) -> str:
    first, blocks = candidate.whole, candidate.blocks
    node_bytes = candidate.joining.overhead_bytes(range(1))
    return (
        f"it does not fit. With {candidate.options} its weights take {format_size(first.weight_bytes(blocks))}, "
        f"{format_size(first.weight_bytes(range(0)))} of that for {settings.workers} workers on the first machine. "
        f"The processes take {format_size(first.overhead_bytes(blocks))} more there and "
        f"{format_size(node_bytes)} on each other machine, and there is {format_size(sum(settings.memory))}"
    )


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  " + "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
