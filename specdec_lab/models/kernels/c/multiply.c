/* y = x @ W.T + bias, for float32 x (rows, inputs) with a row for each token.
 *
 * Each weight multiplies a whole tile of rows while it is in a register. That is why verifying a
 * few tokens costs much less than a few passes. A row is rounded by itself, and its blocks are
 * summed from the first to the last, so the product is batch-invariant.
 */
#include "panels.h"

enum { BATCH = 8 * TILE }; /* rows that share one reading of the weights from memory */
enum { PREFETCH_BYTES = 2048 };
enum { SMALLEST_TASK_BYTES = 32768 };

/* The largest number that splits into two signed bytes. For INT16 it bounds a block's L2 norm. */
#define LARGEST_INT16 32639.f

/* One block of one row, rounded, is some words of inputs and then this. */
typedef struct {
    float scale;
    int32_t first_sums; /* INT4 stores each weight plus 8, and starting from these cancels that */
} Trailer;

/* INT8 and INT4 sweep a block twice, with half of each word of weights each time. ARM's dot
 * product takes INT8's weights whole, and the two sweeps are for the high and low bytes of x. */
INLINE int64_t sweeps(Format format) { return format == INT8 || format == INT4 ? 2 : 1; }
INLINE int64_t row_block_words(Format format) { return sweeps(format) * block_words(format); }
INLINE int64_t row_block_size(Format format) { return row_block_words(format) + 2; } /* in words */

/* Rounding the rows */

INLINE float row_scale(Format format, const Floats *block) {
    int64_t vectors = block_inputs(format) / LANES;
    Floats magnitudes = {0};
    float largest = 1e-30f;
    EACH(i, vectors) magnitudes = larger(absolute(block[i]), magnitudes);
    EACH(lane, LANES) largest = magnitudes[lane] > largest ? magnitudes[lane] : largest;

    float inverse = 1 / largest; /* so that no square overflows */
    Floats squares = {0};
    float total = 0;
    EACH(i, vectors) squares += (block[i] * inverse) * (block[i] * inverse);
    EACH(lane, LANES) total += squares[lane];
    if (format == INT16) return largest * (__builtin_sqrtf(total + 1e-3f) / LARGEST_INT16);
    /* Smaller weights cannot overflow a sum. A NaN still reaches the scale through `total`. */
    return largest / (format == INT4 ? 127 : LARGEST_INT16) + 0 * total;
}

INLINE void round_block(Format format, const float *x, int32_t *words) {
    const Floats *vectors = (const Floats *)x;
    int64_t count = block_inputs(format);
    Trailer trailer = {1, 0};
    int32_t steps[LONGEST_BLOCK];

    if (format == BF16) {
        EACH(i, count / LANES) ((Ints *)steps)[i] = (Ints)nearest_bf16(vectors[i]) >> 16;
    } else {
        trailer.scale = row_scale(format, vectors);
        float inverse = 1 / trailer.scale;
        EACH(i, count / LANES) ((Ints *)steps)[i] = nearest_int(vectors[i] * inverse);
    }

    if (format == INT4) {
        int8_t bytes[LONGEST_BLOCK];
        int32_t sums[4] = {0};
        EACH(i, count) bytes[i] = steps[i];
        EACH(i, count / 4) EACH(place, 4) sums[place] -= 8 * steps[4 * i + place];
#ifdef SHORT_SUMS
        trailer.first_sums = (uint16_t)(sums[0] + sums[1]) | (uint32_t)(sums[2] + sums[3]) << 16;
#else
        trailer.first_sums = sums[0] + sums[1] + sums[2] + sums[3];
#endif
        memcpy(words, bytes, count);
#ifdef HAS_SIGNED_BYTES
    } else if (format == INT8) { /* a word of high bytes and one of low, in the weights' order */
        int8_t bytes[LONGEST_BLOCK / 4][2][4];
        EACH(i, count / 4) EACH(place, 4) {
            int32_t step = steps[4 * i + place / 2 + place % 2 * 2];
            bytes[i][0][place] = (step + 128) >> 8;
            bytes[i][1][place] = step;
        }
        memcpy(words, bytes, 2 * count);
#endif
    } else {
        int16_t shorts[LONGEST_BLOCK];
        EACH(i, count) shorts[i] = steps[i];
        memcpy(words, shorts, 2 * count);
    }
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
        const float *x = product->x + (top + row) * inputs + input;
        float padded[LONGEST_BLOCK];
        if (inputs - input < block_inputs(format)) {
            memset(padded, 0, sizeof padded);
            x = memcpy(padded, x, (inputs - input) * sizeof(float));
        }
        round_block(format, x, words);
        words += row_block_size(format);
    }
}

