"""Block formats, in which weights stay packed in memory. Each has a reference `decode` in torch or NumPy.

A row of a matrix is a run of blocks, and each block holds its own scales. GGUF files store rows so, and are
used in place. The formats of safetensors files are rearranged into such rows, without rounding their codes.
"""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch


@dataclass(frozen=True)
class BlockFormat:
    name: str
    block_size: int
    block_bytes: int
    # From uint8 [blocks, block_bytes] to float32 [blocks, block_size], on any device.
    decode: Callable[[torch.Tensor], torch.Tensor] = field(compare=False, repr=False)
    # The codebook that the CPU kernel needs, if any.
    table: torch.Tensor | None = field(default=None, compare=False, repr=False)

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes

    def dequantize(self, rows: torch.Tensor) -> torch.Tensor:
        """From uint8 [rows, row_bytes] to float32 [rows, columns]."""
        return self.decode(rows.reshape(-1, self.block_bytes)).reshape(len(rows), -1)


def _float_format(name: str, dtype: torch.dtype) -> BlockFormat:
    return BlockFormat(name, 1, dtype.itemsize, lambda blocks: blocks.view(dtype).float())


FLOAT_FORMATS = {
    torch.float32: _float_format("F32", torch.float32),
    torch.float16: _float_format("F16", torch.float16),
    torch.bfloat16: _float_format("BF16", torch.bfloat16),
}


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A matrix in a block format."""

    format: BlockFormat
    # uint8 [rows, row_bytes], contiguous. It may be a read-only mapping of a file.
    data: torch.Tensor
    # int32. Stored row i gives output row_order[i], as in GGUF's permuted Q and K.
    row_order: torch.Tensor | None = None
    # int32. Stored column j multiplies input column_order[j], as in GPTQ's activation order.
    column_order: torch.Tensor | None = None

    @classmethod
    def from_floats(cls, matrix: torch.Tensor) -> Self:
        return cls(FLOAT_FORMATS[matrix.dtype], matrix.contiguous().view(torch.uint8))

    @classmethod
    def from_buffer(cls, block_format: BlockFormat, buffer: memoryview, rows: int) -> Self:
        """Uses the buffer in place, and keeps it alive."""
        with warnings.catch_warnings(action="ignore"):
            # torch warns of a buffer that is read-only.
            return cls(block_format, torch.frombuffer(buffer, dtype=torch.uint8).view(rows, -1))

    @property
    def shape(self) -> tuple[int, int]:
        rows, row_bytes = self.data.shape
        return rows, row_bytes // self.format.block_bytes * self.format.block_size

    def to(self, device: torch.device) -> Self:
        rows, columns = (None if t is None else t.to(device) for t in (self.row_order, self.column_order))
        return replace(self, data=self.data.to(device), row_order=rows, column_order=columns)

    def dequantize(self) -> torch.Tensor:
        """The whole matrix in float32, as transformers would hold it."""
        matrix = self.format.dequantize(self.data)
        for dimension, order in enumerate((self.row_order, self.column_order)):
            if order is not None:
                matrix = matrix.index_select(dimension, order.argsort())
        return matrix


def _field(blocks: torch.Tensor, start: int, dtype: torch.dtype) -> torch.Tensor:
    """The number at byte `start` of each block, as a float32 column."""
    raw = blocks[:, start : start + dtype.itemsize]
    return raw.clone(memory_format=torch.contiguous_format).view(dtype).float()


def _split_bytes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """The codes in each byte, lowest bits first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
    return torch.flatten((codes[..., None] >> shifts) & (2**bits - 1), 1)


# The gguf package cannot dequantise these.
_NEWER_GGML_FORMATS = {
    41: BlockFormat(
        "Q1_0", 128, 18, lambda b: _field(b, 0, torch.float16) * (2.0 * _split_bytes(b[:, 2:], 1) - 1)
    ),
    42: BlockFormat(
        "Q2_0", 64, 18, lambda b: _field(b, 0, torch.float16) * (_split_bytes(b[:, 2:], 2) - 1.0)
    ),
}


