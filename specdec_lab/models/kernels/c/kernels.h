/* What the C files share, and what they export. `native.py` mirrors these declarations.
 *
 * Every kernel is batch-invariant: a token's result does not depend on the other tokens in its
 * pass, or on the number of threads.
 */
#include <stddef.h>
#include <stdint.h>

/* All that is used of the C library. On Windows there are no headers: see `windows.c`. */
void *malloc(size_t);
void free(void *);
void *memcpy(void *restrict, const void *restrict, size_t);
void *memset(void *, int, size_t);

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif
#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) for (int64_t i = 0; i < (count); i++)
#define UNROLLED _Pragma("GCC unroll 16")

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

typedef enum { BF16, INT4, INT8, INT16 } Format;

typedef struct Matrix {
    char *panels;              /* the weights, laid out as `panels.h` describes */
    const float *bias;         /* (outputs,), or NULL */
    const struct Matrix *rest; /* further outputs, in another format, or NULL */
    int64_t inputs, outputs;
    int64_t format;
} Matrix;

INLINE int64_t all_outputs(const Matrix *matrix) {
    return matrix->outputs + (matrix->rest ? matrix->rest->outputs : 0);
}

typedef struct {
    int64_t heads, kv_heads, head_size;
    float eps; /* of RMSNorm */
} Shape;

/* One sequence's part in a pass. */
typedef struct {
    char *cache;            /* (layers, keys or values, kv_heads, capacity, head_size) */
    const int32_t *paths;   /* (tokens, path_columns): the prefix length, the branch, and then -1 */
    const float *cos, *sin; /* (tokens, head_size) */
    int64_t tokens;
    int64_t start; /* the first new slot */
    int64_t capacity, path_columns;
    int64_t is_float16; /* the cache's type; otherwise float32 */
} Sequence;

/* threads.c: call `task` on ranges that together cover 0 to `count`. */
typedef void Task(const void *arguments, int64_t first, int64_t end);
void in_parallel(Task *task, const void *arguments, int64_t count, int64_t smallest_range);

/* multiply.c */
EXPORT void multiply(const Matrix *matrix, const float *x, float *y, int64_t rows);

/* layers.c */
EXPORT void norm(const float *x, const float *weight, float *y, int64_t rows, int64_t width,
                 float eps);
EXPORT void gate(const float *x, float *y, int64_t rows, int64_t width);

/* attention.c */
EXPORT void attend(const Shape *shape, const Sequence *sequence, int64_t layer, int64_t uses_rope,
                   const float *qkv, float *y);
