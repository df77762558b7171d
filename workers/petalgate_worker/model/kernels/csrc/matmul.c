// Products of float32 activations with matrices that stay in their block format. kernels/matmul.py calls it.
//
// A tile of the matrix is unpacked once, with one row in each lane, and multiplied with every token. For integer
// formats the activations are rounded to 8 bits, with a scale for each 32 columns. Integer sums are exact and float
// sums run in column order, so a token's result has the same bits in any batch and with any number of threads.
#include <omp.h>
#include <stdlib.h>

#include "unpack.h"
#include "unpack_grids.h"

// Tokens that share the loads of a tile's codes.
#define TOKEN_TILE 4
// The most tokens that share the unpacking of a tile, and the bytes of activations that should stay in the L2 cache.
#define MAX_TOKENS 128
#define ACTIVATION_BYTES (400 << 10)
// Below this many multiplications, waking a second thread costs more than it saves.
#define PARALLEL_FROM (1 << 17)

typedef enum { SUPER_BLOCKS, BLOCKS, FLOATS } Kind;

// One token's activations for the columns of one tile.
typedef union {
  struct {
    int8_t q[CODE_COLUMNS];
    float scales[8], scaled_sums[8];
    int16_t sums_16[16];
  };
  float x[FLOAT_COLUMNS];
} Activations;

typedef void Multiply(const Tile *tile, int columns, const Activations *x, int tokens, floats *sums);

// Gives the scale, which is not finite if a value is not.
INLINE float round_to_bytes(const float *x, int8_t *q, int count) {
  int32_t peak_bits = 0;
#pragma omp simd reduction(max : peak_bits)
  for (int i = 0; i < count; i++) {
    int32_t size = LOAD(int32_t, x + i) & INT32_MAX;
    peak_bits = size > peak_bits ? size : peak_bits;
  }
  float peak = LOAD(float, &peak_bits), inverse = peak > 1e-30f ? 127 / peak : 0;
#pragma omp simd
  for (int i = 0; i < count; i++) {
    // Adding 1.5 * 2^23 leaves the nearest integer in the lowest bits.
    union { float value; int32_t bits; } rounded = {x[i] * inverse + 12582912.0f};
    q[i] = (int8_t)rounded.bits;
  }
  return peak / 127;
}

INLINE int16_t sum_bytes(const int8_t *q, int count) {
  int16_t sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < count; i++) sum += q[i];
  return sum;
}

static void round_activations(const float *x, int columns, Activations *out) {
  for (int run = 0; run < columns / 32; run++) {
    out->scales[run] = round_to_bytes(x + 32 * run, out->q + 32 * run, 32);
    EACH(i, 2) out->sums_16[2 * run + i] = sum_bytes(out->q + 32 * run + 16 * i, 16);
    out->scaled_sums[run] = out->scales[run] * (out->sums_16[2 * run] + out->sums_16[2 * run + 1]);
  }
}

INLINE ints dot_group(const Tile *tile, const int8_t *q, int group, int size, int bits, words scale) {
  const words *low = tile->codes[0] + group * size / 4, *high = tile->codes[1] + group * size / 4;
  q += group * size;
  if (bits <= DOT_BITS) return dot_bytes(low, q, size / 4, bits, scale);
  return dot_bytes(low, q, size / 4, 4, scale) + 16 * dot_bytes(high, q, size / 4, 4, scale);
}

// One token's sums within a super-block.
typedef struct { floats dots, mins; } Sums;

INLINE void add_run(const Tile *tile, const Activations *x, int run, int bits, int size, Sums *sums) {
  ints dot = {0};
  EACH(i, 32 / size) dot += dot_group(tile, x->q, run * 32 / size + i, size, bits, tile->scales[run * 32 / size + i]);
  floats scale = splat(x->scales[run]);
  words pair_sums = splat_word(x->sums_16 + 2 * run);
  sums->dots = fused(to_floats(dot), scale, sums->dots);
  if (size == 32) sums->mins = fused(tile->mins[run], splat(x->scaled_sums[run]), sums->mins);
  else sums->mins = fused(to_floats(dot_shorts(tile->min_pairs[run], pair_sums)), scale, sums->mins);
}

INLINE floats total(const Tile *tile, Sums sums) { return fused(tile->d[0], sums.dots, -tile->dmin[0] * sums.mins); }

