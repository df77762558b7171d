"""Norms and gates. Each computes in float32, whatever the type of its tensors."""

import triton
import triton.language as tl


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """The interpreter has no libdevice. Near 0 the series is used, where the quotient would lose its digits."""
    square = x * x
    series = x * (1 - square * (1 / 3 - square * (2 / 15)))
    return tl.where(square < 0.01, series, 1 - 2 / (tl.exp(2 * tl.minimum(x, 20.0)) + 1))


@triton.jit(do_not_specialize=["rows"])
def rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS).to(tl.int64)[:, None]
    column = tl.arange(0, TILE)[None, :]
    inside = (row < rows) & (column < SIZE)
    values = tl.load(x + row * SIZE + column, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1) / SIZE + epsilon)[:, None]
    result = values * scale * tl.load(weight + column, column < SIZE, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + column, result.to(out.dtype.element_ty), inside)


@triton.jit
def gate(
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """From rows of [gate, up] to the `count` values of activation(gate) * up. The activation is SiLU or tanh GELU."""
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    at = x + index // WIDTH * WIDTH + index
    gates = tl.load(at, index < count, 0.0).to(tl.float32)
    inner = 1.5957691216057308 * gates * (1 + 0.044715 * gates * gates) if GELU else gates
    result = gates * tl.sigmoid(inner) * tl.load(at + WIDTH, index < count, 0.0).to(tl.float32)
    tl.store(out + index, result.to(out.dtype.element_ty), index < count)
