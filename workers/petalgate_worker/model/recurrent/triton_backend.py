"""The recurrences on a GPU: by triton_src/recurrent.py, and for long rows by fla's chunked kernels.

fla's kernels neither update a pool of states in place nor stop after any token, as decoding and drafts need.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from petalgate_worker.model.forward_context import Scan
from petalgate_worker.model.gpu.transfer import to_device
from petalgate_worker.model.kernels.checks import KERNELS, TOLERANCES, KernelName
from petalgate_worker.model.kernels.gpu_elementwise import power_of_two
from petalgate_worker.model.kv_cache.allocation import StateSlots
from petalgate_worker.model.recurrent.torch_backend import RecurrentBackend
from petalgate_worker.model.rows import Row

# From this length on, a row is worth fla's several launches.
_CHUNKED_FROM_TOKENS = 128

_Pairs = Iterator[tuple[Tensor, Tensor]]


class TritonRecurrentBackend(RecurrentBackend):
    """A call whose kernel is left out goes to the torch form, which lays out a state in the same way."""

    def __init__(
        self, rows: Sequence[Row], slots: Sequence[StateSlots], state_rows: Tensor, saved: Tensor
    ) -> None:
        super().__init__(rows, slots)
        self._state_rows, self._saved = state_rows, saved

    def convolve(
        self, states: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool
    ) -> Tensor:
        like = _types(x[0], weight, bias)
        cases = functools.partial(convolution_cases, x.device, like, silu)
        name = KernelName("recurrent", "convolution")
        if KERNELS.passes(name, x.device, (like, silu), cases, TOLERANCES[x.dtype]):
            return self.convolve_unchecked(states, x, weight, bias, silu=silu)
        self._require_rows()
        return super().convolve(states, x, weight, bias, silu=silu)

    def scan(self, states: Tensor, scan: Scan) -> Tensor:
        device, like = states.device, _types(*(None if each is None else each[0] for each in scan[:5]))
        variant, long = (like, scan.normalize), any(row.length >= _CHUNKED_FROM_TOKENS for row in self._rows)
        cases = functools.partial(scan_cases, device, like, scan.normalize)
        if not KERNELS.passes(
            KernelName("recurrent", "scan"), device, variant, cases, TOLERANCES[torch.float32]
        ):
            self._require_rows()
            return super().scan(states, scan)
        # fla computes in the type of the keys, and takes one decay for a head.
        long &= scan.keys.itemsize == 2 and scan.decays.shape[2] == 1
        cases, tolerance = functools.partial(cases, chunked=True), TOLERANCES[torch.bfloat16]
        chunked = long and KERNELS.passes(KernelName("fla"), device, variant, cases, tolerance)
        return self.scan_unchecked(states, scan, chunked=chunked)

    def convolve_unchecked(
        self, states: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool
    ) -> Tensor:
        from petalgate_worker.model.kernels.triton_src import recurrent as kernels

        (channels, width), result, tile = weight.shape, x.new_zeros(x.shape), 64
        kernels.convolve[len(self._state_rows), -(-channels // tile)](
            *(x.contiguous(), weight.contiguous(), bias, states, self._state_rows, self._saved, result),
            *(
                states.stride(0),
                channels,
                width,
                silu,
                max(power_of_two(width), 8),
                power_of_two(width),
                tile,
            ),
        )
        return result

    def scan_unchecked(self, states: Tensor, scan: Scan, *, chunked: bool = False) -> Tensor:
        from petalgate_worker.model.kernels.triton_src import recurrent as kernels

        (_, key_heads, key_dim), (_, heads, value_dim) = scan.keys.shape, scan.values.shape
        result, tile = states.new_zeros(scan.values.shape), min(power_of_two(value_dim), 32)
        rows = self._short_rows if chunked else self._state_rows
        kernels.scan[len(rows), heads, -(-value_dim // tile)](
            *(None if each is None else each.contiguous() for each in scan[:5]),
            *(states, rows, self._saved, result, states.stride(0), float(scan.scale)),
            *(heads, key_heads, key_dim, value_dim, scan.decays.shape[2], scan.normalize),
            *(power_of_two(key_dim), tile),
        )
        offsets = itertools.accumulate((row.length for row in self._rows), initial=0)
        for row, slots, offset in zip(self._rows, self._slots, offsets, strict=False) if chunked else ():
            if row.length >= _CHUNKED_FROM_TOKENS:
                _scan_in_chunks(states, scan, result, row, slots, offset)
        return result

    @functools.cached_property
    def _short_rows(self) -> Tensor:
        """The rows that fla takes have a length of 0 here."""
        return self._state_rows * (self._state_rows[:, 1:2] < _CHUNKED_FROM_TOKENS)

    def _require_rows(self) -> None:
        if not self._rows:
            raise NotImplementedError("a graph needs the recurrent kernels")


def _scan_in_chunks(
    states: Tensor, scan: Scan, result: Tensor, row: Row, slots: StateSlots, offset: int
) -> None:
    """One call of fla up to each position whose state is kept."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    _, heads, value_dim = scan.values.shape
    state, start = states[slots.slot].view(1, heads, -1, value_dim).clone(), offset
    for position, slot in sorted((*slots.saved.items(), (row.start + row.length, slots.slot))):
        own = slice(start, start := offset + position - row.start)
        queries, keys = (each[own] for each in scan[:2])
        if scan.normalize:
            queries, keys = (
                torch.nn.functional.normalize(each.float(), dim=2, eps=1e-3) for each in (queries, keys)
            )
        vectors = [
            each.repeat_interleave(heads // each.shape[1], 1) for each in (queries, keys, scan.values[own])
        ]
        # A decay that has rounded to 0 has no logarithm.
        inputs = [
            *(each.to(scan.keys.dtype) for each in vectors),
            scan.decays[own, :, 0].float().log().clamp_(min=-80),
        ]
        kernel = chunk_simple_gla if scan.betas is None else chunk_gated_delta_rule
        inputs += [] if scan.betas is None else [scan.betas[own]]
        output, state = kernel(
            *(each[None] for each in inputs), scale=scan.scale, initial_state=state, output_final_state=True
        )
        result[own], states[slot] = output[0], state.flatten()


def _types(*tensors: Tensor | None) -> tuple[Any, ...]:
    return tuple(None if each is None else (each.dtype, tuple(each.shape)) for each in tensors)


def _both_backends(device: torch.device, length: int) -> tuple[TritonRecurrentBackend, RecurrentBackend]:
    """For two rows, of `length` tokens and of 2. The first has a snapshot after its third token."""
    rows, slots = [Row(0, 4, length, 1), Row(1, 0, 2, 1)], [StateSlots(2, {7: 0}), StateSlots(1, {})]
    state_rows = torch.tensor([[0, length, 2, 0], [length, 2, 1, 0]], dtype=torch.int32)
    saved = torch.tensor([-1, -1, 0, *[-1] * (length - 4), 2, -1, 1], dtype=torch.int32)
    fast = TritonRecurrentBackend(rows, slots, to_device(state_rows, device), to_device(saved, device))
    return fast, RecurrentBackend(rows, slots)


def convolution_cases(device: torch.device, like: tuple[Any, ...], silu: bool) -> _Pairs:
    randn, (fast, plain) = (
        functools.partial(torch.randn, generator=torch.Generator().manual_seed(0)),
        _both_backends(device, 19),
    )
    (dtype, (channels,)), (_, (_, width)), _ = like
    x = randn(21, channels).to(device, dtype)
    weight, bias = (each and randn(each[1]).to(device, each[0]) for each in like[1:])
    states = randn(3, (width - 1) * channels).to(device).repeat(2, 1, 1)
    found = fast.convolve_unchecked(states[0], x, weight, bias, silu=silu)
    yield found, plain.convolve(states[1], x, weight, bias, silu=silu)
    yield states[0], states[1]


def scan_cases(
    device: torch.device, like: tuple[Any, ...], normalize: bool, *, chunked: bool = False
) -> _Pairs:
    rand = functools.partial(torch.rand, generator=torch.Generator().manual_seed(0))
    length = _CHUNKED_FROM_TOKENS + 5 if chunked else 5
    fast, plain = _both_backends(device, length)
    # Keys are no longer than 1, and decays near 1, so that a state neither explodes nor forgets.
    spread = like[1][1][-1] ** -0.5
    ranges = (-1, 1), (-spread, spread), (-1, 1), (0.9, 1), (0, 1)
    tensors = [
        each and (low + (high - low) * rand(length + 2, *each[1])).to(device, each[0])
        for each, (low, high) in zip(like, ranges, strict=True)
    ]
    scan = Scan._make((*tensors, normalize, 0.7))
    states = (rand(3, scan.state_size) - 0.5).to(device).repeat(2, 1, 1)
    yield fast.scan_unchecked(states[0], scan, chunked=chunked), plain.scan(states[1], scan)
    yield states[0], states[1]
