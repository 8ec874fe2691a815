/* y = x @ W.T + bias, for float32 x (rows, inputs) with a row for each token.
 *
 * Each weight multiplies a whole tile of rows while it is in a register. That is why verifying a
 * few tokens costs much less than a few passes. A row is rounded by itself, and its blocks are
 * summed from the first to the last, so the product is batch-invariant.
 */
#include "panels.h"

enum { BATCH = 72 }; /* rows that share one reading of the weights from memory */
enum { PREFETCH_BYTES = 6144 };
enum { SMALLEST_TASK_BYTES = 32768 };

#define LARGEST_INT16 32639.f /* for INT16 it bounds a block's L2 norm: see `quantize.c` */

/* One block of one row, rounded, is some words of inputs and then this. */
typedef struct {
    float scale;
    int32_t first_sums; /* starting from these cancels the weights' offset */
} Trailer;

INLINE int64_t row_block_words(Format format) { return sweeps(format) * block_words(format); }
INLINE int64_t row_block_size(Format format) { return row_block_words(format) + 2; } /* in words */

/* Rounding the rows */

INLINE float row_scale(Format format, const Floats *block) {
    int64_t vectors = block_inputs(format) / LANES;
    Floats magnitudes = (Floats){0} + 1e-30f;
    EACH(i, vectors) magnitudes = larger(absolute(block[i]), magnitudes);
    float largest = largest_lane(magnitudes);
    if (is_quantized(format)) { /* no sum can overflow; `mix` has spread any NaN to an end */
        float any_nan = 0 * block[0][0] + 0 * block[vectors - 1][0];
        return largest / (takes_bytes(format) ? 127 : LARGEST_INT16) + any_nan;
    }
    float inverse = 1 / largest; /* so that no square overflows */
    Floats squares = {0};
    EACH(i, vectors) squares += (block[i] * inverse) * (block[i] * inverse);
    return largest * (__builtin_sqrtf(sum_of_lanes(squares) + 1e-3f) / LARGEST_INT16);
}

INLINE int32_t first_sums(Format format, const Ints *steps) {
    Ints by_lane = {0};
    int32_t pairs[2] = {0}; /* for the first two bytes of each word, and for the last two */
    EACH(i, block_inputs(format) / LANES) by_lane -= weight_offset(format) * steps[i];
    EACH(lane, LANES) pairs[lane / 2 % 2] += by_lane[lane];
    return SHORT_SUMS ? (uint16_t)pairs[0] | (uint32_t)pairs[1] << 16 : pairs[0] + pairs[1];
}

/* The row has `left` inputs from `x` on. */
INLINE void round_block(Format format, const float *x, int64_t left, int32_t *words) {
    int64_t count = block_inputs(format);
    Floats block[LONGEST_BLOCK / LANES];
    Ints steps[LONGEST_BLOCK / LANES];
    Trailer trailer = {1, 0};
    EACH_VECTOR(i, count) block[i / LANES] = i < left ? load(x + i, left - i) : (Floats){0};
    if (is_quantized(format)) mix(block, count);

    if (format == BF16) {
        EACH(i, count / LANES) steps[i] = (Ints)nearest_bf16(block[i]) >> 16;
    } else {
        float scale = row_scale(format, block);
        float inverse = 1 / scale;
        EACH(i, count / LANES) steps[i] = nearest_int(block[i] * inverse);
        trailer.scale = is_quantized(format) ? scale / MIXED : scale;
        trailer.first_sums = first_sums(format, steps);
    }

    int8_t bytes[LONGEST_BLOCK];
    int16_t shorts[LONGEST_BLOCK];
    if (takes_bytes(format)) EACH(i, count) bytes[i] = ((int32_t *)steps)[i];
    else EACH(i, count) shorts[i] = ((int32_t *)steps)[i];
    memcpy(words, takes_bytes(format) ? (void *)bytes : shorts, 4 * row_block_words(format));
    memcpy(words + row_block_words(format), &trailer, sizeof trailer);
}

/* Up to BATCH rows. They are divided evenly among the tiles. */
typedef struct {
    const Matrix *matrix;
    const float *x;
    float *y;
    int64_t y_width;
    int32_t *rounded; /* for each tile: (blocks, its rows, row_block_size) */
    int64_t rows, tiles, blocks;
} Product;