/* Multiplying one panel by one tile */

INLINE Ints weights_for_sweep(Format format, Ints word, int sweep) {
    if (format == INT4) return (Ints)((UnsignedShorts)word >> (4 * sweep)) & 0x0f0f0f0f;
#ifndef HAS_SIGNED_BYTES
    if (format == INT8) return (Ints)((Shorts)((UnsignedShorts)word << (sweep ? 0 : 8)) >> 8);
#endif
    return word;
}

INLINE Ints dot(Format format, Ints sums, Ints weights, int32_t x) {
#ifdef HAS_BF16
    if (format == BF16) return dot_bf16(sums, weights, x);
#endif
#ifdef HAS_SIGNED_BYTES
    if (format == INT8) return dot_int4(sums, weights, x);
#endif
    if (format == INT4) return dot_int4(sums, weights, x);
    return dot_int16(sums, weights, x);
}

INLINE Floats block_result(Format format, Ints sums) {
    if (format == BF16) return (Floats)sums;
    if (format == INT4) return to_floats(widen_sums(sums));
    return to_floats(sums);
}

typedef struct {
    const Ints *weights;
    const int32_t *rounded;
    volatile Floats (*totals)[2]; /* (rows, 2); volatile leaves the registers to the sums */
    int64_t words;                /* of weights, for one output */
    const char *ahead;            /* where to prefetch from */
    int64_t tiles;                /* how many share the prefetching */
} Tile;

#define UNROLLED _Pragma("GCC unroll 8")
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
        EACH_SUM sums[row][half] = repeated(format == INT4 ? TRAILER(row)->first_sums : 0);
        UNROLLED EACH(sweep, sweeps(format)) {
#ifdef HAS_SIGNED_BYTES
            if (format == INT8 && sweep) EACH_SUM sums[row][half] *= 256; /* x's high bytes */
#endif
            _Pragma("GCC unroll 1") EACH(word, words) {
                EACH(line, divide_up(2 * sizeof(Ints), 64 * sweeps(format)))
                    __builtin_prefetch(ahead + 64 * line, 0, 2);
                ahead += word_stride;
                const Ints *stored = tile.weights + 1 + 2 * word;
                Ints weights[2];
                EACH(half, 2) weights[half] = weights_for_sweep(format, stored[half], sweep);
                EACH_SUM sums[row][half] = dot(format, sums[row][half], weights[half],
                                               ROW(row)[word * sweeps(format) + sweep]);
            }
        }
        __builtin_prefetch(ahead, 0, 2);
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
            .words = divide_up(matrix->inputs, word_inputs(format)),
            .ahead = weights + ahead,
            .tiles = product->tiles,
        };
        /* Sums stay in registers only if the compiler knows how many rows there are. */
#define IF_ROWS(n) if (n <= TILE && rows == n) multiply_tile(format, n <= TILE ? n : 1, tile);
        IF_ROWS(1) IF_ROWS(2) IF_ROWS(3) IF_ROWS(4) IF_ROWS(5) IF_ROWS(6) IF_ROWS(7) IF_ROWS(8)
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