INLINE void multiply_tile(const Tile *tile, int columns, const Activations *x, floats *sums, int tokens,
                          Kind kind, int bits, int size) {
  floats held[TOKEN_TILE];
  EACH(t, tokens) held[t] = sums[t];
  if (kind == SUPER_BLOCKS) {
    Sums within[TOKEN_TILE] = {0};
    for (int run = 0; run < CODE_COLUMNS / 32; run++) EACH(t, tokens) add_run(tile, x + t, run, bits, size, within + t);
    EACH(t, tokens) held[t] += total(tile, within[t]);
  } else if (kind == BLOCKS) {
    for (int run = 0; run < columns / 32; run++) EACH(t, tokens) {
      floats dot = to_floats(dot_group(tile, x[t].q, run, 32, bits, multiplier(1 + (ints){0})));
      held[t] = fused(tile->d[run] * x[t].scales[run], dot, held[t]);
      held[t] = fused(-tile->dmin[run], splat(x[t].scaled_sums[run]), held[t]);
    }
  } else {
    // Two sums for each token, so that a multiply-add need not wait for the one before.
    floats partial[2][TOKEN_TILE] = {0};
    for (int column = 0; column < columns; column += 4) EACH(i, 4) EACH(t, tokens)
      partial[i % 2][t] = fused(tile->weights[column + i], splat(x[t].x[column + i]), partial[i % 2][t]);
    EACH(t, tokens) held[t] += partial[0][t] + partial[1][t];
  }
  EACH(t, tokens) sums[t] = held[t];
}

#define MULTIPLY(kind, bits, size)                                                                       \
  static void multiply_##kind##_##bits##_##size(const Tile *tile, int columns, const Activations *x,     \
                                                int tokens, floats *sums) {                              \
    int t = 0;                                                                                           \
    for (; t + TOKEN_TILE <= tokens; t += TOKEN_TILE)                                                    \
      multiply_tile(tile, columns, x + t, sums + t, TOKEN_TILE, kind, bits, size);                       \
    for (; t < tokens; t++) multiply_tile(tile, columns, x + t, sums + t, 1, kind, bits, size);          \
  }

MULTIPLY(SUPER_BLOCKS, 4, 16)
MULTIPLY(SUPER_BLOCKS, 6, 16)
MULTIPLY(SUPER_BLOCKS, 7, 16)
MULTIPLY(SUPER_BLOCKS, 4, 32)
MULTIPLY(SUPER_BLOCKS, 5, 32)
MULTIPLY(SUPER_BLOCKS, 8, 32)
MULTIPLY(BLOCKS, 4, 32)
MULTIPLY(BLOCKS, 5, 32)
MULTIPLY(BLOCKS, 8, 32)
MULTIPLY(FLOATS, 32, 1)

// The same arithmetic for one token, in the two formats of a Q4_K_M file. Each part is multiplied as soon as it is
// unpacked, so that the tile stays in registers.
typedef floats MultiplyOne(const Source *source, const Activations *x);

#define MULTIPLY_ONE(name, read_header, parts, bits, size)                                    \
  static floats multiply_one_##name(const Source *source, const Activations *x) {             \
    const uint8_t *block = super_block(source);                                               \
    Tile tile;                                                                                \
    Sums sums = {0};                                                                          \
    read_header(source, block, &tile);                                                        \
    EACH(part, parts) {                                                                       \
      read_##name##_part(source, block, &tile, part);                                         \
      EACH(run, 8 / parts) add_run(&tile, x, part * 8 / parts + run, bits, size, &sums);      \
    }                                                                                         \
    return total(&tile, sums);                                                                \
  }

MULTIPLY_ONE(Q4_K, read_k_header, 4, 4, 32)
MULTIPLY_ONE(Q6_K, read_Q6_K_header, 2, 6, 16)

typedef struct {
  const char *name;
  Kind kind;
  Unpack *unpack;
  Multiply *multiply;
  MultiplyOne *multiply_one;
} Format;

// With the bits of an unpacked code, and the columns that share a scale.
#define FORMAT(name, kind, bits, size, ...) {#name, kind, unpack_##name, multiply_##kind##_##bits##_##size, __VA_ARGS__}

