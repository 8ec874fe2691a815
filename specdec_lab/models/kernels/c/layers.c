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

enum { MLP_ROWS = 96 }; /* a long prefill takes the MLP in parts, whose activations stay in cache */

typedef struct {
    const float *attention_norm;
    const float *head_norms; /* (heads + kv_heads, head_size), or NULL */
    const float *mlp_norm;
    const Matrix *qkv, *out, *gate_up, *down;
    int64_t uses_rope;
} Layer;

typedef struct {
    const Shape *shape;
    const Layer *layers;
    const Sequence *sequences;
    int64_t sequence_count;
    float *states; /* (tokens, hidden): the residual stream, for one sequence after another */
    int64_t tokens;
    float *narrow; /* scratch: for the wider of the hidden size and attention's output */
    float *wide;   /* scratch: for the qkv of every token, or the MLP of MLP_ROWS tokens */
} Pass;

static void add(float *restrict states, const float *restrict change, int64_t count) {
    EACH(i, count) states[i] += change[i];
}

static void add_attention(const Pass *pass, int64_t index) {
    const Shape *shape = pass->shape;
    const Layer *layer = pass->layers + index;
    int64_t hidden = layer->qkv->inputs;
    int64_t size = shape->head_size;
    int64_t qkv_width = all_outputs(layer->qkv);
    float *qkv = pass->wide;

    norm(pass->states, layer->attention_norm, pass->narrow, pass->tokens, hidden, shape->eps);
    multiply(layer->qkv, pass->narrow, qkv, pass->tokens);
    if (layer->head_norms) EACH(token, pass->tokens) EACH(head, shape->heads + shape->kv_heads) {
        float *x = qkv + token * qkv_width + head * size;
        norm(x, layer->head_norms + head * size, x, 1, size, shape->eps);
    }
    int64_t token = 0;
    EACH(i, pass->sequence_count) {
        attend(shape, pass->sequences + i, index, layer->uses_rope,
               qkv + token * qkv_width, pass->narrow + token * layer->out->inputs);
        token += pass->sequences[i].tokens;
    }
    multiply(layer->out, pass->narrow, pass->wide, pass->tokens);
    add(pass->states, pass->wide, pass->tokens * hidden);
}

static void add_mlp(const Pass *pass, int64_t index) {
    const Layer *layer = pass->layers + index;
    int64_t hidden = layer->gate_up->inputs;
    int64_t parts = divide_up(pass->tokens, MLP_ROWS);
    EACH(part, parts) {
        int64_t top = part * pass->tokens / parts;
        int64_t rows = (part + 1) * pass->tokens / parts - top;
        float *states = pass->states + top * hidden;
        float *gated = pass->wide + rows * layer->gate_up->outputs;
        norm(states, layer->mlp_norm, pass->narrow, rows, hidden, pass->shape->eps);
        multiply(layer->gate_up, pass->narrow, pass->wide, rows);
        gate(pass->wide, gated, rows, layer->down->inputs);
        multiply(layer->down, gated, pass->narrow, rows);
        add(states, pass->narrow, rows * hidden);
    }
}

INLINE int64_t wider(int64_t a, int64_t b) { return a > b ? a : b; }

/* Add sublayers `first` to `end` to `states`, in place. Layer i's attention is sublayer 2i, and its
 * MLP is 2i + 1. Returns 0 if there is no memory for the activations. */
EXPORT int64_t run_sublayers(const Shape *shape, const Layer *layers, const Sequence *sequences,
                             int64_t sequence_count, float *states, int64_t tokens, int64_t first,
                             int64_t end) {
    int64_t narrow = tokens * wider(layers->qkv->inputs, layers->out->inputs);
    int64_t for_attention = tokens * wider(layers->qkv->inputs, all_outputs(layers->qkv));
    int64_t for_mlp = smaller(tokens, MLP_ROWS) * 3 * layers->down->inputs;
    float *scratch = malloc((narrow + wider(for_attention, for_mlp)) * sizeof(float));
    if (!scratch) return 0;
    float *wide = scratch + narrow;
    Pass pass = {shape, layers, sequences, sequence_count, states, tokens, scratch, wide};
    for (int64_t sublayer = first; sublayer < end; sublayer++) {
        if (sublayer % 2) add_mlp(&pass, sublayer / 2);
        else add_attention(&pass, sublayer / 2);
    }
    free(scratch);
    return 1;
}
