// Paged attention in float32, over a KV cache of any type. attention/cpu_backend.py calls it.
//
// A page holds, for each head: the values as [PAGE, dim], the keys as [dim, PAGE], and in an int8 cache the values'
// and then the keys' scales. Scores are computed with a key in each lane and results with a dimension in each lane, so
// one query fills the lanes as well as many. A query's arithmetic is the same in any tile and any batch.
// A page of latent attention holds only the values and their scales, since they are also the keys.
#include <math.h>

#include "simd.h"

#define PAGE 16
// The keys of one step of the online softmax.
#define KEYS 64
// The queries that go through the cache together, and those that share the loads of a vector.
#define QUERIES 48
#define QUERY_TILE 6
#define MAX_DIM 640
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
// Of a head's values or keys in one page.
INLINE int64_t part_bytes(Type type, int64_t dim) { return PAGE * (dim * item_bytes(type) + 4 * (type == INT8)); }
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

// Writes one token's value (part 0) or key (part 1) for one head, whose page has that many `parts`.
static void write_cached(Type type, uint8_t *head, int part, int parts, int slot, const float *x, int64_t dim) {
  int64_t at = part ? PAGE * dim + slot : slot * dim, step = part ? PAGE : 1;
  if (type == FLOAT32) for (int64_t i = 0; i < dim; i++) ((float *)head)[at + i * step] = x[i];
  if (type == FLOAT16) for (int64_t i = 0; i < dim; i++) ((uint16_t *)head)[at + i * step] = to_half(x[i]);
  if (type == BFLOAT16) for (int64_t i = 0; i < dim; i++) ((uint16_t *)head)[at + i * step] = to_bfloat(x[i]);
  if (type == INT8) {
    float peak = 1e-30f, poison = 0;
    for (int64_t i = 0; i < dim; i++) peak = fabsf(x[i]) > peak ? fabsf(x[i]) : peak, poison += 0 * x[i];
    for (int64_t i = 0; i < dim; i++) head[at + i * step] = (uint8_t)lrintf(x[i] / (peak / 127));
    // Rounding to integers would hide a NaN.
    ((float *)(head + parts * PAGE * dim))[part * PAGE + slot] = peak / 127 + poison;
  }
}

// One query's online softmax, as in FlashAttention. `best` is the highest score so far, `mixed` the weighted sum of
// values, and `shrink` the factor by which the last block rescales it.
typedef struct {
  _Alignas(CACHE_LINE) float scaled[MAX_DIM], mixed[MAX_DIM], weights[KEYS];
  float best, sum, shrink;
  // It sees `reach` keys, the last of which is at its own position.
  int32_t position, reach;
} Query;

