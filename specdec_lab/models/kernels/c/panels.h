/* How a weight matrix (outputs, inputs) is stored.
 *
 * A panel is PANEL outputs, one in each lane of two vectors. Its inputs are cut into blocks, and
 * each output has a scale for each block. So a panel is read once, in order:
 *
 *   for each block:   one vector of scales, with two bfloat16 in a word
 *                     for each word of inputs: two vectors of weights
 *
 *   format   inputs a word   inputs a block   multiplied by
 *   BF16     2               128              bfloat16
 *   INT16    2               128              int16
 *   INT8     4               128              int8, or with SHORT_SUMS int16
 *   INT4     8               64               int8
 *
 * A model in bfloat16 is stored as BF16 if the processor can multiply that, and otherwise as INT16.
 */
#include "simd.h"

enum { PANEL = 2 * LANES };
enum { LONGEST_BLOCK = 128 };
enum { MIXED = 64 }; /* inputs that `mix` takes together */

INLINE int is_quantized(Format format) { return format == INT8 || format == INT4; }
INLINE int takes_bytes(Format format) { return format == INT4 || (format == INT8 && !SHORT_SUMS); }
INLINE int64_t word_inputs(Format format) { return format == INT4 ? 8 : format == INT8 ? 4 : 2; }
INLINE int64_t block_inputs(Format format) { return format == INT4 ? 64 : LONGEST_BLOCK; }
INLINE int64_t block_words(Format format) { return block_inputs(format) / word_inputs(format); }

/* Weights that are half as wide as the inputs take two sweeps, each with half of every word. */
INLINE int sweeps(Format format) { return format == (takes_bytes(format) ? INT4 : INT8) ? 2 : 1; }

/* What is added to each weight, since x86 multiplies unsigned bytes by signed ones. */
INLINE int32_t weight_offset(Format format) {
    return format == INT4 ? 8 : takes_bytes(format) && !HAS_SIGNED_BYTES ? 128 : 0;
}

/* The words for one output. The last block may have fewer than the others. */
INLINE int64_t stored_words(Format format, int64_t inputs) {
    int64_t unit = is_quantized(format) ? MIXED : word_inputs(format);
    return divide_up(inputs, unit) * unit / word_inputs(format);
}

INLINE int64_t panel_bytes(Format format, int64_t inputs) {
    int64_t blocks = divide_up(inputs, block_inputs(format));
    return (blocks + 2 * stored_words(format, inputs)) * sizeof(Ints);
}

/* A few of a model's activations are hundreds of times the rest, which a byte cannot span. So the
 * weights and the inputs both go through a Hadamard transform before they are rounded. That spreads
 * an outlier over MIXED places, and changes a dot product only by a factor of MIXED. */
INLINE void mix(Floats *block, int count) {
    EACH_STRIDE EACH(i, count / LANES)
        block[i] = swapped(block[i], stride) + choose(upper(stride), -block[i], block[i]);
    UNROLLED for (int stride = 1; stride < MIXED / LANES; stride *= 2) EACH(i, count / LANES) {
        if (i & stride) continue;
        Floats sum = block[i] + block[i + stride];
        block[i + stride] = block[i] - block[i + stride];
        block[i] = sum;
    }
}
