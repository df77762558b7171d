"""`petalgate plan`: whether a model fits on some machines, from its config alone."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from petalgate_proto.launching import PlanSettings
from petalgate_proto.process import StartupError
from petalgate_proto.settings import ModelSettings
from petalgate_proto.values import format_size
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import choose_dtype, kv_budget_bytes, list_devices
from petalgate_worker.model.kv_cache.manager import PAGE_TOKENS
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.sizing import WEIGHT_SHARE


class _Holding(NamedTuple):
    blocks: range
    weight_bytes: int
    kv_tokens: int


class _Form:
    """The model in one type and quantisation, spread over the machines."""

    def __init__(
        self,
        settings: PlanSettings,
        model: Architecture,
        device: torch.device,
        dtype: torch.dtype,
        quantize: str,
    ) -> None:
        self.options = f"--dtype {str(dtype).removeprefix('torch.')} --quantize {quantize}"
        self.ends_bytes = settings.workers * model.ends_bytes(dtype)
        sizes = [
            model.block_bytes(range(index, index + 1), dtype, quantize) for index in range(model.num_blocks)
        ]
        self.weight_bytes = sum(sizes) + self.ends_bytes
        self.needed_bytes = int(sum(sizes) / WEIGHT_SHARE) + self.ends_bytes
        self._device, self._sizes = device, sizes
        self._token_bytes = functools.partial(model.kv_bytes_per_token, dtype=dtype)
        self._rooms = [settings.memory[0] - self.ends_bytes, *settings.memory[1:]]
        self.holdings = self._spread()
        self.context = min((min(h.kv_tokens, model.window) for h in self.holdings if h.blocks), default=0)

    def _spread(self) -> list[_Holding]:
        """Gives each block to the machine that then has most memory per block. Empty if they do not fit."""
        counts = [0] * len(self._rooms)
        for _ in self._sizes:
            counts[max(range(len(counts)), key=lambda index: self._rooms[index] / (counts[index] + 1))] += 1
        spans = [range(*pair) for pair in itertools.pairwise(itertools.accumulate(counts, initial=0))]
        holdings = []
        for span, room in zip(spans, self._rooms, strict=True):
            weights = sum(self._sizes[span.start : span.stop])
            if weights > room * WEIGHT_SHARE:
                return []
            holdings.append(_Holding(span, weights, self._kv_tokens(span, weights, room) if span else 0))
        return holdings

    def _kv_tokens(self, span: range, weight_bytes: int, room: int) -> int:
        budget = kv_budget_bytes(ModelSettings(max_memory=room), self._device, weight_bytes)
        return budget // (PAGE_TOKENS * self._token_bytes(len(span))) * PAGE_TOKENS


def forecast(settings: PlanSettings) -> None:
    model = Architecture(open_source(settings.model, settings.revision))
    # The machines in question may have GPUs where this one has none.
    device = list_devices("auto")[0] if settings.device == "auto" else torch.device(settings.device)
    forms = [_Form(settings, model, device, *choice) for choice in _choices(settings, device)]
    print(
        f"{settings.model} has {model.num_blocks} blocks and a window of {model.window:,} tokens. On {device.type}:\n"
    )
    _print_table(
        [("options", "weights", "context")]
        + [
            (
                form.options,
                format_size(form.weight_bytes),
                f"{form.context:,}" if form.context else "does not fit",
            )
            for form in forms
        ]
    )
    best = next((form for form in forms if form.context), None)
    if best is None:
        smallest = forms[-1]
        raise StartupError(
            f"it does not fit. With {smallest.options} it needs {format_size(smallest.needed_bytes)} in whole blocks, "
            f"{format_size(smallest.ends_bytes)} of that for {settings.workers} workers on the first machine, and "
            f"there is {format_size(sum(settings.memory))}"
        )
    print(f"\nIt fits with {best.options}, which leaves a context of {best.context:,} tokens:\n")
    rows = [("memory", "weights", "KV cache", "command")]
    for index, (memory, holding) in enumerate(zip(settings.memory, best.holdings, strict=True)):
        span = f"{holding.blocks.start}:{holding.blocks.stop}" if holding.blocks else "none"
        first = f"up --workers {settings.workers} --nodes 1 --blocks {span} {best.options}"
        rows.append(
            (
                format_size(memory),
                format_size(holding.weight_bytes + (0 if index else best.ends_bytes)),
                f"{holding.kv_tokens:,} tokens",
                first if not index else f"join --blocks {span}" if holding.blocks else "(not needed)",
            )
        )
    _print_table(rows)
    print("\nGive `up` this --model, and a --host. It then prints the rest of the `join` command.")


def _choices(settings: PlanSettings, device: torch.device) -> Iterator[tuple[torch.dtype, str]]:
    """From the most exact to the smallest."""
    if settings.dtype != "auto":
        dtypes = [choose_dtype(settings.dtype, device)]
    else:
        dtypes = [torch.bfloat16] if device.type == "cuda" else [torch.float32, torch.bfloat16]
    for quantize in [settings.quantize] if settings.quantize else ["none", "int8", "nf4"]:
        for dtype in dtypes:
            yield dtype, quantize


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  " + "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