// KEYS keys of one head, of which those from `skip` to `count` are held. `ahead` is read next.
typedef struct {
  const uint8_t *pages[KEYS / PAGE], *ahead[KEYS / PAGE];
  int32_t first, skip, count, dim;
  float softcap;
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

INLINE floats soft_cap(floats x, float cap) {
  floats small = exp_or_zero(blend(x < 0, x, -x) * (2 / cap)), size = cap * (1 - small) / (1 + small);
  return blend(x < 0, -size, size);
}

// Turns scores into weights.
static void softmax_step(const Block *block, Query *q) {
  static const uint32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  floats scores[KEYS / LANES], tops = splat(q->best);
  EACH(v, KEYS / LANES) {
    words distance = (uint32_t)(q->position - block->first - v * LANES) - LOAD(words, numbers);
    scores[v] = LOAD(floats, q->weights + v * LANES);
    if (block->softcap) scores[v] = soft_cap(scores[v], block->softcap);
    scores[v] = blend(distance < (uint32_t)q->reach, scores[v], splat(-INFINITY));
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
  for (int page = block->skip / PAGE; page * PAGE < block->count; page++)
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

// `_CLayer` in attention/cpu_backend.py. `sinks` is NULL, or has for each head the score of a key with no value.
typedef struct {
  const float *sinks;
  int64_t heads, kv_heads, dim, type, window, chunked, latent;
  float scale, softcap;
} Layer;

// Turns the latents of a page, of which `count` are written, into a float32 page of values and keys.
static void expand_latents(Type type, const uint8_t *page, int64_t dim, int count, float *out) {
  for (int slot = 0; slot < PAGE; slot++) {
    float scale = type == INT8 ? ((const float *)(page + PAGE * dim))[slot] : 1;
    for (int64_t at = slot * dim; at < (slot + 1) * dim; at += LANES)
      store(out + at, slot < count ? load_cached(type, page + at * item_bytes(type)) * scale : splat(0));
  }
  for (int64_t i = 0; i < dim; i += 4)
    for (int slot = 0; slot < PAGE; slot += LANES) {
      words columns[4];
      load_transposed((const uint8_t *)(out + slot * dim + i), dim * sizeof(float), columns);
      EACH(j, 4) store(out + PAGE * (dim + i + j) + slot, (floats)columns[j]);
    }
}

// The queries are of one sequence and one KV head, in the order of their positions. `pages[i + first]` is the
// sequence's i-th page, if a query sees it.
static void attend_queries(const Layer *layer, Query *q, int queries, const uint8_t *head, int64_t page_bytes,
                           const int64_t *pages, int64_t first) {
  static AttendBlock *const kernels[] = {attend_FLOAT32, attend_FLOAT16, attend_BFLOAT16, attend_INT8};
  _Alignas(CACHE_LINE) float expanded[KEYS / PAGE][layer->latent ? 2 * PAGE * layer->dim : 1];
  Block block = {.dim = layer->dim, .softcap = layer->softcap};
  int32_t last = q[queries - 1].position, earliest = q->position + 1 - q->reach;
  for (block.first = earliest / KEYS * KEYS; block.first <= last; block.first += KEYS) {
    block.skip = MAX(earliest - block.first, 0), block.count = MIN(KEYS, last - block.first + 1);
    EACH(i, KEYS / PAGE) {
      int64_t page = MAX(MIN(block.first / PAGE + i, last / PAGE), earliest / PAGE);
      block.pages[i] = head + pages[first + page] * page_bytes;
      block.ahead[i] = head + pages[first + MIN((block.first + KEYS) / PAGE + i, last / PAGE)] * page_bytes;
    }
    for (int i = 0; layer->latent && i < KEYS / PAGE; i++) {
      expand_latents(layer->type, block.pages[i], layer->dim, block.count - i * PAGE, expanded[i]);
      block.ahead[i] = block.pages[i] = (const uint8_t *)expanded[i];
    }
    kernels[layer->latent ? FLOAT32 : layer->type](&block, q, queries);
  }
}

static void start_query(const Layer *layer, Query *q, const float *x, int64_t head, int64_t position) {
#pragma omp simd
  for (int64_t i = 0; i < layer->dim; i++) q->scaled[i] = x[i] * layer->scale;
  memset(q->mixed, 0, (layer->dim + LANES - 1) / LANES * sizeof(floats));
  q->best = layer->sinks ? layer->sinks[head] : -1e30f, q->sum = layer->sinks ? 1 : 0, q->position = position;
  int64_t window = layer->window ? layer->window : INT32_MAX;
  q->reach = layer->chunked ? position % window + 1 : MIN(position + 1, window);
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
// A token's entry in `plan` is its position, where its sequence's page table would begin in `pages` if it had every
// page, its place in its row, and the row's length.
void attend(const Layer *layer, float *projected, const float *cos, const float *sin, uint8_t *cache, float *out,
            const int64_t *plan, const int64_t *pages, int64_t tokens) {
  int64_t heads = layer->heads, kv_heads = layer->kv_heads, dim = layer->dim, parts = layer->latent ? 1 : 2;
  int64_t size = (heads + parts * kv_heads) * dim, sharing = heads / kv_heads;
  int64_t head_bytes = parts * part_bytes(layer->type, dim), page_bytes = kv_heads * head_bytes;
  // With one KV head, the queries of a single token would otherwise go to a single thread.
  int64_t run = tokens * kv_heads == 1 ? MIN(QUERIES, (sharing + 2 * QUERY_TILE - 1) / (2 * QUERY_TILE) * QUERY_TILE)
                                       : QUERIES;
  int64_t runs_per_token = (sharing + run - 1) / run;
#pragma omp parallel if ((tokens + plan[0] / 8) * size > PARALLEL_FROM)
  {
#pragma omp for collapse(2)
    for (int64_t head = 0; head < kv_heads; head++)
      for (int64_t token = 0; token < tokens; token++) {
        float *x = projected + token * size, *key = x + (heads + head) * dim;
        for (int64_t i = 0; cos && i <= sharing; i++)
          rotate(i < sharing ? x + (head * sharing + i) * dim : key, cos + token * dim, sin + token * dim, dim / 2);
        int64_t position = plan[4 * token], page = pages[plan[4 * token + 1] + position / PAGE];
        uint8_t *target = cache + page * page_bytes + head * head_bytes;
        write_cached(layer->type, target, 0, parts, position % PAGE, key + (parts - 1) * kv_heads * dim, dim);
        if (!layer->latent) write_cached(layer->type, target, 1, parts, position % PAGE, key, dim);
      }
    Query q[QUERIES];
#pragma omp for collapse(3) schedule(dynamic)
    for (int64_t head = 0; head < kv_heads; head++)
      for (int64_t token = 0; token < tokens; token++)
        for (int64_t nth = 0; nth < runs_per_token; nth++) {
          int64_t place = plan[4 * token + 2], all = plan[4 * token + 3] * sharing, offsets[QUERIES];
          // A row's queries are cut into runs. This is the nth that begins among this token's queries.
          int64_t start = ((place * sharing + run - 1) / run + nth) * run;
          if (start >= (place + 1) * sharing) continue;
          int queries = MIN(run, all - start);
          for (int n = 0; n < queries; n++) {
            int64_t owner = token - place + (start + n) / sharing, own_head = head * sharing + (start + n) % sharing;
            start_query(layer, q + n, projected + owner * size + own_head * dim, own_head, plan[4 * owner]);
            offsets[n] = (owner * heads + own_head) * dim;
          }
          attend_queries(layer, q, queries, cache + head * head_bytes, page_bytes, pages, plan[4 * token + 1]);
          for (int n = 0; n < queries; n++)
#pragma omp simd
            for (int64_t i = 0; i < dim; i++) out[offsets[n] + i] = q[n].mixed[i] / q[n].sum;
        }
  }
}