INLINE int64_t top_row(const Product *product, int64_t tile) {
    return tile * product->rows / product->tiles;
}

INLINE void round_tile(Format format, const Product *product, int64_t tile) {
    int64_t inputs = product->matrix->inputs;
    int64_t top = top_row(product, tile);
    int64_t rows = top_row(product, tile + 1) - top;
    int32_t *words = product->rounded + top * product->blocks * row_block_size(format);
    for (int64_t input = 0; input < inputs; input += block_inputs(format)) EACH(row, rows) {
        round_block(format, product->x + (top + row) * inputs + input, inputs - input, words);
        words += row_block_size(format);
    }
}

/* Multiplying one panel by one tile */

INLINE Ints weights_for_sweep(Format format, Ints word, int sweep) {
    if (format == INT4) return (Ints)((UnsignedShorts)word >> (4 * sweep)) & 0x0f0f0f0f;
    if (sweeps(format) == 2) return (Ints)((Shorts)((UnsignedShorts)word << (sweep ? 0 : 8)) >> 8);
    return word;
}

INLINE Ints dot(Format format, Ints sums, Ints weights, int32_t x) {
#ifdef HAS_BF16
    if (format == BF16) return dot_bf16(sums, weights, x);
#endif
    return takes_bytes(format) ? dot_int8(sums, weights, x) : dot_int16(sums, weights, x);
}

INLINE Floats block_result(Format format, Ints sums) {
    if (format == BF16) return (Floats)sums;
    return to_floats(SHORT_SUMS && format == INT4 ? widen_sums(sums) : sums);
}

typedef struct {
    const Ints *weights;
    const int32_t *rounded;
    volatile Floats (*totals)[2]; /* (rows, 2); volatile leaves the registers to the sums */
    int64_t words;                /* of weights, for one output */
    const char *ahead;            /* where to prefetch from */
    int64_t tiles;                /* how many share the prefetching */
} Tile;

#define EACH_SUM UNROLLED EACH(row, rows) UNROLLED EACH(half, 2)
#define ROW(row) (tile.rounded + (row) * row_block_size(format))
#define TRAILER(row) ((const Trailer *)(ROW(row) + row_block_words(format)))

INLINE void multiply_tile(Format format, int rows, Tile tile) {
    /* How far prefetching moves on. */
    int64_t block_stride = (1 + 2 * block_words(format)) * sizeof(Ints) / tile.tiles;
    int64_t word_stride = 2 * sizeof(Ints) / sweeps(format) / tile.tiles;
    EACH_SUM tile.totals[row][half] = (Floats){0};
    for (int64_t left = tile.words; left > 0; left -= block_words(format)) {
        int64_t words = smaller(left, block_words(format));
        const char *ahead = tile.ahead;
        Ints sums[TILE][2];
        EACH_SUM sums[row][half] = repeated(weight_offset(format) ? TRAILER(row)->first_sums : 0);
        UNROLLED EACH(sweep, sweeps(format)) {
            _Pragma("GCC unroll 1") EACH(word, words) {
                EACH(line, divide_up(2 * sizeof(Ints), 64 * sweeps(format)))
                    __builtin_prefetch(ahead + 64 * line);
                ahead += word_stride;
                const Ints *stored = tile.weights + 1 + 2 * word;
                Ints weights[2];
                EACH(half, 2) weights[half] = weights_for_sweep(format, stored[half], sweep);
                EACH_SUM sums[row][half] = dot(format, sums[row][half], weights[half],
                                               ROW(row)[word * sweeps(format) + sweep]);
            }
        }
        __builtin_prefetch(ahead);
        UnsignedInts pairs = (UnsignedInts)tile.weights[0];
        Floats scales[2] = {(Floats)(pairs << 16), (Floats)(pairs & 0xffff0000)};
        EACH_SUM tile.totals[row][half] +=
            block_result(format, sums[row][half]) * (scales[half] * TRAILER(row)->scale);
        tile.weights += 1 + 2 * words;
        tile.rounded += rows * row_block_size(format);
        tile.ahead += block_stride;
    }
}

