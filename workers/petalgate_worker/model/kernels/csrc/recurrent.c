// The recurrences of hybrid models in float32, one token after another. recurrent/cpu_backend.py calls them.
//
// Each sequence's state is updated in place, so a token's result has the same bits in any batch.
#include <math.h>

#include "simd.h"

// A head's state is worked on this many vectors of columns at a time, which stay in the L1 cache.
#define COLUMN_TILE 4
#define CHANNEL_TILE 256
// Below this many values, waking a second thread costs more than it saves.
#define PARALLEL_FROM 16384

// `_CStep` in cpu_backend.py. Row i has the tokens from offsets[i] to offsets[i + 1], and its state in slots[i].
// After token t the state is also copied to the slot saved[t], unless that is negative.
typedef struct {
  const int64_t *offsets, *slots, *saved;
  int64_t rows;
} Step;

INLINE floats silu(floats x) {
  floats small = exp_or_zero(blend(x < 0, x, -x));
  return x * blend(x < 0, small, splat(1)) / (1 + small);
}

// A causal depthwise convolution. `weights` is [width, channels], and a state is the last width - 1 inputs.
// The channels are a multiple of LANES.
void convolve(const Step *step, float *states, int64_t slot_stride, const float *x, int64_t x_stride,
              const float *weights, const float *bias, float *out, int64_t channels, int64_t width, int64_t activate) {
#pragma omp parallel for collapse(2) schedule(dynamic) if (step->offsets[step->rows] * channels > PARALLEL_FROM)
  for (int64_t row = 0; row < step->rows; row++)
    for (int64_t first = 0; first < channels; first += CHANNEL_TILE)
      for (int64_t t = step->offsets[row]; t < step->offsets[row + 1]; t++) {
        float *state = states + step->slots[row] * slot_stride;
        int64_t end = MIN(first + CHANNEL_TILE, channels);
        for (int64_t c = first; c < end; c += LANES) {
          floats sum = bias ? LOAD(floats, bias + c) : splat(0);
          for (int64_t i = 0; i < width; i++) {
            floats input = LOAD(floats, (i < width - 1 ? state + i * channels : x + t * x_stride) + c);
            sum = fused(input, LOAD(floats, weights + i * channels + c), sum);
            if (i) store(state + (i - 1) * channels + c, input);
          }
          store(out + t * channels + c, activate ? silu(sum) : sum);
        }
        for (int64_t at = first; step->saved[t] >= 0 && at < (width - 1) * channels; at += channels)
          memcpy(states + step->saved[t] * slot_stride + at, state + at, (end - first) * sizeof *state);
      }
}

// `_CScan` in cpu_backend.py, and `Scan` in backend.py. Each input has a stride from one token to the next.
typedef struct {
  const float *queries, *keys, *values, *decays, *betas;
  int64_t query_stride, key_stride, value_stride, heads, key_heads, key_dim, value_dim, decay_dim, normalize;
  float scale;
} Scan;

// One token, for some columns of one head's state. `beta` is NULL for linear attention without the delta rule.
INLINE void update(const Scan *scan, float *state, const float *query, const float *key, const float *value,
                   const float *decay, const float *beta, float *out, int vectors) {
  int64_t step = scan->decay_dim > 1;
  floats added[COLUMN_TILE] = {0}, sums[COLUMN_TILE] = {0};
  for (int64_t i = 0; beta && i < scan->key_dim; i++) EACH(v, vectors)
    added[v] = fused(LOAD(floats, state + i * scan->value_dim + v * LANES), splat(key[i] * decay[i * step]), added[v]);
  EACH(v, vectors) added[v] = (LOAD(floats, value + v * LANES) - added[v]) * (beta ? *beta : 1);
  for (int64_t i = 0; i < scan->key_dim; i++) EACH(v, vectors) {
    float *at = state + i * scan->value_dim + v * LANES;
    floats updated = fused(added[v], splat(key[i]), LOAD(floats, at) * decay[i * step]);
    store(at, updated);
    sums[v] = fused(updated, splat(query[i]), sums[v]);
  }
  EACH(v, vectors) store(out + v * LANES, sums[v]);
}

static void rescale(const float *x, int64_t size, int normalize, float scale, float *out) {
  // Eight sums in a fixed order, so that the result does not depend on the width of the vectors.
  float squares[8] = {0}, sum = 1e-6f;
  for (int64_t i = 0; normalize && i < size; i += 8) EACH(j, 8) squares[j] += x[i + j] * x[i + j];
  EACH(j, 8) sum += squares[j];
  scale *= normalize ? 1 / sqrtf(sum) : 1;
#pragma omp simd
  for (int64_t i = 0; i < size; i++) out[i] = x[i] * scale;
}

// A state is [heads, key_dim, value_dim]. key_dim is a multiple of 8, and value_dim of LANES.
void scan(const Step *step, float *states, int64_t slot_stride, const Scan *scan, float *out) {
  int64_t key_dim = scan->key_dim, value_dim = scan->value_dim, size = key_dim * value_dim;
#pragma omp parallel for collapse(2) schedule(dynamic) if (step->offsets[step->rows] * scan->heads * size > PARALLEL_FROM)
  for (int64_t row = 0; row < step->rows; row++)
    for (int64_t head = 0; head < scan->heads; head++)
      for (int64_t t = step->offsets[row]; t < step->offsets[row + 1]; t++) {
        float *state = states + step->slots[row] * slot_stride + head * size, query[key_dim], key[key_dim];
        int64_t shared = head / (scan->heads / scan->key_heads) * key_dim, own = t * scan->heads + head, c = 0;
        rescale(scan->queries + t * scan->query_stride + shared, key_dim, scan->normalize, scan->scale, query);
        rescale(scan->keys + t * scan->key_stride + shared, key_dim, scan->normalize, 1, key);
        const float *value = scan->values + t * scan->value_stride + head * value_dim;
        const float *decay = scan->decays + own * scan->decay_dim, *beta = scan->betas ? scan->betas + own : NULL;
        for (; c + COLUMN_TILE * LANES <= value_dim; c += COLUMN_TILE * LANES)
          update(scan, state + c, query, key, value + c, decay, beta, out + own * value_dim + c, COLUMN_TILE);
        for (; c < value_dim; c += LANES)
          update(scan, state + c, query, key, value + c, decay, beta, out + own * value_dim + c, 1);
        if (step->saved[t] >= 0) memcpy(states + step->saved[t] * slot_stride + head * size, state, size * sizeof *state);
      }
}
