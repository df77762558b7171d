// Paged attention in float32, over a KV cache of any type. attention/cpu_backend.py calls it.
//
// A page holds, for each head: the values as [PAGE, dim], the keys as [dim, PAGE], and in an int8 cache the values'
// and then the keys' scales. Scores are computed with a key in each lane and results with a dimension in each lane, so
// one query fills the lanes as well as many. A query's arithmetic is the same in any tile and any batch.
#include <math.h>

#include "simd.h"

#define PAGE 16
// The keys of one step of the online softmax.
#define KEYS 64
// The queries that go through the cache together, and those that share the loads of a vector.
#define QUERIES 48
#define QUERY_TILE 6
#define MAX_DIM 512
// With QUERY_TILE queries, sums for this many vectors fit in the registers.
#if defined(AVX512) || defined(NEON)
#define VECTOR_TILE 4
#else
#define VECTOR_TILE 2
#endif
// Below this many values, waking a second thread costs more than it saves.
#define PARALLEL_FROM 8192

typedef enum { FLOAT32, FLOAT16, BFLOAT16, INT8 } Type;

INLINE int item_bytes(Type type) { return type == FLOAT32 ? 4 : type == INT8 ? 1 : 2; }
INLINE int64_t head_bytes(Type type, int64_t dim) { return 2 * PAGE * (dim * item_bytes(type) + 4 * (type == INT8)); }
INLINE const float *int8_scales(const uint8_t *head, int64_t dim) { return (const float *)(head + 2 * PAGE * dim); }

INLINE floats load_cached(Type type, const uint8_t *address) {
  if (type == FLOAT32) return LOAD(floats, address);
  if (type == FLOAT16) return load_halves(address);
  return type == BFLOAT16 ? (floats)(load_shorts(address) << 16) : to_floats(load_bytes(address));
}