INLINE void multiply_panel(Format format, const Product *product, int64_t panel) {
    const Matrix *matrix = product->matrix;
    int64_t bytes = panel_bytes(format, matrix->inputs);
    const char *weights = matrix->panels + panel * bytes;
    int64_t output = panel * PANEL;
    int64_t outputs = smaller(PANEL, matrix->outputs - output);
    EACH(index, product->tiles) {
        int64_t top = top_row(product, index);
        int64_t rows = top_row(product, index + 1) - top;
        Floats totals[TILE][2] __attribute__((aligned(64)));
        /* A single tile prefetches just ahead of itself. Several tiles divide the next panel
         * between them, so that memory stays busy during all their arithmetic. */
        int64_t share_of_next = bytes + index * bytes / product->tiles;
        int64_t ahead = product->tiles == 1 ? PREFETCH_BYTES : share_of_next;
        Tile tile = {
            .weights = (const Ints *)weights,
            .rounded = product->rounded + top * product->blocks * row_block_size(format),
            .totals = totals,
            .words = stored_words(format, matrix->inputs),
            .ahead = weights + ahead,
            .tiles = product->tiles,
        };
        /* Sums stay in registers only if the compiler knows how many rows there are. */
#define IF_ROWS(n) if (n <= TILE && rows == n) multiply_tile(format, n <= TILE ? n : 1, tile);
        IF_ROWS(1) IF_ROWS(2) IF_ROWS(3) IF_ROWS(4) IF_ROWS(5) IF_ROWS(6)
        IF_ROWS(7) IF_ROWS(8) IF_ROWS(9) IF_ROWS(10) IF_ROWS(11) IF_ROWS(12)
        EACH(row, rows) {
            float *y = product->y + (top + row) * product->y_width + output;
            if (outputs == PANEL) memcpy(y, totals[row], sizeof totals[row]);
            else memcpy(y, totals[row], outputs * sizeof(float));
            if (matrix->bias) EACH(i, outputs) y[i] += matrix->bias[output + i];
        }
    }
}

/* Each format gets its own copy of the code, with its sizes as constants. */
#ifdef HAS_BF16
#define SIXTEEN_BITS BF16
#else
#define SIXTEEN_BITS INT16
#endif
#define TASK(name, function) \
    static void name(const void *arguments, int64_t first, int64_t end) { \
        const Product *product = arguments; \
        for (int64_t index = first; index < end; index++) { \
            if (product->matrix->format == INT4) function(INT4, product, index); \
            else if (product->matrix->format == INT8) function(INT8, product, index); \
            else function(SIXTEEN_BITS, product, index); \
        } \
    }
TASK(round_tiles, round_tile)
TASK(multiply_panels, multiply_panel)

static void multiply_part(const Matrix *matrix, const float *x, float *y, int64_t rows,
                          int64_t y_width) {
    Format format = matrix->format;
    int64_t blocks = divide_up(matrix->inputs, block_inputs(format));
    int64_t panels_a_task = divide_up(SMALLEST_TASK_BYTES, panel_bytes(format, matrix->inputs));
    int64_t batches = divide_up(rows, BATCH);
    int32_t *rounded = malloc(smaller(rows, BATCH) * blocks * row_block_size(format) * 4);
    EACH(batch, batches) {
        int64_t top = batch * rows / batches;
        int64_t count = (batch + 1) * rows / batches - top;
        Product product = {
            .matrix = matrix,
            .x = x + top * matrix->inputs,
            .y = y + top * y_width,
            .y_width = y_width,
            .rounded = rounded,
            .rows = count,
            .tiles = divide_up(count, TILE),
            .blocks = blocks,
        };
        in_parallel(round_tiles, &product, product.tiles, 1);
        in_parallel(multiply_panels, &product, divide_up(matrix->outputs, PANEL), panels_a_task);
    }
    free(rounded);
}

void multiply(const Matrix *matrix, const float *x, float *y, int64_t rows) {
    int64_t width = all_outputs(matrix);
    multiply_part(matrix, x, y, rows, width);
    if (matrix->rest) multiply_part(matrix->rest, x, y + matrix->outputs, rows, width);
}
