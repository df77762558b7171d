// Float32 kernels for what lies between a block's matrix products. native.py builds and calls them.
// Every array is dense, and no line's result depends on another line.
#include <math.h>
#include <stdint.h>
#include <string.h>

#define LANES 8
#define PAGE 16
// The most queries, and the keys, that attention takes at a time.
#define WIDE 24
#define KEYS 64
// Below this many values, waking a second thread costs more than it saves.
#define PARALLEL_FROM 16384

typedef float lanes __attribute__((vector_size(4 * LANES), aligned(4)));

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define SHUFFLE(v, ...) __builtin_shufflevector(v, v, __VA_ARGS__)
#else
// GCC has the other one only from version 12.
#define SHUFFLE(v, ...) __builtin_shuffle(v, (int32_t __attribute__((vector_size(4 * LANES)))){__VA_ARGS__})
#endif

// For x <= 0, within an ulp. libm's would not vectorise. A NaN stays one.
static inline float exp_negative(float x) {
  x = x < -87.0f ? -87.0f : x;
  union { float value; uint32_t bits; } whole = {x * 1.44269504f + 12582912.0f};
  float n = whole.value - 12582912.0f;
  float r = x - n * 0.693359375f + n * 2.12194440e-4f;
  float series = 1 / 5040.0f;
  series = series * r + 1 / 720.0f;
  series = series * r + 1 / 120.0f;
  series = series * r + 1 / 24.0f;
  series = series * r + 1 / 6.0f;
  series = series * r + 0.5f;
  whole.bits = (whole.bits + 127) << 23;
  return ((series * r + 1) * r + 1) * whole.value;
}

// Products with what is cut off here would be subnormal, and slow.
static inline float exp_or_zero(float x) { return x < -60.0f ? 0 : exp_negative(x); }

void rms_norm(const float *x, const float *weight, float *out, int64_t lines, int64_t size, float epsilon) {
#pragma omp parallel for if (lines * size > PARALLEL_FROM)
  for (int64_t line = 0; line < lines; line++) {
    const float *values = x + line * size;
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < size; i++) squares += values[i] * values[i];
    float scale = 1 / sqrtf(squares / size + epsilon);
#pragma omp simd
    for (int64_t i = 0; i < size; i++) out[line * size + i] = values[i] * scale * weight[i];
  }
}

// Each line of x is a gate and then what it scales.
void silu_gate(const float *x, float *out, int64_t lines, int64_t size) {
#pragma omp parallel for if (lines * size > PARALLEL_FROM)
  for (int64_t line = 0; line < lines; line++) {
    const float *gate = x + 2 * line * size;
#pragma omp simd
    for (int64_t i = 0; i < size; i++) {
      float small = exp_negative(-fabsf(gate[i]));
      out[line * size + i] = gate[i] * (gate[i] < 0 ? small : 1) / (1 + small) * gate[size + i];
    }
  }
}

// Turns each run of `block` values by a Hadamard matrix, and scales each line to a peak of 1.
void spread(const float *x, float *out, float *peaks, int64_t lines, int64_t size, int64_t block) {
#pragma omp parallel for if (lines * size > PARALLEL_FROM)
  for (int64_t line = 0; line < lines; line++) {
    float *values = out + line * size, peak = 1e-12f;
    for (int64_t i = 0; i < size; i += LANES) {
      lanes v = *(const lanes *)(x + line * size + i);
      v = v * (lanes){1, -1, 1, -1, 1, -1, 1, -1} + SHUFFLE(v, 1, 0, 3, 2, 5, 4, 7, 6);
      v = v * (lanes){1, 1, -1, -1, 1, 1, -1, -1} + SHUFFLE(v, 2, 3, 0, 1, 6, 7, 4, 5);
      v = v * (lanes){1, 1, 1, 1, -1, -1, -1, -1} + SHUFFLE(v, 4, 5, 6, 7, 0, 1, 2, 3);
      *(lanes *)(values + i) = v;
    }
    for (int64_t half = LANES; half < block; half *= 2)
      for (int64_t i = 0; i < size; i += LANES)
        if (!(i & half)) {
          lanes *low = (lanes *)(values + i), *high = (lanes *)(values + i + half), sum = *low + *high;
          *high = *low - *high;
          *low = sum;
        }
#pragma omp simd reduction(max : peak)
    for (int64_t i = 0; i < size; i++) peak = fabsf(values[i]) > peak ? fabsf(values[i]) : peak;
    float scale = 1 / peak, poison = 0;
#pragma omp simd reduction(+ : poison)
    for (int64_t i = 0; i < size; i++) poison += 0 * (values[i] *= scale);
    // Rounding to integers would hide a NaN.
    peaks[line] = peak / sqrtf(block) + poison;
  }
}

