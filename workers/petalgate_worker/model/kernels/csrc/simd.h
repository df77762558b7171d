// The vector operations that differ between instruction sets. The compiler's flags choose one set.
//
// No operation here mixes lanes' floats, and the files that use it are built without contraction. So every
// instruction set that has a fused multiply-add gives the same bits, whatever its width.
#pragma once
#include <stdint.h>
#include <string.h>

#if defined(__AVX512BW__)
#define AVX512
#define LANES 16
#elif defined(__AVX2__)
#define AVX2
#define LANES 8
#elif defined(__aarch64__)
#define NEON
#define LANES 4
#else
#define LANES 4
#endif

#if defined(AVX512) || defined(AVX2)
#include <immintrin.h>
#elif defined(NEON)
#include <arm_neon.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)
#define VECTOR(type, count) type __attribute__((vector_size(sizeof(type) * (count))))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CACHE_LINE 64

typedef VECTOR(float, LANES) floats;
typedef VECTOR(int32_t, LANES) ints;
// Four bytes in each lane.
typedef VECTOR(uint32_t, LANES) words;
typedef VECTOR(int16_t, 2 * LANES) shorts;

#define LOAD(type, address) ({ type loaded; memcpy(&loaded, address, sizeof loaded); loaded; })

INLINE void store(float *address, floats v) { memcpy(address, &v, sizeof v); }
INLINE floats splat(float x) { return x - (floats){0}; }
INLINE words splat_word(const void *address) { return LOAD(uint32_t, address) + (words){0}; }
INLINE floats to_floats(ints v) { return __builtin_convertvector(v, floats); }
INLINE floats blend(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }
INLINE void prefetch(const void *address) { __builtin_prefetch(address, 0, 2); }

INLINE floats fused(floats a, floats b, floats c) {
#if defined(AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// exp(x) for x <= 0, within an ulp. A NaN stays NaN. Below -60 it gives 0, since subnormal products would be slow.
INLINE floats exp_or_zero(floats x) {
  ints tiny = x < -60.0f;
  x = blend(tiny, splat(0), x);
  floats whole = fused(x, splat(1.44269504f), splat(12582912.0f)), n = whole - 12582912.0f;
  floats r = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), x)), series = splat(1 / 5040.0f);
  const float terms[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
  EACH(i, 7) series = fused(series, r, splat(terms[i]));
  return blend(tiny, splat(0), series * (floats)(((words)whole + 127) << 23));
}

// The float16 in the low half of each lane.
INLINE floats low_halves(words v) {
#if defined(AVX512)
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)v));
#elif defined(AVX2)
  __m256i low = (__m256i)(v & 0xffff);
  return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
#elif defined(NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(v)));
#else
  ints size = (ints)(v & 0x7fff), normal = ((size << 13) + (112 << 23)) | ((size >= 0x7c00) & 0x7f800000);
  return (floats)((words)blend(size < 0x400, to_floats(size) * 0x1p-24f, (floats)normal) | (v & 0x8000) << 16);
#endif
}

// These load one narrow number for each lane.
#if defined(AVX512)
INLINE floats load_halves(const void *address) { return _mm512_cvtph_ps(LOAD(__m256i, address)); }
INLINE words load_shorts(const void *address) { return (words)_mm512_cvtepu16_epi32(LOAD(__m256i, address)); }
INLINE ints load_bytes(const void *address) { return (ints)_mm512_cvtepi8_epi32(LOAD(__m128i, address)); }
#elif defined(AVX2)
INLINE floats load_halves(const void *address) { return _mm256_cvtph_ps(LOAD(__m128i, address)); }
INLINE words load_shorts(const void *address) { return (words)_mm256_cvtepu16_epi32(LOAD(__m128i, address)); }
INLINE ints load_bytes(const void *address) { return (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(address)); }
#else
INLINE words load_shorts(const void *address) {
  return __builtin_convertvector(LOAD(VECTOR(uint16_t, LANES), address), words);
}
INLINE ints load_bytes(const void *address) {
  return __builtin_convertvector(LOAD(VECTOR(int8_t, LANES), address), ints);
}
INLINE floats load_halves(const void *address) { return low_halves(load_shorts(address)); }
#endif

