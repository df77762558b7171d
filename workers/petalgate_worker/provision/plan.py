"""`petalgate plan`: whether a model fits on some machines, without its weights."""

import dataclasses
import functools
import shlex
from collections.abc import Iterator, Sequence

import torch

from petalgate_proto.launching import Order, PlanSettings, Wish
from petalgate_proto.partition import longest_context, partition
from petalgate_proto.process import StartupError
from petalgate_proto.values import format_size
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import choose_dtype, list_devices
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.sizing import Sizing

# A more exact form is preferred only if it leaves this context length.
_USEFUL_CONTEXT_TOKENS = 2048
_MIB = 2**20


class _Machine:
    """A machine that runs `order`, with the --max-memory that its processes leave of `memory`."""

    def __init__(self, whole: Sizing, order: Order, memory: int) -> None:
        self.memory = memory
        self._sizing = dataclasses.replace(whole, order=order)
        self.kv_tokens = functools.cache(self._kv_tokens)

    def sizing(self, span: range) -> Sizing:
        # In whole MiB, as the command gives it. 0 would mean no limit.
        limit = max((self.memory - self._sizing.overhead_bytes(span)) // _MIB * _MIB, 1)
        return dataclasses.replace(
            self._sizing, order=self._sizing.order.model_copy(update={"max_memory": limit})
        )

    def fits(self, span: range) -> bool:
        try:
            return self.sizing(span).usage(span).peak_bytes <= self.memory
        except StartupError:
            return False

    def _kv_tokens(self, span: range) -> int:
        return self.sizing(span).usage(span).kv_tokens if self.fits(span) else 0


class _Form:
    """The model in one type and quantisation, spread over the machines. `whole` has it all on the first."""

    def __init__(self, whole: Sizing, memory: Sequence[int]) -> None:
        order, model = whole.order, whole.architecture
        self.whole = whole
        self.options = f"--dtype {order.dtype} --quantize {order.quantize}"
        self.blocks = range(model.num_blocks)
        joining = order.model_copy(update={"workers": (), "nodes": (Wish(),)})
        others = {size: _Machine(whole, joining, size) for size in memory[1:]}
        self.machines = [_Machine(whole, order, memory[0]), *(others[size] for size in memory[1:])]
        limit = min(model.window, order.max_context or model.window)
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


def forecast(settings: PlanSettings) -> None:
    model = Architecture(open_source(settings.model, settings.revision))
    draft = Architecture(open_source(settings.draft_model)) if settings.draft_model else None
    # The machines in question may have GPUs where this one has none.
    device = (
        list_devices("auto", packed=model.packed)[0]
        if settings.device == "auto"
        else torch.device(settings.device)
    )
    forms = [
        _Form(Sizing(order, model, {device: settings.memory[0]}, draft), settings.memory)
        for order in _orders(settings, device, packed=model.packed or bool(draft and draft.packed))
    ]
    rows = [("options", "weights", "context")]
    for form in forms:
        context = f"{form.context:,}" if form.context else "does not fit"
        rows.append((form.options, format_size(form.whole.weight_bytes(form.blocks)), context))
    print(
        f"{settings.model} has {model.num_blocks} blocks and a context length of up to {model.window:,} tokens. "
        f"On {device.type}:\n"
    )
    _print_table(rows)
    best = max(forms, key=lambda form: min(form.context, _USEFUL_CONTEXT_TOKENS))
    if not best.context:
        raise StartupError(_shortage(forms[-1], settings))
    print(f"\nIt fits with {best.options}, which leaves a context of {best.context:,} tokens:\n")
    _print_table(
        [("memory", "weights", "KV cache", "overhead", "peak", "command"), *_machine_rows(best, settings)]
    )
    print("\nGive `up` this --model, and a --host. It then prints the rest of the `join` command.")


def _orders(settings: PlanSettings, device: torch.device, *, packed: bool) -> Iterator[Order]:
    """The first machine's options for each form, from the most exact to the smallest."""
    if settings.dtype != "auto":
        dtypes = [choose_dtype(settings.dtype, device)]
    elif device.type == "cuda":
        dtypes = [torch.bfloat16]
    else:
        dtypes = [torch.float32] if packed else [torch.float32, torch.bfloat16]
    if packed and settings.quantize not in (None, "none"):
        raise StartupError("--quantize is for unquantised safetensors files; leave it out")
    for quantize in [settings.quantize or "none"] if settings.quantize or packed else ["none", "int8", "nf4"]:
        for dtype in dtypes:
            yield Order.model_validate(
                settings.model_dump(include={"model", "kv_dtype", "max_context"})
                | {"dtype": str(dtype).removeprefix("torch."), "quantize": quantize}
                | {"workers": [Wish()] * settings.workers, "nodes": [Wish()] * settings.nodes}
            )


def _machine_rows(form: _Form, settings: PlanSettings) -> Iterator[tuple[str, ...]]:
    asked = settings.model_dump(include={"kv_dtype", "draft_model", "max_context"}, exclude_defaults=True)
    extras = "".join(f" --{key.replace('_', '-')} {shlex.quote(str(value))}" for key, value in asked.items())
    for index, (machine, span) in enumerate(zip(form.machines, form.spans(), strict=True)):
        if index and not span:
            yield format_size(machine.memory), "", "", "", "", "(not needed)"
            continue
        sizing = machine.sizing(span)
        usage = sizing.usage(span)
        blocks = f"{span.start}:{span.stop}" if span else "none"
        own = f"--blocks {blocks} --max-memory {(sizing.order.max_memory or 0) // _MIB}M"
        first = f"up --workers {settings.workers} --nodes {settings.nodes} {own} {form.options}{extras}"
        yield (
            format_size(machine.memory),
            format_size(sizing.weight_bytes(span)),
            f"{usage.kv_tokens:,} tokens",
            format_size(sizing.overhead_bytes(span)),
            f"{-(-usage.peak_bytes // _MIB):,} MiB",
            f"join {own}" if index else first,
        )


def _shortage(form: _Form, settings: PlanSettings) -> str:
    first, node = form.whole, form.whole.order.model_copy(update={"workers": (), "nodes": (Wish(),)})
    node_bytes = dataclasses.replace(first, order=node).overhead_bytes(range(1))
    return (
        f"it does not fit. With {form.options} its weights take {format_size(first.weight_bytes(form.blocks))}, "
        f"{format_size(first.weight_bytes(range(0)))} of that for {settings.workers} workers on the first machine. "
        f"The processes take {format_size(first.overhead_bytes(form.blocks))} more there and "
        f"{format_size(node_bytes)} on each other machine, and there is {format_size(sum(settings.memory))}"
    )


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  " + "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