static const Format formats[] = {
    FORMAT(F32, FLOATS, 32, 1),
    FORMAT(F16, FLOATS, 32, 1),
    FORMAT(BF16, FLOATS, 32, 1),
    FORMAT(FP8, FLOATS, 32, 1),
    FORMAT(NF4, FLOATS, 32, 1),
    FORMAT(Q4_0, BLOCKS, 4, 32),
    FORMAT(Q4_1, BLOCKS, 4, 32),
    FORMAT(INT4, BLOCKS, 4, 32),
    FORMAT(Q5_0, BLOCKS, 5, 32),
    FORMAT(Q5_1, BLOCKS, 5, 32),
    FORMAT(MXFP4, BLOCKS, 5, 32),
    FORMAT(Q8_0, BLOCKS, 8, 32),
    FORMAT(IQ4_NL, BLOCKS, 8, 32),
    FORMAT(INT8, BLOCKS, 8, 32),
    FORMAT(Q2_K, SUPER_BLOCKS, 4, 16),
    FORMAT(Q3_K, SUPER_BLOCKS, 4, 16),
    FORMAT(Q4_K, SUPER_BLOCKS, 4, 32, multiply_one_Q4_K),
    FORMAT(Q5_K, SUPER_BLOCKS, 5, 32),
    FORMAT(Q6_K, SUPER_BLOCKS, 6, 16, multiply_one_Q6_K),
    FORMAT(IQ4_XS, SUPER_BLOCKS, 8, 32),
    FORMAT(IQ1_S, SUPER_BLOCKS, 7, 16),
    FORMAT(IQ1_M, SUPER_BLOCKS, 7, 16),
    FORMAT(IQ2_XXS, SUPER_BLOCKS, 7, 16),
    FORMAT(IQ2_XS, SUPER_BLOCKS, 7, 16),
    FORMAT(IQ2_S, SUPER_BLOCKS, 7, 16),
    FORMAT(IQ3_XXS, SUPER_BLOCKS, 7, 16),
    FORMAT(IQ3_S, SUPER_BLOCKS, 7, 16),
};

// NULL for a format that has no kernel.
const Format *find_format(const char *name) {
  for (size_t i = 0; i < sizeof formats / sizeof *formats; i++)
    if (!strcmp(formats[i].name, name)) return formats + i;
  return NULL;
}

// `PackedWeight` in model/block_formats.py. Either order may be NULL.
typedef struct {
  const Format *format;
  const uint8_t *data;
  const void *table;
  const int32_t *row_order, *column_order;
  int64_t rows, row_bytes, block_size, block_bytes;
} Matrix;

INLINE int64_t tile_columns(const Matrix *matrix) {
  return matrix->format->kind == FLOATS ? FLOAT_COLUMNS : CODE_COLUMNS;
}

// The results of LANES rows, or of the last few, which are first copied to `padding`. Token t's go to row t of
// `outputs`, or to row `targets[t]`.
static void multiply_rows(const Matrix *matrix, int64_t first_row, int64_t columns, const Activations *x, int tokens,
                          const float *bias, float *outputs, int64_t out_stride, const int32_t *targets, int add,
                          uint8_t *padding) {
  int64_t rows = MIN(LANES, matrix->rows - first_row), width = tile_columns(matrix);
  Source source = {matrix->data + first_row * matrix->row_bytes, matrix->row_bytes, matrix->block_size,
                   matrix->block_bytes, matrix->table, 0, 0};
  if (rows < LANES) {
    memset(padding, 0, LANES * matrix->row_bytes);
    source.rows = memcpy(padding, source.rows, rows * matrix->row_bytes);
  }
  Tile tile;
  floats sums[MAX_TOKENS];
  memset(sums, 0, tokens * sizeof *sums);
  for (; source.first_column < columns; source.first_column += width, x += tokens) {
    if (tokens == 1 && matrix->format->multiply_one) {
      sums[0] += matrix->format->multiply_one(&source, x);
      continue;
    }
    source.columns = MIN(width, columns - source.first_column);
    matrix->format->unpack(&source, &tile);
    matrix->format->multiply(&tile, source.columns, x, tokens, sums);
  }
  for (int t = 0; t < tokens; t++) {
    float *out = outputs + (targets ? targets[t] : t) * out_stride;
    if (rows == LANES && !matrix->row_order) {
      floats result = bias ? sums[t] + LOAD(floats, bias + first_row) : sums[t];
      store(out + first_row, add ? LOAD(floats, out + first_row) + result : result);
      continue;
    }
    for (int i = 0; i < rows; i++) {
      int64_t row = matrix->row_order ? matrix->row_order[first_row + i] : first_row + i;
      float result = bias ? sums[t][i] + bias[row] : sums[t][i];
      out[row] = add ? out[row] + result : result;
    }
  }
}

