"""The recurrences by csrc/recurrent.c."""

import ctypes
import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from petalgate_worker.model.forward_context import Scan
from petalgate_worker.model.kernels.loader import address_of, load_checked
from petalgate_worker.model.kv_cache.allocation import StateSlots
from petalgate_worker.model.recurrent.torch_backend import RecurrentBackend
from petalgate_worker.model.rows import Row

# The values in the widest vector.
_LANES = 16


class _CStep(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("offsets", "slots", "saved")),
        ("rows", ctypes.c_int64),
    ]


class _CScan(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("queries", "keys", "values", "decays", "betas")),
        *((name, ctypes.c_int64) for name in ("query_stride", "key_stride", "value_stride", "heads")),
        *((name, ctypes.c_int64) for name in ("key_heads", "key_dim", "value_dim", "decay_dim", "normalize")),
        ("scale", ctypes.c_float),
    ]


class CpuRecurrentBackend(RecurrentBackend):
    """Shapes that do not fill whole vectors go to the torch form, which lays out a state in the same way."""

    def __init__(self, library: ctypes.CDLL, rows: Sequence[Row], slots: Sequence[StateSlots]) -> None:
        super().__init__(rows, slots)
        self._library = library
        offsets = [0, *itertools.accumulate(row.length for row in rows)]
        saved = [-1] * offsets[-1]
        for offset, row, own in zip(offsets, rows, slots, strict=False):
            for position, slot in own.saved.items():
                saved[offset + position - row.start - 1] = slot
        self._arrays = [(ctypes.c_int64 * len(a))(*a) for a in (offsets, [own.slot for own in slots], saved)]
        self._step = _CStep(*map(ctypes.addressof, self._arrays), len(rows))

    def convolve(
        self, states: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool
    ) -> Tensor:
        channels, width = weight.shape
        if channels % _LANES:
            return super().convolve(states, x, weight, bias, silu=silu)
        inputs, weights = _dense_rows(x), weight.T.float().contiguous()
        bias = None if bias is None else bias.float()
        result = inputs.new_empty(inputs.shape)
        self._library.convolve(
            *(ctypes.addressof(self._step), states.data_ptr(), states.stride(0)),
            *(inputs.data_ptr(), inputs.stride(0), weights.data_ptr(), address_of(bias)),
            *(result.data_ptr(), channels, width, silu),
        )
        return result.to(x.dtype)

    def scan(self, states: Tensor, scan: Scan) -> Tensor:
        (_, key_heads, key_dim), (_, heads, value_dim) = scan.keys.shape, scan.values.shape
        if key_dim % 8 or value_dim % _LANES:
            return super().scan(states, scan)
        inputs = [_dense_rows(each.flatten(1)) for each in (scan.queries, scan.keys, scan.values)]
        gates = [None if each is None else each.float().contiguous() for each in (scan.decays, scan.betas)]
        described = _CScan(
            *map(address_of, (*inputs, *gates)),
            *(each.stride(0) for each in inputs),
            *(heads, key_heads, key_dim, value_dim, scan.decays.shape[2], scan.normalize, scan.scale),
        )
        result = inputs[0].new_empty(scan.values.shape)
        step, arguments = ctypes.addressof(self._step), ctypes.addressof(described)
        self._library.scan(step, states.data_ptr(), states.stride(0), arguments, result.data_ptr())
        return result


def _dense_rows(matrix: Tensor) -> Tensor:
    matrix = matrix.float()
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


@functools.cache
def checked_library() -> ctypes.CDLL | None:
    return load_checked("recurrent", "recurrent layers", random_case, 1e-4)


def random_case(library: ctypes.CDLL) -> tuple[Tensor, Tensor]:
    """Two sequences through a convolution and each kind of scan: the results and states of the kernel and of torch."""
    generator = torch.Generator().manual_seed(0)
    rand = functools.partial(torch.rand, generator=generator, dtype=torch.float32)
    rows, slots = [Row(0, 4, 9, 9), Row(1, 0, 2, 2)], [StateSlots(2, {7: 0}), StateSlots(1, {})]
    vectors = rand(11, 2, 8) - 0.5, rand(11, 2, 8) - 0.5, rand(11, 4, 80) - 0.5
    scans = Scan(*vectors, rand(11, 4, 1)), Scan(*vectors, rand(11, 4, 8), rand(11, 4), True, 0.7)
    x, weight, bias, initial = rand(11, 272) - 0.5, rand(272, 4), rand(272), rand(3, 3, 4 * 8 * 80)

    def run(backend: RecurrentBackend) -> Tensor:
        states = initial.clone()
        results = [backend.scan(states[i], scan) for i, scan in enumerate(scans)]
        results.append(backend.convolve(states[2, :, : 3 * 272], x, weight, bias, silu=True))
        return torch.cat([each.flatten() for each in (*results, states)])

    return run(CpuRecurrentBackend(library, rows, slots)), run(RecurrentBackend(rows, slots))
