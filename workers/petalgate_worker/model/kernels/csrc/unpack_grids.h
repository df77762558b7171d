// The IQ1, IQ2 and IQ3 formats, whose codes are indexes into a grid of 4 or 8 values. The table is that grid in bytes.
// Their unpacked codes are GRID_OFFSET above their values, with a scale for each 16 columns.
#pragma once
#include "unpack.h"

#define GRID_OFFSET 64

// Reads `count` words of each row, and nothing past them.
INLINE void read_words(const Source *source, const uint8_t *address, int count, words *out) {
  for (int i = 0; i < count; i += 4) read_rows(source, address + 4 * MIN(i, count - 4), out + MIN(i, count - 4));
}

// For a block that is a float16 and then `count` words.
INLINE floats read_block(const Source *source, int count, words *out) {
  READ(header, super_block(source));
  read_words(source, super_block(source) + 2, count, out);
  return low_halves(header[0]);
}

// Number i of an array of numbers with this many bits, which divides 32.
INLINE words field(const words *array, int bits, int i) {
  return array[i * bits / 32] >> i * bits % 32 & ((1u << bits) - 1);
}

// Seven signs, and an eighth that makes their number even.
INLINE words with_parity(words signs) {
  words odd = (signs &= 127) ^ signs >> 4;
  odd ^= odd >> 2;
  return signs | (odd ^ odd >> 1) << 7;
}

// Eight columns, from two words of the grid and a sign bit each.
INLINE void put_signed(const Source *source, Tile *tile, int i, words first, words second, words signs) {
  EACH(half, 2) {
    words sizes = gather(source->table, half ? second : first), negative = bits_to_bytes(signs >> 4 * half);
    tile->codes[0][2 * i + half] = GRID_OFFSET * 0x01010101 + sizes - ((sizes & ((negative << 8) - negative)) << 1);
  }
}

INLINE ints odd_scale(words v) { return (ints)(2 * v + 1); }

static void unpack_IQ2_XXS(const Source *source, Tile *tile) {
  words w[16];
  ints scales[16];
  floats d = read_block(source, 16, w);
  for (int i = 0; i < 32; i++) {
    words index = field(w + i / 4 * 2, 8, i % 4), rest = w[i / 4 * 2 + 1];
    put_signed(source, tile, i, 2 * index, 2 * index + 1, with_parity(rest >> i % 4 * 7));
    scales[i / 2] = odd_scale(rest >> 28);
  }
  put_scales(tile, d / 8, scales, 16, GRID_OFFSET);
}

static void unpack_IQ2_XS(const Source *source, Tile *tile) {
  words w[18];
  ints scales[16];
  floats d = read_block(source, 18, w);
  for (int i = 0; i < 32; i++) {
    words code = field(w, 16, i), index = code & 511;
    put_signed(source, tile, i, 2 * index, 2 * index + 1, with_parity(code >> 9));
    scales[i / 2] = odd_scale(field(w + 16, 4, i / 2));
  }
  put_scales(tile, d / 8, scales, 16, GRID_OFFSET);
}

static void unpack_IQ2_S(const Source *source, Tile *tile) {
  words w[20];
  ints scales[16];
  floats d = read_block(source, 20, w);
  for (int i = 0; i < 32; i++) {
    words index = field(w, 8, i) | field(w + 16, 2, i) << 8;
    put_signed(source, tile, i, 2 * index, 2 * index + 1, field(w + 8, 8, i));
    scales[i / 2] = odd_scale(field(w + 18, 4, i / 2));
  }
  put_scales(tile, d / 8, scales, 16, GRID_OFFSET);
}

static void unpack_IQ3_XXS(const Source *source, Tile *tile) {
  words w[24];
  ints scales[16];
  floats d = read_block(source, 24, w);
  for (int i = 0; i < 32; i++) {
    words rest = w[16 + i / 4];
    put_signed(source, tile, i, field(w, 8, 2 * i), field(w, 8, 2 * i + 1), with_parity(rest >> i % 4 * 7));
    scales[i / 2] = odd_scale(rest >> 28);
  }
  put_scales(tile, d / 4, scales, 16, GRID_OFFSET);
}

static void unpack_IQ3_S(const Source *source, Tile *tile) {
  words w[27], index[2];
  ints scales[16];
  floats d = read_block(source, 27, w);
  for (int i = 0; i < 32; i++) {
    EACH(half, 2) index[half] = field(w, 8, 2 * i + half) | field(w + 16, 1, 2 * i + half) << 8;
    put_signed(source, tile, i, index[0], index[1], field(w + 18, 8, i));
    scales[i / 2] = odd_scale(field(w + 26, 4, i / 4));
  }
  put_scales(tile, d, scales, 16, GRID_OFFSET);
}

// An IQ1 value is -1, 0 or 1, and an eighth more or less. The table has 8 times the first part, plus GRID_OFFSET.
INLINE void put_shifted(const Source *source, Tile *tile, int i, words index, words less) {
  words shift = 0x01010101 - (-less & 0x02020202);
  EACH(half, 2) tile->codes[0][2 * i + half] = gather(source->table, 2 * index + half) + shift;
}

static void unpack_IQ1_S(const Source *source, Tile *tile) {
  words w[12];
  ints scales[16];
  floats d = read_block(source, 12, w);
  for (int i = 0; i < 32; i++) {
    words rest = field(w + 8, 16, i / 4);
    put_shifted(source, tile, i, field(w, 8, i) | (rest >> i % 4 * 3 & 7) << 8, rest >> 15);
    scales[i / 2] = odd_scale(rest >> 12 & 7);
  }
  put_scales(tile, d / 8, scales, 16, GRID_OFFSET);
}

static void unpack_IQ1_M(const Source *source, Tile *tile) {
  words w[14], d = {0};
  ints scales[16];
  read_words(source, super_block(source), 14, w);
  // The float16 is spread over the top nibbles of the scales.
  EACH(i, 4) d |= field(w + 12, 16, i) >> 12 << 4 * i;
  for (int i = 0; i < 32; i++) {
    words rest = field(w + 8, 4, i);
    put_shifted(source, tile, i, field(w, 8, i) | (rest & 7) << 8, rest >> 3);
    scales[i / 2] = odd_scale(field(w + 12, 16, i / 8) >> i / 2 % 4 * 3 & 7);
  }
  put_scales(tile, low_halves(d) / 8, scales, 16, GRID_OFFSET);
}