INLINE int64_t tile_count(const Matrix *matrix, int64_t columns) {
  return (columns + tile_columns(matrix) - 1) / tile_columns(matrix);
}

INLINE void prepare(const Matrix *matrix, const float *token, int64_t columns, int64_t tile, Activations *out) {
  int64_t first = tile * tile_columns(matrix), count = MIN(tile_columns(matrix), columns - first);
  float ordered[CODE_COLUMNS];
  for (int i = 0; matrix->column_order && i < count; i++) ordered[i] = token[matrix->column_order[first + i]];
  const float *values = matrix->column_order ? ordered : token + first;
  if (matrix->format->kind == FLOATS) memcpy(out->x, values, count * sizeof *values);
  else round_activations(values, count, out);
}

// Every thread calls it. `out` is [tiles, tokens].
static void prepare_all(const Matrix *matrix, const float *x, int64_t columns, int tokens, Activations *out) {
  int64_t tiles = tile_count(matrix, columns);
#pragma omp for collapse(2)
  for (int t = 0; t < tokens; t++)
    for (int64_t tile = 0; tile < tiles; tile++) prepare(matrix, x + t * columns, columns, tile, out + tile * tokens + t);
}

// Whether two matrices of one input take the same prepared activations.
INLINE int prepared_alike(const Matrix *a, const Matrix *b) {
  return tile_columns(a) == tile_columns(b) && a->column_order == b->column_order;
}

INLINE int64_t chunk_tokens(int64_t tiles) {
  return MAX(32, MIN(ACTIVATION_BYTES / (tiles * (int64_t)sizeof(Activations)) / 16 * 16, MAX_TOKENS));
}

// out = x @ the matrices, side by side, + bias; or with `add`, out += that. The bias may be NULL.
// Gives 0 if there is no memory to work in.
int matmul(const Matrix *matrices, int64_t count, const float *bias, int64_t columns, const float *x, float *out,
           int64_t tokens, int64_t add) {
  int64_t all_rows = 0, tiles = 1, padding_bytes = 0;
  for (const Matrix *matrix = matrices; matrix < matrices + count; matrix++) {
    all_rows += matrix->rows, tiles = MAX(tiles, tile_count(matrix, columns));
    padding_bytes += matrix->rows % LANES ? LANES * matrix->row_bytes : 0;
  }
  int64_t chunk = MIN(tokens, chunk_tokens(tiles));
  Activations *prepared = malloc(chunk * tiles * sizeof *prepared + padding_bytes + 1);
  if (!prepared) return 0;
#pragma omp parallel if (all_rows * columns * tokens > PARALLEL_FROM)
  for (int64_t token = 0; token < tokens; token += chunk) {
    int64_t offset = 0, some = MIN(chunk, tokens - token);
    uint8_t *padding = (uint8_t *)(prepared + chunk * tiles);
    for (const Matrix *matrix = matrices; matrix < matrices + count; offset += matrix++->rows) {
      if (matrix == matrices || !prepared_alike(matrix, matrix - 1)) {
        if (token || matrix != matrices) {
#pragma omp barrier
        }
        prepare_all(matrix, x + token * columns, columns, some, prepared);
      }
#pragma omp for schedule(guided, 2) nowait
      for (int64_t row = 0; row < matrix->rows; row += LANES)
        multiply_rows(matrix, row, columns, prepared, some, bias ? bias + offset : NULL,
                      out + token * all_rows + offset, all_rows, NULL, add, padding);
      padding += matrix->rows % LANES ? LANES * matrix->row_bytes : 0;
    }
  }
  free(prepared);
  return 1;
}

// Some inputs of one expert, and which of that many parts of its rows are multiplied with them.
typedef struct { int32_t expert, first, inputs, part, parts; } Task;

