/* RMSNorm and the SwiGLU gate. `operators.py` does the same in torch. Widths are multiples of 8. */
#include "lanes.h"

enum { FLOATS_A_TASK = 8192 };

/* RMSNorm of x (rows, width). `y` may be `x`. */
void norm(const float *x, const float *weight, float *y, int64_t rows, int64_t width, float eps) {
    for (; rows--; x += width, y += width) {
        Floats squares = {0};
        float total = 0;
        EACH(i, width / LANES) squares += ((Floats *)x)[i] * ((Floats *)x)[i];
        EACH(lane, LANES) total += squares[lane];
        float scale = 1 / __builtin_sqrtf(total / width + eps);
        EACH(i, width / LANES) ((Floats *)y)[i] = ((Floats *)x)[i] * scale * ((Floats *)weight)[i];
    }
}

typedef struct {
    const float *x;
    float *y;
    int64_t width;
} Gating;

static void gate_rows(const void *arguments, int64_t first, int64_t end) {
    const Gating *gating = arguments;
    int64_t vectors = gating->width / LANES;
    for (int64_t row = first; row < end; row++) {
        const Floats *gates = (const Floats *)gating->x + 2 * row * vectors;
        const Floats *ups = gates + vectors;
        Floats *y = (Floats *)gating->y + row * vectors;
        EACH(i, vectors) y[i] = gates[i] / (1 + exponential(-gates[i])) * ups[i];
    }
}

/* y (rows, width) = silu(gate) * up, where each row of x holds its gate and then its up. */
void gate(const float *x, float *y, int64_t rows, int64_t width) {
    Gating gating = {x, y, width};
    in_parallel(gate_rows, &gating, rows, divide_up(FLOATS_A_TASK, width));
}
