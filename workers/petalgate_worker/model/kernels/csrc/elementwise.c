// Float32 kernels for what lies between a block's matrix products. kernels/elementwise.py loads them.
// Every array is contiguous, and no row's result depends on another row.
#include <math.h>
#include <stdint.h>

#define LANES 8
// Below this many values, waking a second thread costs more than it saves.
#define PARALLEL_FROM 16384

typedef float lanes __attribute__((vector_size(4 * LANES), aligned(4)));

#ifdef __clang__
#define SHUFFLE(v, ...) __builtin_shufflevector(v, v, __VA_ARGS__)
#else
// GCC has __builtin_shufflevector only from version 12.
#define SHUFFLE(v, ...) __builtin_shuffle(v, (int32_t __attribute__((vector_size(4 * LANES)))){__VA_ARGS__})
#endif

// exp(x) for x <= 0, within an ulp. libm's expf would not vectorise. A NaN stays NaN.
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

static inline void normalize(const float *values, const float *weight, float *out, int64_t size, float epsilon) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < size; i++) squares += values[i] * values[i];
  float scale = 1 / sqrtf(squares / size + epsilon);
#pragma omp simd
  for (int64_t i = 0; i < size; i++) out[i] = values[i] * scale * weight[i];
}

void rms_norm(const float *x, const float *weight, float *out, int64_t rows, int64_t size, float epsilon) {
#pragma omp parallel for if (rows * size > PARALLEL_FROM)
  for (int64_t row = 0; row < rows; row++) normalize(x + row * size, weight, out + row * size, size, epsilon);
}

// RMSNorm, in place, of the first `heads` heads of `dim` values in each row. Each head has weights of its own.
void head_norm(float *x, int64_t rows, const float *weights, int64_t size, int64_t heads, int64_t dim, float epsilon) {
#pragma omp parallel for if (rows * size > PARALLEL_FROM)
  for (int64_t row = 0; row < rows; row++)
    for (int64_t at = 0; at < heads * dim; at += dim)
      normalize(x + row * size + at, weights + at, x + row * size + at, dim, epsilon);
}

// SwiGLU: out = silu(gate) * up, where each row of x is `size` values of gate and then as many of up.
void silu_gate(const float *x, float *out, int64_t rows, int64_t size) {
#pragma omp parallel for if (rows * size > PARALLEL_FROM)
  for (int64_t row = 0; row < rows; row++) {
    const float *gate = x + 2 * row * size;
#pragma omp simd
    for (int64_t i = 0; i < size; i++) {
      float small = exp_negative(-fabsf(gate[i]));
      out[row * size + i] = gate[i] * (gate[i] < 0 ? small : 1) / (1 + small) * gate[size + i];
    }
  }
}

// GeGLU: the same with GELU's tanh form, which is x * sigmoid(z).
void gelu_gate(const float *x, float *out, int64_t rows, int64_t size) {
#pragma omp parallel for if (rows * size > PARALLEL_FROM)
  for (int64_t row = 0; row < rows; row++) {
    const float *gate = x + 2 * row * size;
#pragma omp simd
    for (int64_t i = 0; i < size; i++) {
      float z = 1.5957691216f * gate[i] * (1 + 0.044715f * gate[i] * gate[i]), small = exp_negative(-fabsf(z));
      out[row * size + i] = gate[i] * (z < 0 ? small : 1) / (1 + small) * gate[size + i];
    }
  }
}

// For each row of `logits`, which it overwrites: the `top_k` best experts and their softmax weights. With
// `normalize`, those add up to 1.
void route(float *logits, int64_t *chosen, float *weights, int64_t rows, int64_t experts, int64_t top_k,
           int64_t normalize) {
#pragma omp parallel for if (rows * experts > PARALLEL_FROM)
  for (int64_t row = 0; row < rows; row++) {
    float *shares = logits + row * experts, *own = weights + row * top_k, top = shares[0], all = 0, kept = 0;
    for (int64_t i = 0; i < experts; i++) top = shares[i] > top ? shares[i] : top;
#pragma omp simd reduction(+ : all)
    for (int64_t i = 0; i < experts; i++) all += shares[i] = exp_negative(shares[i] - top);
    for (int64_t k = 0; k < top_k; k++) {
      int64_t best = 0;
      for (int64_t i = 1; i < experts; i++) best = shares[i] > shares[best] ? i : best;
      chosen[row * top_k + k] = best, kept += own[k] = shares[best], shares[best] = -1;
    }
    // A NaN among the logits must reach the weights.
    for (int64_t k = 0; k < top_k; k++) own[k] /= normalize ? kept + 0 * all : all;
  }
}

// Adds `count` consecutive rows of x to each row of `out`, each times its weight, or times the sigmoid of that.
void combine(const float *x, const float *weights, float *out, int64_t rows, int64_t count, int64_t size,
             int64_t sigmoid) {
#pragma omp parallel for if (rows * size > PARALLEL_FROM)
  for (int64_t row = 0; row < rows; row++)
    for (int64_t k = row * count; k < (row + 1) * count; k++) {
      float small = exp_negative(-fabsf(weights[k]));
      float weight = sigmoid ? (weights[k] < 0 ? small : 1) / (1 + small) : weights[k];
#pragma omp simd
      for (int64_t i = 0; i < size; i++) out[row * size + i] += weight * x[k * size + i];
    }
}

// Rotates each group of `block` values by a Hadamard matrix, and scales each row to a peak of 1.
void spread(const float *x, float *out, float *peaks, int64_t rows, int64_t size, int64_t block) {
#pragma omp parallel for if (rows * size > PARALLEL_FROM)
  for (int64_t row = 0; row < rows; row++) {
    float *values = out + row * size, peak = 1e-12f;
    for (int64_t i = 0; i < size; i += LANES) {
      lanes v = *(const lanes *)(x + row * size + i);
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
    peaks[row] = peak / sqrtf(block) + poison;
  }
}