@functools.cache
def ggml_formats() -> dict[int, BlockFormat]:
    """The types that a GGUF file's weights may have, by ggml's number."""
    import gguf

    def decode(kind: gguf.GGMLQuantizationType, blocks: torch.Tensor) -> torch.Tensor:
        # A scale that is not finite gives weights that are not, which a step then reports.
        with np.errstate(all="ignore"):
            return torch.from_numpy(gguf.dequantize(blocks.cpu().numpy(), kind)).to(blocks.device)

    def table(plain: Any) -> torch.Tensor | None:
        """In the form that kernels/csrc reads."""
        plain.init_grid()
        if plain.qtype.name.startswith("IQ4"):
            return (torch.tensor(gguf.quants.IQ4_NL.kvalues) + 128).to(torch.uint8)
        if plain.grid is None:
            return None
        grid = 8 * plain.grid + 64 if plain.qtype.name.startswith("IQ1") else plain.grid
        return torch.from_numpy(grid).byte()

    floats = {gguf.GGMLQuantizationType[each.name].value: each for each in FLOAT_FORMATS.values()}
    packaged = {
        kind.value: BlockFormat(
            kind.name, *gguf.GGML_QUANT_SIZES[kind], functools.partial(decode, kind), table(plain)
        )
        for kind, plain in gguf.quants._type_traits.items()
    }
    return packaged | floats | _NEWER_GGML_FORMATS


def ggml_format(name: str) -> BlockFormat:
    return {each.name: each for each in ggml_formats().values()}[name]


# In the formats below, a block is one group of the checkpoint's. 4-bit codes are stored as in Q4_0: in each
# run of 32, byte i has code i in its low half and code i + 16 in its high half.


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    """From uint8 [..., n] with values below 16 to uint8 [..., n / 2]. n is a multiple of 32."""
    low, high = codes.unflatten(-1, (-1, 2, 16)).unbind(-2)
    return torch.flatten(low | high << 4, -2)


def _unpack_nibbles(packed: torch.Tensor) -> torch.Tensor:
    runs = packed.unflatten(-1, (-1, 1, 16))
    return torch.cat((runs & 15, runs >> 4), -2).flatten(1)


def integer_groups(bits: int, group_size: int) -> BlockFormat:
    """INT4 or INT8: a float32 scale, then unsigned codes. A weight is scale * (code - zero point).

    The zero point takes the scale's lowest byte, which is 0 in any scale that was stored in 16 bits.
    """

    def decode(blocks: torch.Tensor) -> torch.Tensor:
        header = blocks[:, :4].clone(memory_format=torch.contiguous_format).view(torch.int32)
        codes = _unpack_nibbles(blocks[:, 4:]) if bits == 4 else blocks[:, 4:]
        return (header & ~255).view(torch.float32) * (codes - (header & 255))

    return BlockFormat(f"INT{bits}", group_size, 4 + group_size * bits // 8, decode)


def fp8_groups(group_size: int) -> BlockFormat:
    """A float32 scale, then E4M3 values."""

    def decode(blocks: torch.Tensor) -> torch.Tensor:
        return _field(blocks, 0, torch.float32) * blocks[:, 4:].view(torch.float8_e4m3fn).float()

    return BlockFormat("FP8", group_size, 4 + group_size, decode)


# The 16 values of NormalFloat (Dettmers et al., QLoRA).
NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
)


def nf4_groups(group_size: int) -> BlockFormat:
    """A float32 scale, then 4-bit indexes into `NF4_LEVELS`."""

    def decode(blocks: torch.Tensor) -> torch.Tensor:
        levels = torch.tensor(NF4_LEVELS, device=blocks.device)
        return _field(blocks, 0, torch.float32) * levels[_unpack_nibbles(blocks[:, 4:]).int()]

    return BlockFormat(
        "NF4", group_size, 4 + group_size // 2, decode, torch.tensor(NF4_LEVELS, dtype=torch.float32)
    )


def random_blocks(
    block_format: BlockFormat,
    count: int,
    generator: torch.Generator,
    peaks: tuple[float, float] = (1e-12, 1e12),
) -> torch.Tensor:
    """Random bytes, less the blocks whose largest weight lies outside `peaks`."""
    found = torch.empty(0, block_format.block_bytes, dtype=torch.uint8)
    while len(found) < count:
        blocks = torch.randint(
            256, (2 * count, block_format.block_bytes), generator=generator, dtype=torch.uint8
        )
        # E4M3's two NaNs would spoil nearly every long block.
        blocks.masked_fill_((blocks | 128) == 255, 0)
        largest = block_format.dequantize(blocks).abs().amax(1)
        found = torch.cat((found, blocks[(largest > peaks[0]) & (largest < peaks[1])]))
    return found[:count]