// Adds to each of `group` lines of `sums` a weighted sum of `count` lines. With constant sizes, the sums stay in
// registers. The weights of a sum are the values of one key, or with `by_line`, one value of each key.
INLINE void mix(float sums[][WIDE], float lines[][WIDE], int64_t count, const float **keys, int64_t offset,
                int by_line, int group, int width) {
  lanes held[8][WIDE / LANES];
  for (int sum = 0; sum < group; sum++)
    for (int part = 0; part < width / LANES; part++) held[sum][part] = ((lanes *)sums[sum])[part];
  for (int64_t line = 0; line < count; line++)
    for (int sum = 0; sum < group; sum++) {
      float weight = by_line ? keys[line][offset + sum] : keys[offset + sum][line];
      for (int part = 0; part < width / LANES; part++) held[sum][part] += weight * ((lanes *)lines[line])[part];
    }
  for (int sum = 0; sum < group; sum++)
    for (int part = 0; part < width / LANES; part++) ((lanes *)sums[sum])[part] = held[sum][part];
}

// Attends for `width` queries of one sequence, side by side in the lanes, so that each key is read once for all.
// A lane's arithmetic is the same in any tile: quantising would turn a last bit's difference into another text.
INLINE void attend_tile(const float **queries, float **outs, const int32_t *positions, const float *cache,
                        const int64_t *pages, int64_t window, int64_t kv_heads, int64_t dim, float scale, int width) {
  _Alignas(64) float columns[dim][WIDE], mixed[dim][WIDE], weights[KEYS][WIDE], best[WIDE], sums[WIDE];
  for (int q = 0; q < width; q++) best[q] = -1e30f, sums[q] = 0;
  for (int64_t i = 0; i < dim; i++)
    for (int q = 0; q < width; q++) columns[i][q] = queries[q][i] * scale, mixed[i][q] = 0;
  int group = width == WIDE ? 4 : 8;
  int32_t reach = window ? window : INT32_MAX, last = positions[width - 1];
  int32_t earliest = positions[0] < reach ? 0 : positions[0] + 1 - reach;
  for (int32_t first = earliest / KEYS * KEYS; first <= last; first += KEYS) {
    const float *keys[KEYS];
    int32_t count = last - first < KEYS ? last - first + 1 : KEYS;
    for (int32_t k = 0; k < KEYS; k++) {
      int32_t at = k < count ? first + k : last;
      keys[k] = cache + (pages[at / PAGE] * PAGE + at % PAGE) * 2 * kv_heads * dim;
      for (int q = 0; q < width; q++) weights[k][q] = 0;
    }
    for (int32_t k = 0; k < count; k += group) mix(weights + k, columns, dim, keys, k, 0, group, width);
    float top[WIDE], shrink[WIDE];
    memcpy(top, best, width * sizeof *top);
    for (int32_t k = 0; k < count; k++)
#pragma omp simd
      for (int q = 0; q < width; q++) {
        weights[k][q] = (uint32_t)(positions[q] - first - k) < (uint32_t)reach ? weights[k][q] : -INFINITY;
        top[q] = weights[k][q] > top[q] ? weights[k][q] : top[q];
      }
#pragma omp simd
    for (int q = 0; q < width; q++) shrink[q] = exp_or_zero(best[q] - top[q]), sums[q] *= shrink[q], best[q] = top[q];
    for (int32_t k = 0; k < count; k++)
#pragma omp simd
      for (int q = 0; q < width; q++) sums[q] += weights[k][q] = exp_or_zero(weights[k][q] - top[q]);
    for (int64_t i = 0; i < dim; i++)
#pragma omp simd
      for (int q = 0; q < width; q++) mixed[i][q] *= shrink[q];
    for (int64_t i = 0; i < dim; i += group) mix(mixed + i, weights, count, keys, kv_heads * dim + i, 1, group, width);
  }
  for (int64_t i = 0; i < dim; i++) {
#pragma omp simd
    for (int q = 0; q < width; q++) mixed[i][q] /= sums[q];
    for (int q = 0; q < width; q++) outs[q][i] = mixed[i][q];
  }
}

