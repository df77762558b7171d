"""The IQ1, IQ2 and IQ3 formats, whose codes are indexes into a grid of 4 or 8 values. See `unpack.py`."""

import triton
import triton.language as tl

from petalgate_worker.model.kernels.triton_src.fields import byte, centred, half, uint16, word


@triton.jit
def grid_weights(
    block: tl.tensor, run: tl.tensor, lane: tl.tensor, table: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    # A weight's 32 columns, its 8 columns, and its place among those 8.
    group, octet, place = run // 2, run * 2 + lane // 8, lane % 8
    if FORMAT == "IQ1_S" or FORMAT == "IQ1_M":
        weights = _shifted_weights(block, run, octet, place, table, FORMAT == "IQ1_M")
    else:
        codes, quad = block + 2, run * 4 + lane // 4
        if FORMAT == "IQ2_XXS":
            rest = word(codes + group * 8 + 4)
            entry = byte(codes + group * 8 + octet % 4) * 8 + place
            signs, scale, unit = _with_parity(rest >> octet % 4 * 7), rest >> 28, 0.125
        elif FORMAT == "IQ2_XS":
            code = uint16(codes + octet * 2)
            entry = (code & 511) * 8 + place
            signs, scale, unit = _with_parity(code >> 9), byte(codes + 64 + group) >> run % 2 * 4, 0.125
        elif FORMAT == "IQ2_S":
            high = byte(codes + 64 + group) >> octet % 4 * 2 & 3
            entry = (byte(codes + octet) | high << 8) * 8 + place
            signs, scale, unit = byte(codes + 32 + octet), byte(codes + 72 + group) >> run % 2 * 4, 0.125
        elif FORMAT == "IQ3_XXS":
            rest = word(codes + 64 + group * 4)
            entry = byte(codes + quad) * 4 + lane % 4
            signs, scale, unit = _with_parity(rest >> octet % 4 * 7), rest >> 28, 0.25
        else:
            tl.static_assert(FORMAT == "IQ3_S")
            high = byte(codes + 64 + group) >> quad % 8 & 1
            entry = (byte(codes + quad) | high << 8) * 4 + lane % 4
            signs, scale, unit = (
                byte(codes + 72 + octet),
                byte(codes + 104 + group // 2) >> group % 2 * 4,
                1.0,
            )
        sizes = centred(byte(table + entry), 0) * (half(block) * unit * (2 * (scale & 15) + 1))
        weights = tl.where((signs >> place & 1) == 1, -sizes, sizes)
    return weights


@triton.jit
def _with_parity(bits: tl.tensor) -> tl.tensor:
    """Seven signs, and an eighth that makes their number even."""
    signs = bits & 127
    odd = signs ^ signs >> 4
    odd ^= odd >> 2
    return signs | (odd ^ odd >> 1) << 7


@triton.jit
def _shifted_weights(
    block: tl.tensor, run: tl.tensor, octet: tl.tensor, place: tl.tensor, table: tl.tensor, M: tl.constexpr
) -> tl.tensor:
    """A value is -1, 0 or 1, and an eighth more or less. The table has 8 times the first part, plus 64."""
    if M:
        # The float16 is spread over the top nibbles of the scales.
        bits = uint16(block + 48) >> 12
        for index in tl.static_range(1, 4):
            bits |= uint16(block + 48 + 2 * index) >> 12 << 4 * index
        factor = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        rest = byte(block + 32 + run) >> octet % 2 * 4
        entry, less = byte(block + octet) | (rest & 7) << 8, rest >> 3 & 1
        scale = uint16(block + 48 + run // 4 * 2) >> run % 4 * 3 & 7
    else:
        factor, rest = half(block), uint16(block + 34 + run // 2 * 2)
        entry, less = byte(block + 2 + octet) | (rest >> octet % 4 * 3 & 7) << 8, rest >> 15
        scale = rest >> 12 & 7
    return centred(byte(table + entry * 8 + place), 63 + 2 * less) * (factor * 0.125 * (2 * scale + 1))