// Reads 16 bytes from each of LANES rows. Lane i of out[j] is the j-th word of row i.
INLINE void load_transposed(const uint8_t *first, int64_t stride, words out[4]) {
  words in[4];
  UNROLL for (int i = 0; i < 4; i++) {
    const uint8_t *row = first + i * stride;
#if defined(AVX512)
    __m512i v = _mm512_castsi128_si512(LOAD(__m128i, row));
    v = _mm512_inserti32x4(v, LOAD(__m128i, row + 4 * stride), 1);
    v = _mm512_inserti32x4(v, LOAD(__m128i, row + 8 * stride), 2);
    in[i] = (words)_mm512_inserti32x4(v, LOAD(__m128i, row + 12 * stride), 3);
#elif defined(AVX2)
    __m256i v = _mm256_castsi128_si256(LOAD(__m128i, row));
    in[i] = (words)_mm256_inserti128_si256(v, LOAD(__m128i, row + 4 * stride), 1);
#else
    in[i] = LOAD(words, row);
#endif
  }
#if defined(AVX512) || defined(AVX2)
#ifdef AVX512
#define UNPACK(half, bits, a, b) (words) _mm512_unpack##half##_epi##bits((__m512i)(a), (__m512i)(b))
#else
#define UNPACK(half, bits, a, b) (words) _mm256_unpack##half##_epi##bits((__m256i)(a), (__m256i)(b))
#endif
  words a = UNPACK(lo, 32, in[0], in[1]), b = UNPACK(lo, 32, in[2], in[3]);
  words c = UNPACK(hi, 32, in[0], in[1]), d = UNPACK(hi, 32, in[2], in[3]);
  out[0] = UNPACK(lo, 64, a, b), out[1] = UNPACK(hi, 64, a, b);
  out[2] = UNPACK(lo, 64, c, d), out[3] = UNPACK(hi, 64, c, d);
#else
  UNROLL for (int j = 0; j < 4; j++) out[j] = (words){in[0][j], in[1][j], in[2][j], in[3][j]};
#endif
}

// table[i] for each byte i, which is below 16.
INLINE words look_up_bytes(const uint8_t table[16], words v) {
#if defined(AVX512)
  return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(LOAD(__m128i, table)), (__m512i)v);
#elif defined(AVX2)
  return (words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(LOAD(__m128i, table)), (__m256i)v);
#elif defined(NEON)
  return (words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)v);
#else
  VECTOR(uint8_t, 4 * LANES) bytes = (VECTOR(uint8_t, 4 * LANES))v;
  for (int i = 0; i < 4 * LANES; i++) bytes[i] = table[bytes[i]];
  return (words)bytes;
#endif
}

// table[i] for each lane's i.
INLINE words gather(const uint32_t *table, words v) {
#if defined(AVX512)
  return (words)_mm512_i32gather_epi32((__m512i)v, table, 4);
#elif defined(AVX2)
  return (words)_mm256_i32gather_epi32((const int *)table, (__m256i)v, 4);
#else
  return (words){table[v[0]], table[v[1]], table[v[2]], table[v[3]]};
#endif
}

// table[i] for the lowest 4 bits i of each lane.
INLINE floats look_up_floats(const float table[16], words v) {
#if defined(AVX512)
  return _mm512_permutexvar_ps((__m512i)v, LOAD(__m512, table));
#elif defined(AVX2)
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(LOAD(__m256, table), (__m256i)v),
                          _mm256_permutevar8x32_ps(LOAD(__m256, table + 8), (__m256i)v), (__m256)(v << 28));
#else
  return (floats){table[v[0] & 15], table[v[1] & 15], table[v[2] & 15], table[v[3] & 15]};
#endif
}

// Each lane's two products of signed 16-bit halves, added.
INLINE ints dot_shorts(words a, words b) {
#if defined(AVX512)
  return (ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(AVX2)
  return (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  return ((ints)(a << 16) >> 16) * ((ints)(b << 16) >> 16) + ((ints)a >> 16) * ((ints)b >> 16);
#endif
}

// `dot_bytes` gives scale * the sum of `count` * 4 products in each lane, exactly. `codes` are unsigned and have at
// most `bits` bits, which is at most DOT_BITS. `x` is signed, within 127, and the same for all lanes.
// `scale` comes from `multiplier`.
#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)

#ifdef NEON
#define DOT_BITS 7
#else
#define DOT_BITS 8
#endif

INLINE words multiplier(ints scale) { return (words)scale; }

INLINE ints dot_bytes(const words *codes, const int8_t *x, int count, int bits, words scale) {
  (void)bits;
  ints sum = {0};
  UNROLL for (int i = 0; i < count; i++)
#ifdef NEON
    sum = vdotq_s32(sum, (int8x16_t)codes[i], (int8x16_t)splat_word(x + 4 * i));
#else
    sum = (ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes[i], (__m512i)splat_word(x + 4 * i));
#endif
  return sum * (ints)scale;
}

#else

#define DOT_BITS 7

INLINE words multiplier(ints scale) { return ((words)scale & 0xffff) | (words)scale << 16; }

INLINE shorts dot_byte_pairs(words codes, words x) {
#if defined(AVX512)
  return (shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x);
#elif defined(AVX2)
  return (shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
#else
  return ((shorts)codes & 255) * ((shorts)(x << 8) >> 8) + ((shorts)codes >> 8) * ((shorts)x >> 8);
#endif
}

INLINE ints dot_bytes(const words *codes, const int8_t *x, int count, int bits, words scale) {
  // This many pairs of products cannot overflow 16 bits.
  int run = MIN(count, 128 >> bits);
  ints total = {0};
  UNROLL for (int first = 0; first < count; first += run) {
    shorts sum = {0};
    UNROLL for (int i = first; i < first + run; i++) sum += dot_byte_pairs(codes[i], splat_word(x + 4 * i));
    total += dot_shorts((words)sum, scale);
  }
  return total;
}

#endif
