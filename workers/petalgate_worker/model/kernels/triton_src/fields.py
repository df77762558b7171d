"""Reads the fields of quantised blocks. `at` points to bytes, and each result has its shape."""

import triton
import triton.language as tl


@triton.jit
def byte(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int32)


@triton.jit
def signed_byte(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int8, bitcast=True).to(tl.int32)


@triton.jit
def uint16(at: tl.tensor) -> tl.tensor:
    return tl.load(at.to(tl.pointer_type(tl.uint16))).to(tl.int32)


@triton.jit
def word(at: tl.tensor) -> tl.tensor:
    """32 bits, at any even address."""
    return uint16(at) | uint16(at + 2) << 16


@triton.jit
def half(at: tl.tensor) -> tl.tensor:
    return tl.load(at.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def single(at: tl.tensor) -> tl.tensor:
    return tl.load(at.to(tl.pointer_type(tl.float32)))


@triton.jit
def centred(code: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """code - zero, as a float. The code becomes the mantissa of 2**23, since a GPU converts integers slowly."""
    return (code | 0x4B000000).to(tl.float32, bitcast=True) - (zero + 8388608.0)


@triton.jit
def nibbles(codes: tl.tensor, run: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """In Q4_0's order: each 16 bytes hold two runs, in their low and their high halves."""
    return byte(codes + run // 2 * 16 + lane) >> run % 2 * 4 & 15
