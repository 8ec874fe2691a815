/* Many layers in one call. Between a small model's matrix products, Python would take as long as
 * they do. `TunedLlama.add_sublayers` is the same computation, a kernel at a time.
 */
#include "simd.h"

enum { FLOATS_A_TASK = 8192 };

/* RMSNorm of x (rows, width). `y` may be `x`. */
void norm(const float *x, const float *weight, float *y, int64_t rows, int64_t width, float eps) {
    for (; rows--; x += width, y += width) {
        Floats squares = {0};
        EACH_VECTOR(i, width) squares += load(x + i, width - i) * load(x + i, width - i);
        float scale = 1 / __builtin_sqrtf(sum_of_lanes(squares) / width + eps);
        EACH(i, width) y[i] = x[i] * scale * weight[i];
    }
}

typedef struct {
    const float *x;
    float *y;
    int64_t width;
} Gating;

static void gate_rows(const void *arguments, int64_t first, int64_t end) {
    const Gating *gating = arguments;
    int64_t width = gating->width;
    for (int64_t row = first; row < end; row++) EACH_VECTOR(i, width) {
        Floats gates = load(gating->x + 2 * row * width + i, width - i);
        Floats ups = load(gating->x + (2 * row + 1) * width + i, width - i);
        store(gating->y + row * width + i, width - i, gates / (1 + exponential(-gates)) * ups);
    }
}

/* y (rows, width) = silu(gate) * up, where each row of x holds its gate and then its up. */
void gate(const float *x, float *y, int64_t rows, int64_t width) {
    Gating gating = {x, y, width};
    in_parallel(gate_rows, &gating, rows, divide_up(FLOATS_A_TASK, width));
}

enum { PART = 144 }; /* a long pass is taken in parts of this many tokens, which stay in cache */

typedef struct {
    const float *attention_norm;
    const float *head_norms; /* (heads + kv_heads, head_size), or NULL */
    const float *mlp_norm;
    const Matrix *qkv, *out, *gate_up, *down;
    int64_t uses_rope;
} Layer;

/* Some adjacent tokens of a pass. */
typedef struct {
    const Shape *shape;
    const Sequence *sequences; /* of the whole pass, whose tokens come one sequence after another */
    int64_t first, tokens;
    float *states; /* (tokens, hidden): the residual stream */
    float *narrow; /* scratch: for the wider of the hidden size and attention's output */
    float *wide;   /* scratch: for qkv, or the MLP */
} Part;

static void add(float *restrict states, const float *restrict change, int64_t count) {
    EACH(i, count) states[i] += change[i];
}

/* The tokens of a sequence from its `first` on, and at most `limit` of them. */
static Sequence piece_of(Sequence sequence, int64_t first, int64_t limit, int64_t head_size) {
    sequence.paths += first * sequence.path_columns;
    sequence.cos += first * head_size;
    sequence.sin += first * head_size;
    sequence.start += first;
    sequence.tokens = smaller(limit, sequence.tokens - first);
    return sequence;
}

static void add_attention(const Part *part, const Layer *layer, int64_t index) {
    const Shape *shape = part->shape;
    int64_t hidden = layer->qkv->inputs;
    int64_t size = shape->head_size;
    int64_t qkv_width = all_outputs(layer->qkv);
    float *qkv = part->wide;

    norm(part->states, layer->attention_norm, part->narrow, part->tokens, hidden, shape->eps);
    multiply(layer->qkv, part->narrow, qkv, part->tokens);
    if (layer->head_norms) EACH(token, part->tokens) EACH(head, shape->heads + shape->kv_heads) {
        float *x = qkv + token * qkv_width + head * size;
        norm(x, layer->head_norms + head * size, x, 1, size, shape->eps);
    }
    const Sequence *sequence = part->sequences;
    int64_t skipped = part->first;
    while (skipped >= sequence->tokens) skipped -= sequence++->tokens;
    for (int64_t token = 0; token < part->tokens; sequence++, skipped = 0) {
        Sequence piece = piece_of(*sequence, skipped, part->tokens - token, size);
        attend(shape, &piece, index, layer->uses_rope,
               qkv + token * qkv_width, part->narrow + token * layer->out->inputs);
        token += piece.tokens;
    }
    multiply(layer->out, part->narrow, part->wide, part->tokens);
    add(part->states, part->wide, part->tokens * hidden);
}

static void add_mlp(const Part *part, const Layer *layer) {
    int64_t hidden = layer->gate_up->inputs;
    float *gated = part->wide + part->tokens * layer->gate_up->outputs;
    norm(part->states, layer->mlp_norm, part->narrow, part->tokens, hidden, part->shape->eps);
    multiply(layer->gate_up, part->narrow, part->wide, part->tokens);
    gate(part->wide, gated, part->tokens, layer->down->inputs);
    multiply(layer->down, gated, part->narrow, part->tokens);
    add(part->states, part->narrow, part->tokens * hidden);
}

INLINE int64_t wider(int64_t a, int64_t b) { return a > b ? a : b; }

/* Add sublayers `first` to `end` to `states`, in place. Layer i's attention is sublayer 2i, and its
 * MLP is 2i + 1. Returns 0 if there is no memory for the activations. */
EXPORT int64_t run_sublayers(const Shape *shape, const Layer *layers, const Sequence *sequences,
                             float *states, int64_t tokens, int64_t first, int64_t end) {
    int64_t hidden = layers->qkv->inputs;
    int64_t rows = smaller(tokens, PART);
    int64_t narrow = rows * wider(hidden, layers->out->inputs);
    int64_t wide = rows * wider(wider(hidden, all_outputs(layers->qkv)), 3 * layers->down->inputs);
    float *scratch = malloc((narrow + wide) * sizeof(float));
    if (!scratch) return 0;
    int64_t parts = divide_up(tokens, PART);
    for (int64_t sublayer = first; sublayer < end; sublayer++) EACH(index, parts) {
        int64_t top = index * tokens / parts;
        int64_t count = (index + 1) * tokens / parts - top;
        float *own_states = states + top * hidden;
        Part part = {shape, sequences, top, count, own_states, scratch, scratch + narrow};
        if (sublayer % 2) add_mlp(&part, layers + sublayer / 2);
        else add_attention(&part, layers + sublayer / 2, sublayer / 2);
    }
    free(scratch);
    return 1;
}