// Rounds to the nearest, and to even at a tie.
INLINE uint16_t to_half(float x) {
#if defined(AVX512) || defined(AVX2)
  return _mm_extract_epi16(_mm_cvtps_ph(_mm_set_ss(x), 0), 0);
#else
  uint32_t bits = LOAD(uint32_t, &x), size = bits & INT32_MAX, sign = bits >> 16 & 0x8000;
  if (size >= 0x47800000) return sign | (size > 0x7f800000 ? 0x7e00 : 0x7c00);
  if (size < 0x38800000) return sign | (uint32_t)rintf(fabsf(x) * 0x1p24f);
  return sign | (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
#endif
}

INLINE uint16_t to_bfloat(float x) {
  uint32_t bits = LOAD(uint32_t, &x);
  return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
}

// Writes one token's value (part 0) or key (part 1) for one head.
static void write_cached(Type type, uint8_t *head, int part, int slot, const float *x, int64_t dim) {
  int64_t at = part ? PAGE * dim + slot : slot * dim, step = part ? PAGE : 1;
  if (type == FLOAT32) for (int64_t i = 0; i < dim; i++) ((float *)head)[at + i * step] = x[i];
  if (type == FLOAT16) for (int64_t i = 0; i < dim; i++) ((uint16_t *)head)[at + i * step] = to_half(x[i]);
  if (type == BFLOAT16) for (int64_t i = 0; i < dim; i++) ((uint16_t *)head)[at + i * step] = to_bfloat(x[i]);
  if (type == INT8) {
    float peak = 1e-30f, poison = 0;
    for (int64_t i = 0; i < dim; i++) peak = fabsf(x[i]) > peak ? fabsf(x[i]) : peak, poison += 0 * x[i];
    for (int64_t i = 0; i < dim; i++) head[at + i * step] = (uint8_t)lrintf(x[i] / (peak / 127));
    // Rounding to integers would hide a NaN.
    ((float *)int8_scales(head, dim))[part * PAGE + slot] = peak / 127 + poison;
  }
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

// One query's online softmax, as in FlashAttention. `best` is the highest score so far, `mixed` the weighted sum of
// values, and `shrink` the factor by which the last block rescales it.
typedef struct {
  _Alignas(CACHE_LINE) float scaled[MAX_DIM], mixed[MAX_DIM], weights[KEYS];
  float best, sum, shrink;
  int32_t position;
} Query;

// KEYS keys of one head, of which `count` are written. `ahead` is read next.
typedef struct {
  const uint8_t *pages[KEYS / PAGE], *ahead[KEYS / PAGE];
  int32_t first, count, reach, dim;
} Block;

INLINE void score(Type type, const Block *block, Query *q, int queries, int first_key, int vectors) {
  floats sums[QUERY_TILE][4] = {0};
  int size = item_bytes(type);
  for (int64_t i = 0; i < block->dim; i++) EACH(v, vectors) {
    int key = first_key + v * LANES;
    int64_t at = (PAGE * (block->dim + i) + key % PAGE) * size;
    if (queries < QUERY_TILE && !(v * LANES % PAGE)) prefetch(block->ahead[key / PAGE] + at);
    floats keys = load_cached(type, block->pages[key / PAGE] + at);
    EACH(n, queries) sums[n][v] = fused(keys, splat(q[n].scaled[i]), sums[n][v]);
  }
  EACH(v, vectors) EACH(n, queries) {
    int key = first_key + v * LANES;
    if (type == INT8) sums[n][v] *= LOAD(floats, int8_scales(block->pages[key / PAGE], block->dim) + PAGE + key % PAGE);
    store(q[n].weights + key, sums[n][v]);
  }
}

// Turns scores into weights.
static void softmax_step(const Block *block, Query *q) {
  static const uint32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  floats scores[KEYS / LANES], tops = splat(q->best);
  EACH(v, KEYS / LANES) {
    words distance = (uint32_t)(q->position - block->first - v * LANES) - LOAD(words, numbers);
    scores[v] = blend(distance < (uint32_t)block->reach, LOAD(floats, q->weights + v * LANES), splat(-INFINITY));
    tops = blend(scores[v] > tops, scores[v], tops);
  }
  float top = q->best;
#pragma omp simd reduction(max : top)
  for (int i = 0; i < LANES; i++) top = tops[i] > top ? tops[i] : top;
  q->shrink = top == q->best && top < INFINITY ? 1 : exp_or_zero(splat(q->best - top))[0], q->best = top;
  EACH(v, KEYS / LANES) store(q->weights + v * LANES, exp_or_zero(scores[v] - top));
}

// Past `dim`, a vector reads the next value or the keys, into lanes that nobody uses.
INLINE void mix(Type type, const Block *block, Query *q, int queries, int first, int vectors) {
  floats sums[QUERY_TILE][4];
  int size = item_bytes(type);
  EACH(n, queries) EACH(v, vectors) sums[n][v] = LOAD(floats, q[n].mixed + first + v * LANES) * q[n].shrink;
  for (int page = 0; page * PAGE < block->count; page++)
    for (int slot = 0; slot < MIN(PAGE, block->count - page * PAGE); slot++) EACH(v, vectors) {
      int64_t at = (slot * block->dim + first + v * LANES) * size;
      if (queries < QUERY_TILE && !(v * LANES * size % CACHE_LINE)) prefetch(block->ahead[page] + at);
      floats values = load_cached(type, block->pages[page] + at);
      EACH(n, queries) sums[n][v] = fused(values, splat(q[n].weights[page * PAGE + slot]), sums[n][v]);
    }
  EACH(n, queries) EACH(v, vectors) store(q[n].mixed + first + v * LANES, sums[n][v]);
}

INLINE void attend_tile(Type type, const Block *block, Query *q, int queries) {
  int vectors = queries == QUERY_TILE ? VECTOR_TILE : 4, first = 0;
  for (int key = 0; key < KEYS; key += vectors * LANES) score(type, block, q, queries, key, vectors);
  float sums[QUERY_TILE];
  EACH(n, queries) softmax_step(block, q + n), sums[n] = q[n].sum * q[n].shrink;
  for (int key = 0; key < block->count; key++) EACH(n, queries) sums[n] += q[n].weights[key];
  EACH(n, queries) q[n].sum = sums[n];
  for (int key = 0; type == INT8 && key < block->count; key++)
    EACH(n, queries) q[n].weights[key] *= int8_scales(block->pages[key / PAGE], block->dim)[key % PAGE];
  for (; first + vectors * LANES <= block->dim; first += vectors * LANES) mix(type, block, q, queries, first, vectors);
  for (; first < block->dim; first += LANES) mix(type, block, q, queries, first, 1);
}

typedef void AttendBlock(const Block *block, Query *q, int queries);

#define ATTEND_BLOCK(type)                                                                          \
  static void attend_##type(const Block *block, Query *q, int queries) {                            \
    int n = 0;                                                                                      \
    for (; n + QUERY_TILE <= queries; n += QUERY_TILE) attend_tile(type, block, q + n, QUERY_TILE); \
    for (; n + 2 <= queries; n += 2) attend_tile(type, block, q + n, 2);                            \
    if (n < queries) attend_tile(type, block, q + n, 1);                                            \
  }

ATTEND_BLOCK(FLOAT32)
ATTEND_BLOCK(FLOAT16)
ATTEND_BLOCK(BFLOAT16)
ATTEND_BLOCK(INT8)

// The queries are of one sequence and one KV head, in the order of their positions.
static void attend_queries(Type type, Query *q, int queries, const uint8_t *head, int64_t page_bytes,
                           const int64_t *pages, int64_t dim, int64_t window) {
  static AttendBlock *const kernels[] = {attend_FLOAT32, attend_FLOAT16, attend_BFLOAT16, attend_INT8};
  Block block = {.reach = window ? MIN(window, INT32_MAX) : INT32_MAX, .dim = dim};
  int32_t last = q[queries - 1].position, earliest = q->position < block.reach ? 0 : q->position + 1 - block.reach;
  for (block.first = earliest / KEYS * KEYS; block.first <= last; block.first += KEYS) {
    block.count = MIN(KEYS, last - block.first + 1);
    EACH(i, KEYS / PAGE) {
      block.pages[i] = head + pages[MIN(block.first / PAGE + i, last / PAGE)] * page_bytes;
      block.ahead[i] = head + pages[MIN((block.first + KEYS) / PAGE + i, last / PAGE)] * page_bytes;
    }
    kernels[type](&block, q, queries);
  }
}

static void rotate(float *x, const float *cos, const float *sin, int64_t half) {
#pragma omp simd
  for (int64_t i = 0; i < half; i++) {
    float low = x[i], high = x[half + i];
#ifdef __FP_FAST_FMAF
    x[i] = fmaf(low, cos[i], -high * sin[i]), x[half + i] = fmaf(high, cos[i], low * sin[i]);
#else
    x[i] = low * cos[i] - high * sin[i], x[half + i] = high * cos[i] + low * sin[i];
#endif
  }
}

// Rotates queries and keys in place if there are tables, caches keys and values, and attends in the cache itself.
// A token's entry in `plan` is its position, where its sequence begins in `pages`, its place in its row, and
// the row's length.
void attend(float *projected, const float *cos, const float *sin, uint8_t *cache, float *out, const int64_t *plan,
            const int64_t *pages, int64_t tokens, int64_t heads, int64_t kv_heads, int64_t dim, int64_t window,
            int64_t type, float scale) {
  int64_t size = (heads + 2 * kv_heads) * dim, sharing = heads / kv_heads;
  int64_t page_bytes = kv_heads * head_bytes(type, dim);
#pragma omp parallel if ((tokens + plan[0] / 8) * size > PARALLEL_FROM)
  {
#pragma omp for collapse(2)
    for (int64_t head = 0; head < kv_heads; head++)
      for (int64_t token = 0; token < tokens; token++) {
        float *x = projected + token * size, *key = x + (heads + head) * dim;
        for (int64_t i = 0; cos && i <= sharing; i++)
          rotate(i < sharing ? x + (head * sharing + i) * dim : key, cos + token * dim, sin + token * dim, dim / 2);
        int64_t position = plan[4 * token], page = pages[plan[4 * token + 1] + position / PAGE];
        uint8_t *target = cache + page * page_bytes + head * head_bytes(type, dim);
        write_cached(type, target, 0, position % PAGE, key + kv_heads * dim, dim);
        write_cached(type, target, 1, position % PAGE, key, dim);
      }
    Query q[QUERIES];
#pragma omp for collapse(2) schedule(dynamic)
    for (int64_t head = 0; head < kv_heads; head++)
      for (int64_t token = 0; token < tokens; token++) {
        int64_t place = plan[4 * token + 2], all = plan[4 * token + 3] * sharing, offsets[QUERIES];
        // The runs of QUERIES that begin among this token's queries.
        int64_t start = (place * sharing + QUERIES - 1) / QUERIES * QUERIES;
        for (; start < (place + 1) * sharing; start += QUERIES) {
          int queries = MIN(QUERIES, all - start);
          for (int n = 0; n < queries; n++) {
            int64_t owner = token - place + (start + n) / sharing;
            int64_t within = (head * sharing + (start + n) % sharing) * dim;
#pragma omp simd
            for (int64_t i = 0; i < dim; i++) q[n].scaled[i] = projected[owner * size + within + i] * scale;
            memset(q[n].mixed, 0, (dim + LANES - 1) / LANES * sizeof(floats));
            q[n].best = -1e30f, q[n].sum = 0, q[n].position = plan[4 * owner];
            offsets[n] = owner * heads * dim + within;
          }
          const int64_t *own = pages + plan[4 * token + 1];
          attend_queries(type, q, queries, cache + head * head_bytes(type, dim), page_bytes, own, dim, window);
          for (int n = 0; n < queries; n++)
#pragma omp simd
            for (int64_t i = 0; i < dim; i++) out[offsets[n] + i] = q[n].mixed[i] / q[n].sum;
        }
      }
  }
}