// A thread takes a whole expert if there are enough of them. Otherwise their rows are cut to make this many tasks.
#define TASKS_PER_THREAD 4

// Sorts the inputs by expert into `order`, and gives the number of tasks. `ends` has a zero for each expert, and one.
static int64_t plan_tasks(const int64_t *chosen, int64_t inputs, int64_t experts, int64_t chunk, int64_t wanted,
                          int32_t *ends, int32_t *order, Task *tasks) {
  int64_t chunks = 0, count = 0;
  for (int64_t i = 0; i < inputs; i++) ends[chosen[i] + 1]++;
  for (int64_t e = 1; e <= experts; e++) chunks += (ends[e] + chunk - 1) / chunk, ends[e] += ends[e - 1];
  for (int64_t i = 0; i < inputs; i++) order[ends[chosen[i]]++] = i;
  for (int32_t e = 0, parts = (wanted + chunks - 1) / chunks; e < experts; e++)
    for (int32_t first = e ? ends[e - 1] : 0; first < ends[e]; first += chunk)
      for (int32_t part = 0; part < parts; part++)
        tasks[count++] = (Task){e, first, MIN(chunk, ends[e] - first), part, parts};
  return count;
}

// out[i] = x[i / repeats] @ the matrices of expert chosen[i], side by side, + its bias. Each expert has `count`
// matrices, like the first expert's in all but their data. Only those that were chosen are read.
// Gives 0 if there is no memory to work in, and -1 if there is no such expert.
int grouped_matmul(const Matrix *matrices, int64_t count, int64_t experts, const float *biases, int64_t columns,
                   const float *x, const int64_t *chosen, float *out, int64_t inputs, int64_t repeats) {
  for (int64_t i = 0; i < inputs; i++)
    if (chosen[i] < 0 || chosen[i] >= experts) return -1;
  int64_t all_rows = 0, tiles = 1, padding_bytes = 0;
  for (const Matrix *matrix = matrices; matrix < matrices + count; matrix++) {
    all_rows += matrix->rows, tiles = MAX(tiles, tile_count(matrix, columns));
    padding_bytes = MAX(padding_bytes, LANES * matrix->row_bytes);
  }
  int64_t threads = all_rows * columns * inputs > PARALLEL_FROM ? omp_get_max_threads() : 1;
  int64_t chunk = MIN(inputs, chunk_tokens(tiles)), wanted = threads > 1 ? TASKS_PER_THREAD * threads : 1;
  int64_t thread_bytes = (chunk * tiles * sizeof(Activations) + padding_bytes) / CACHE_LINE * CACHE_LINE + CACHE_LINE;
  int32_t *ends = calloc(experts + 1 + inputs, sizeof *ends);
  Task *tasks = malloc((inputs + wanted) * sizeof *tasks);
  uint8_t *scratch = malloc(threads * thread_bytes);
  int allocated = ends && tasks && scratch;
  int32_t *order = allocated ? ends + experts + 1 : NULL;
  int64_t total = allocated ? plan_tasks(chosen, inputs, experts, chunk, wanted, ends, order, tasks) : 0;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (const Task *task = tasks; task < tasks + total; task++) {
    Activations *prepared = (Activations *)(scratch + omp_get_thread_num() * thread_bytes);
    const Matrix *own = matrices + task->expert * count;
    int64_t offset = 0;
    for (const Matrix *matrix = own; matrix < own + count; offset += matrix++->rows) {
      for (int t = 0; t < task->inputs && (matrix == own || !prepared_alike(matrix, matrix - 1)); t++)
        for (int64_t tile = 0; tile < tile_count(matrix, columns); tile++)
          prepare(matrix, x + order[task->first + t] / repeats * columns, columns, tile,
                  prepared + tile * task->inputs + t);
      int64_t row_tiles = (matrix->rows + LANES - 1) / LANES;
      for (int64_t i = row_tiles * task->part / task->parts; i < row_tiles * (task->part + 1) / task->parts; i++)
        multiply_rows(matrix, i * LANES, columns, prepared, task->inputs,
                      biases ? biases + task->expert * all_rows + offset : NULL, out + offset, all_rows,
                      order + task->first, 0, (uint8_t *)(prepared + chunk * tiles));
    }
  }
  free(ends), free(tasks), free(scratch);
  return allocated;
}
