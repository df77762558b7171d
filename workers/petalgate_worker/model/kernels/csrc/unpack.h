// Unpacks LANES rows of a matrix, as they are stored, into a tile with one row in each lane.
// model/block_formats.py has the reference decoder of each format.
#pragma once
#include "simd.h"

// The columns of a tile of integer codes, and of one of floats.
#define CODE_COLUMNS 256
#define FLOAT_COLUMNS 64
#define NIBBLES 0x0f0f0f0f

typedef struct {
  union {
    // Unsigned, four columns in each lane. Where 8 bits are too many for `dot_bytes`, [1] has the high nibbles.
    words codes[2][CODE_COLUMNS / 4];
    floats weights[FLOAT_COLUMNS];
  };
  // In a super-block of 256, a weight is d[0] * scale * code - dmin[0] * min, with an integer scale and min for
  // each 32 columns, or for each 16 and in `min_pairs`. Otherwise it is d * code - dmin, with both for each 32.
  words scales[16];
  union {
    floats mins[8];
    words min_pairs[8];
  };
  floats d[8], dmin[8];
} Tile;

// Where a tile comes from.
typedef struct {
  const uint8_t *rows;
  int64_t stride, block_size, block_bytes;
  // The codebook of a format that has one.
  const void *table;
  int64_t first_column, columns;
} Source;

typedef void Unpack(const Source *restrict source, Tile *tile);

// The processor's prefetcher cannot follow LANES short rows. So each read also asks for as many bytes of the next
// LANES rows, in the order in which they lie in memory.
INLINE void read_rows(const Source *source, const uint8_t *address, words out[4]) {
  const uint8_t *ahead = source->rows + LANES * (source->stride + (address - source->rows));
  EACH(i, LANES * 16 / CACHE_LINE) prefetch(ahead + CACHE_LINE * i);
  load_transposed(address, source->stride, out);
}

#define READ(name, address) words name[4]; read_rows(source, address, name)

INLINE ints byte_at(words v, int i) { return (ints)(v >> 8 * i & 255); }
INLINE ints signed_byte_at(words v, int i) { return (ints)(v << (24 - 8 * i)) >> 24; }
INLINE words pair(ints low, ints high) { return ((words)low & 0xffff) | (words)high << 16; }
// Bit i of the lowest four becomes bit 0 of byte i.
INLINE words bits_to_bytes(words v) { return (v & 15) * 0x00204081 & 0x01010101; }

INLINE void put_8_bits(Tile *tile, int i, words codes) {
  if (DOT_BITS == 8) tile->codes[0][i] = codes;
  else tile->codes[0][i] = codes & NIBBLES, tile->codes[1][i] = codes >> 4 & NIBBLES;
}

// 32 codes from 16 bytes: the low nibbles, then the high ones.
INLINE void read_nibbles(const Source *source, const uint8_t *address, words codes[8]) {
  READ(q, address);
  EACH(i, 4) codes[i] = q[i] & NIBBLES, codes[4 + i] = q[i] >> 4 & NIBBLES;
}

// Formats with a float scale for each 32 columns or more. The loop's body sees the `block` of its 32 columns, and
// their first column `within` it.
#define EACH_32_COLUMNS(run)                                                                          \
  const uint8_t *block = source->rows + source->first_column / source->block_size * source->block_bytes; \
  for (int64_t run = 0, within = source->first_column % source->block_size; run < source->columns / 32;  \
       run++, within += 32, within == source->block_size ? (within = 0, block += source->block_bytes) : 0)

INLINE void unpack_legacy(const Source *source, Tile *tile, int bits, int has_min) {
  EACH_32_COLUMNS(run) {
    READ(header, block);
    words *codes = tile->codes[0] + 8 * run;
    floats d = tile->d[run] = low_halves(header[0]);
    tile->dmin[run] = has_min ? -low_halves(header[0] >> 16) : d * (float)(1 << (bits - 1));
    read_nibbles(source, block + 2 + 2 * has_min + 4 * (bits - 4), codes);
    words fifth = has_min ? header[1] : header[0] >> 16 | header[1] << 16;
    if (bits == 5) EACH(i, 8) codes[i] |= bits_to_bytes(fifth >> 4 * i) << 4;
  }
}

