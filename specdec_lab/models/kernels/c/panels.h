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
 *   INT8     4               64               int16
 *   INT4     8               32               int8
 *
 * A model in bfloat16 is stored as BF16 if the processor can multiply that, and otherwise as INT16.
 */
#include "kernels.h"
#include "simd.h"

enum { PANEL = 2 * LANES };
enum { LONGEST_BLOCK = 128 };

INLINE int64_t word_inputs(Format format) { return format == INT4 ? 8 : format == INT8 ? 4 : 2; }
INLINE int64_t block_inputs(Format format) { return 2 * LONGEST_BLOCK / word_inputs(format); }
INLINE int64_t block_words(Format format) { return block_inputs(format) / word_inputs(format); }

/* The last block may have fewer words than the others. */
INLINE int64_t panel_bytes(Format format, int64_t inputs) {
    int64_t blocks = divide_up(inputs, block_inputs(format));
    int64_t words = divide_up(inputs, word_inputs(format));
    return (blocks + 2 * words) * sizeof(Ints);
}