// Rotates queries and keys in place if there are tables, caches keys and values, and attends in the cache itself.
// A token's entry in `plan` is its position, where its sequence begins in `pages`, its place in its row, and
// the row's length.
void attend(float *projected, const float *cos, const float *sin, float *cache, float *out, const int64_t *plan,
            const int64_t *pages, int64_t tokens, int64_t heads, int64_t kv_heads, int64_t dim, int64_t window,
            float scale) {
  int64_t size = (heads + 2 * kv_heads) * dim, sharing = heads / kv_heads, half = dim / 2;
#pragma omp parallel if ((tokens + plan[0] / 8) * size > PARALLEL_FROM / 2)
  {
#pragma omp for
    for (int64_t token = 0; token < tokens; token++) {
      for (int64_t head = 0; cos && head < heads + kv_heads; head++) {
        float *x = projected + token * size + head * dim;
#pragma omp simd
        for (int64_t i = 0; i < half; i++) {
          float low = x[i], high = x[half + i], c = cos[token * dim + i], s = sin[token * dim + i];
          x[i] = low * c - high * s;
          x[half + i] = high * c + low * s;
        }
      }
      int64_t position = plan[4 * token], slot = pages[plan[4 * token + 1] + position / PAGE] * PAGE + position % PAGE;
      memcpy(cache + slot * 2 * kv_heads * dim, projected + token * size + heads * dim, 8 * kv_heads * dim);
    }
#pragma omp for schedule(dynamic)
    for (int64_t job = 0; job < tokens * kv_heads; job++) {
      int64_t token = job / kv_heads, head = job % kv_heads, place = plan[4 * token + 2];
      int64_t queries = plan[4 * token + 3] * sharing, width = queries > 2 * LANES ? WIDE : LANES;
      // The tiles that begin among this token's queries. The row's last query fills up the last one.
      for (int64_t start = (place * sharing + width - 1) / width * width; start < (place + 1) * sharing; start += width) {
        const float *sources[WIDE];
        float *targets[WIDE];
        int32_t positions[WIDE];
        for (int q = 0; q < width; q++) {
          int64_t query = start + q < queries ? start + q : queries - 1, owner = token - place + query / sharing;
          int64_t within = (head * sharing + query % sharing) * dim;
          sources[q] = projected + owner * size + within, targets[q] = out + owner * heads * dim + within;
          positions[q] = plan[4 * owner];
        }
        const float *keys = cache + head * dim;
        const int64_t *own = pages + plan[4 * token + 1];
        if (width == WIDE) attend_tile(sources, targets, positions, keys, own, window, kv_heads, dim, scale, WIDE);
        else attend_tile(sources, targets, positions, keys, own, window, kv_heads, dim, scale, LANES);
      }
    }
  }
}