static void unpack_Q4_0(const Source *restrict source, Tile *tile) { unpack_legacy(source, tile, 4, 0); }
static void unpack_Q4_1(const Source *restrict source, Tile *tile) { unpack_legacy(source, tile, 4, 1); }
static void unpack_Q5_0(const Source *restrict source, Tile *tile) { unpack_legacy(source, tile, 5, 0); }
static void unpack_Q5_1(const Source *restrict source, Tile *tile) { unpack_legacy(source, tile, 5, 1); }

INLINE void read_bytes(const Source *source, const uint8_t *address, uint32_t flip, Tile *tile, int64_t run) {
  EACH(half, 2) {
    READ(q, address + 16 * half);
    EACH(i, 4) put_8_bits(tile, 8 * run + 4 * half + i, q[i] ^ flip);
  }
}

static void unpack_Q8_0(const Source *restrict source, Tile *tile) {
  EACH_32_COLUMNS(run) {
    READ(header, block);
    tile->dmin[run] = 128 * (tile->d[run] = low_halves(header[0]));
    read_bytes(source, block + 2, 0x80808080, tile, run);
  }
}

// The table has the 16 levels plus 128.
INLINE void read_levels(const Source *source, const uint8_t *address, Tile *tile, int64_t run) {
  words codes[8];
  read_nibbles(source, address, codes);
  EACH(i, 8) put_8_bits(tile, 8 * run + i, look_up_bytes(source->table, codes[i]));
}

static void unpack_IQ4_NL(const Source *restrict source, Tile *tile) {
  EACH_32_COLUMNS(run) {
    READ(header, block);
    tile->dmin[run] = 128 * (tile->d[run] = low_halves(header[0]));
    read_levels(source, block + 2, tile, run);
  }
}

static void unpack_MXFP4(const Source *restrict source, Tile *tile) {
  // Twice each E2M1 value, plus 12.
  static const uint8_t levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  EACH_32_COLUMNS(run) {
    READ(header, block);
    words codes[8];
    ints exponent = byte_at(header[0], 0);
    floats d = blend(exponent < 2, (floats)((exponent + 1) << 21), (floats)((exponent - 1) << 23));
    tile->dmin[run] = 12 * (tile->d[run] = d);
    read_nibbles(source, block + 1, codes);
    EACH(i, 8) tile->codes[0][8 * run + i] = look_up_bytes(levels, codes[i]);
  }
}

INLINE void unpack_groups(const Source *source, Tile *tile, int bits) {
  words scale = {0};
  EACH_32_COLUMNS(run) {
    if (!run || !within) {
      READ(header, block);
      scale = header[0];
    }
    tile->dmin[run] = to_floats(byte_at(scale, 0)) * (tile->d[run] = (floats)(scale & ~255u));
    if (bits == 4) read_nibbles(source, block + 4 + within / 2, tile->codes[0] + 8 * run);
    else read_bytes(source, block + 4 + within, 0, tile, run);
  }
}

static void unpack_INT4(const Source *restrict source, Tile *tile) { unpack_groups(source, tile, 4); }
static void unpack_INT8(const Source *restrict source, Tile *tile) { unpack_groups(source, tile, 8); }

// Super-blocks.

INLINE const uint8_t *super_block(const Source *source) {
  return source->rows + source->first_column / 256 * source->block_bytes;
}

// For a format without mins, whose codes are `offset` above their values.
INLINE void put_scales(Tile *tile, floats d, const ints *scales, int count, int offset) {
  tile->d[0] = tile->dmin[0] = d;
  EACH(i, count) tile->scales[i] = multiplier(scales[i]);
  if (count == 8) EACH(i, 8) tile->mins[i] = to_floats(scales[i] * offset);
  else EACH(i, 8) tile->min_pairs[i] = pair(scales[2 * i] * offset, scales[2 * i + 1] * offset);
}

static void unpack_Q2_K(const Source *restrict source, Tile *tile) {
  const uint8_t *block = super_block(source);
  READ(s, block);
  READ(end, block + 68);
  tile->d[0] = low_halves(end[3]), tile->dmin[0] = low_halves(end[3] >> 16);
  EACH(i, 16) tile->scales[i] = multiplier(byte_at(s[i / 4], i % 4) & 15);
  EACH(i, 8) tile->min_pairs[i] = pair(byte_at(s[i / 2], i % 2 * 2) >> 4, byte_at(s[i / 2], i % 2 * 2 + 1) >> 4);
  for (int part = 0; part < 4; part++) {
    READ(q, block + 16 + 16 * part);
    EACH(run, 4) EACH(i, 4) tile->codes[0][part / 2 * 32 + 8 * run + part % 2 * 4 + i] = q[i] >> 2 * run & 0x03030303;
  }
}

static void unpack_Q3_K(const Source *restrict source, Tile *tile) {
  const uint8_t *block = super_block(source);
  READ(s, block + 92);
  READ(end, block + 94);
  ints scales[16];
  EACH(i, 16) {
    words low = s[1 + i / 4 % 2] >> i / 8 * 4 & NIBBLES, high = s[3] >> i / 4 * 2 & 0x03030303;
    scales[i] = byte_at(low | high << 4, i % 4) - 32;
  }
  put_scales(tile, low_halves(end[3] >> 16), scales, 16, 4);
  for (int side = 0; side < 2; side++) {
    READ(third, block + 16 * side);
    EACH(half, 2) {
      READ(q, block + 32 + 32 * half + 16 * side);
      EACH(run, 4) EACH(i, 4) tile->codes[0][32 * half + 8 * run + 4 * side + i] =
          (q[i] >> 2 * run & 0x03030303) | (third[i] >> (4 * half + run) & 0x01010101) << 2;
    }
  }
}

// Q4_K's and Q5_K's 6-bit scales and mins.
INLINE void read_k_header(const Source *source, const uint8_t *block, Tile *tile) {
  READ(h, block);
  tile->d[0] = low_halves(h[0]), tile->dmin[0] = low_halves(h[0] >> 16);
  words scales[2] = {h[1] & 0x3f3f3f3f, (h[3] & NIBBLES) | (h[1] >> 2 & 0x30303030)};
  words mins[2] = {h[2] & 0x3f3f3f3f, (h[3] >> 4 & NIBBLES) | (h[2] >> 2 & 0x30303030)};
  EACH(i, 8) tile->scales[i] = multiplier(byte_at(scales[i / 4], i % 4));
  EACH(i, 8) tile->mins[i] = to_floats(byte_at(mins[i / 4], i % 4));
}

// Runs 2 * part and the next, of 32 columns each.
INLINE void read_Q4_K_part(const Source *source, const uint8_t *block, Tile *tile, int part) {
  EACH(side, 2) {
    READ(q, block + 16 + 32 * part + 16 * side);
    words *codes = tile->codes[0] + 16 * part + 4 * side;
    EACH(i, 4) codes[i] = q[i] & NIBBLES, codes[8 + i] = q[i] >> 4 & NIBBLES;
  }
}

static void unpack_Q4_K(const Source *restrict source, Tile *tile) {
  const uint8_t *block = super_block(source);
  read_k_header(source, block, tile);
  EACH(part, 4) read_Q4_K_part(source, block, tile, part);
}

static void unpack_Q5_K(const Source *restrict source, Tile *tile) {
  const uint8_t *block = super_block(source);
  read_k_header(source, block, tile);
  for (int side = 0; side < 2; side++) {
    READ(fifth, block + 16 + 16 * side);
    EACH(part, 4) {
      READ(q, block + 48 + 32 * part + 16 * side);
      EACH(high, 2) EACH(i, 4) tile->codes[0][16 * part + 8 * high + 4 * side + i] =
          (q[i] >> 4 * high & NIBBLES) | (fifth[i] >> (2 * part + high) << 4 & 0x10101010);
    }
  }
}

INLINE void read_Q6_K_header(const Source *source, const uint8_t *block, Tile *tile) {
  READ(s, block + 192);
  READ(end, block + 194);
  ints scales[16];
  EACH(i, 16) scales[i] = signed_byte_at(s[i / 4], i % 4);
  put_scales(tile, low_halves(end[3] >> 16), scales, 16, 32);
}

// Runs 4 * part and the next three.
INLINE void read_Q6_K_part(const Source *source, const uint8_t *block, Tile *tile, int part) {
  EACH(side, 2) {
    READ(top, block + 128 + 32 * part + 16 * side);
    words *codes = tile->codes[0] + 32 * part + 4 * side;
    EACH(odd, 2) {
      READ(q, block + 64 * part + 32 * odd + 16 * side);
      EACH(i, 4) {
        codes[8 * odd + i] = (q[i] & NIBBLES) | (top[i] << (4 - 2 * odd) & 0x30303030);
        codes[16 + 8 * odd + i] = (q[i] >> 4 & NIBBLES) | (top[i] >> 2 * odd & 0x30303030);
      }
    }
  }
}

static void unpack_Q6_K(const Source *restrict source, Tile *tile) {
  const uint8_t *block = super_block(source);
  read_Q6_K_header(source, block, tile);
  EACH(part, 2) read_Q6_K_part(source, block, tile, part);
}

static void unpack_IQ4_XS(const Source *restrict source, Tile *tile) {
  const uint8_t *block = super_block(source);
  READ(h, block);
  ints scales[8];
  EACH(i, 8) scales[i] = (ints)((h[1] >> 4 * i & 15) | (h[0] >> (16 + 2 * i) & 3) << 4) - 32;
  put_scales(tile, low_halves(h[0]), scales, 8, 128);
  for (int run = 0; run < 8; run++) read_levels(source, block + 8 + 16 * run, tile, run);
}

// Formats that are multiplied in floats.

static void unpack_F32(const Source *restrict source, Tile *tile) {
  for (int column = 0; column < source->columns; column += 4) {
    READ(q, source->rows + 4 * (source->first_column + column));
    EACH(i, 4) tile->weights[column + i] = (floats)q[i];
  }
}

INLINE void unpack_16_bits(const Source *source, Tile *tile, int bfloat) {
  for (int column = 0; column < source->columns; column += 8) {
    READ(q, source->rows + 2 * (source->first_column + column));
    EACH(i, 4) {
      tile->weights[column + 2 * i] = bfloat ? (floats)(q[i] << 16) : low_halves(q[i]);
      tile->weights[column + 2 * i + 1] = bfloat ? (floats)(q[i] & 0xffff0000) : low_halves(q[i] >> 16);
    }
  }
}

static void unpack_F16(const Source *restrict source, Tile *tile) { unpack_16_bits(source, tile, 0); }
static void unpack_BF16(const Source *restrict source, Tile *tile) { unpack_16_bits(source, tile, 1); }

static void unpack_FP8(const Source *restrict source, Tile *tile) {
  EACH_32_COLUMNS(run) {
    READ(header, block);
    floats scale = (floats)header[0] * 256;
    for (int half = 0; half < 2; half++) {
      READ(q, block + 4 + within + 16 * half);
      // An E4M3 value is 256 times the float16 that has its sign, exponent and mantissa.
      EACH(i, 16) tile->weights[32 * run + 16 * half + i] =
          scale * low_halves((words)signed_byte_at(q[i / 4], i % 4) << 7 & 0xbf80);
    }
  }
}

static void unpack_NF4(const Source *restrict source, Tile *tile) {
  EACH_32_COLUMNS(run) {
    READ(header, block);
    READ(q, block + 4 + within / 2);
    EACH(high, 2) EACH(i, 16) tile->weights[32 * run + 16 * high + i] =
        (floats)header[0] * look_up_floats(source->table, q[i / 4] >> (i % 4 * 8 + 4 * high));
  }
}
