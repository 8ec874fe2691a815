/* RoPE and tree attention. `attention.py` does the same in torch. */
#include "simd.h"

enum { CHUNK = LANES };  /* cache slots that are read together */
enum { SLOTS_AHEAD = 32 };
enum { QUERY_SET = 32 }; /* queries that share one reading of the keys and values */

typedef struct {
    const Shape *shape;
    const Sequence *sequence;
    int64_t layer, uses_rope;
    const float *qkv; /* (tokens, heads + 2 * kv_heads, head_size) */
    float *y;         /* (tokens, heads, head_size) */
} Attention;

static int64_t slot_bytes(const Attention *attention) {
    return attention->shape->head_size * (attention->sequence->is_float16 ? 2 : 4);
}

/* The cached keys of one key-value head. Its values are those of `kv_head + kv_heads`. */
static char *cached(const Attention *attention, int64_t kv_head) {
    const Sequence *sequence = attention->sequence;
    int64_t index = attention->layer * 2 * attention->shape->kv_heads + kv_head;
    return sequence->cache + index * sequence->capacity * slot_bytes(attention);
}

static const float *projected(const Attention *attention, int64_t token, int64_t head) {
    const Shape *shape = attention->shape;
    int64_t fused_heads = shape->heads + 2 * shape->kv_heads;
    return attention->qkv + (token * fused_heads + head) * shape->head_size;
}

/* RoPE for one head of one token. The first half of `sin` is already negated. */
static void rotate(const Attention *attention, int64_t token, int64_t head, float *restrict y) {
    int64_t size = attention->shape->head_size;
    int64_t half = size / 2;
    const float *x = projected(attention, token, head);
    const float *cos = attention->sequence->cos + token * size;
    const float *sin = attention->sequence->sin + token * size;
    if (!attention->uses_rope) {
        memcpy(y, x, size * sizeof(float));
        return;
    }
    EACH(e, half) y[e] = x[e] * cos[e] + x[e + half] * sin[e];
    EACH(e, half) y[e + half] = x[e + half] * cos[e + half] + x[e] * sin[e + half];
}

static void keep(const Attention *attention, int64_t kv_head, int64_t token, const float *entry) {
    int64_t size = attention->shape->head_size;
    int64_t slot = attention->sequence->start + token;
    char *to = cached(attention, kv_head) + slot * slot_bytes(attention);
    uint16_t halves[size + LANES];
    EACH_VECTOR(i, size) to_float16(load(entry + i, size - i), halves + i);
    memcpy(to, attention->sequence->is_float16 ? (void *)halves : entry, slot_bytes(attention));
}

static void store_tokens(const void *arguments, int64_t first, int64_t end) {
    const Attention *attention = arguments;
    const Shape *shape = attention->shape;
    float key[shape->head_size];
    for (int64_t token = first; token < end; token++) EACH(kv_head, shape->kv_heads) {
        int64_t value_head = shape->kv_heads + kv_head;
        rotate(attention, token, shape->heads + kv_head, key);
        keep(attention, kv_head, token, key);
        keep(attention, value_head, token, projected(attention, token, shape->heads + value_head));
    }
}

/* The keys or values of one head. `then` is what will be read after them. */
typedef struct {
    const char *entries, *then;
    int64_t slots, slot_bytes, is_float16;
} Reading;

/* `count` numbers of the cache, if there are fewer than LANES left. The other lanes are 0. */
INLINE Floats read_vector(Reading reading, int64_t index, int64_t count) {
    if (!reading.is_float16) return load((const float *)reading.entries + index, count);
    const uint16_t *from = (const uint16_t *)reading.entries + index;
    uint16_t padded[LANES] = {0};
    return from_float16(count >= LANES ? from : memcpy(padded, from, 2 * count));
}

/* Copy CHUNK slots from `at` as float32, and prefetch. Prefetching continues into the next array,
 * or a short text would stall at the start of each. */
INLINE void read_chunk(Reading reading, int64_t at, int64_t size, Floats *chunk) {
    int64_t padded = divide_up(reading.slots, CHUNK) * CHUNK;
    int64_t ahead = at + SLOTS_AHEAD;
    const char *next = ahead < padded ? reading.entries + ahead * reading.slot_bytes
                                      : reading.then + (ahead - padded) * reading.slot_bytes;
    EACH(line, CHUNK * reading.slot_bytes / 64) __builtin_prefetch(next + 64 * line);

    int64_t slots = smaller(CHUNK, reading.slots - at);
    EACH(slot, slots) EACH_VECTOR(i, size)
        *chunk++ = read_vector(reading, (at + slot) * size + i, size - i);
    EACH(slot, CHUNK - slots) EACH_VECTOR(i, size) *chunk++ = (Floats){0};
}

/* One query of one token. */
typedef struct {
    const int32_t *path;
    Floats *rotated; /* (head_size) */
    Floats *scores;  /* (slots) */
    Floats *output;  /* (head_size) */
    float *y;        /* where the output goes in the end */
    Floats total;    /* the softmax's denominator, in every lane */
} Query;

#define EACH_IN_CHUNK UNROLLED EACH(i, CHUNK)

/* The query's dot product with each key of a chunk. All are summed in the same order. */
INLINE Floats chunk_scores(const Floats *query, const Floats *keys, int64_t vectors) {
    Floats dots[CHUNK];
    EACH_IN_CHUNK dots[i] = query[0] * keys[i * vectors];
    for (int64_t e = 1; e < vectors; e++) EACH_IN_CHUNK dots[i] += query[e] * keys[i * vectors + e];
    /* Each round halves the vectors, until lane i of the last holds the sum of `dots[i]`. */
    EACH_STRIDE UNROLLED EACH(i, CHUNK / stride / 2) {
        Floats own = choose(upper(stride), dots[2 * i + 1], dots[2 * i]);
        dots[i] = own + swapped(choose(upper(stride), dots[2 * i], dots[2 * i + 1]), stride);
    }
    return dots[0];
}

/* Mask what is not on the path, and take the softmax's numerators. */
INLINE void exponentiate(Query *query, int64_t chunks) {
    const int32_t *branch = query->path + 1;
    for (int64_t slot = query->path[0]; slot < chunks * CHUNK; slot++)
        if (slot == *branch) branch++;
        else ((float *)query->scores)[slot] = -__builtin_inff();

    Floats *scores = query->scores;
    Floats highest = scores[0];
    EACH(chunk, chunks) highest = larger(scores[chunk], highest);
    float largest = largest_lane(highest);
    EACH(chunk, chunks) scores[chunk] = exponential(scores[chunk] - largest);
}

/* Slots are added in order, and a masked one adds exactly 0. So the result does not depend on
 * which slots a path occupies. */
INLINE void add_values(Query *query, int64_t chunk, const Floats *values, int64_t vectors) {
    const float *scores = (const float *)(query->scores + chunk);
    Floats *output = query->output;
    Floats total = query->total;
    Floats weights[CHUNK];
    EACH_IN_CHUNK weights[i] = scores[i] - (Floats){0}; /* in every lane */
    EACH_IN_CHUNK total += weights[i];
    query->total = total;
    EACH(e, vectors) {
        Floats sum = output[e];
        EACH_IN_CHUNK sum += weights[i] * values[i * vectors + e];
        output[e] = sum;
    }
}

/* How many sets of queries read each key-value head. */
static int64_t query_sets(const Attention *attention) {
    int64_t group_size = attention->shape->heads / attention->shape->kv_heads;
    return divide_up(attention->sequence->tokens * group_size, QUERY_SET);
}

/* `scores` has room for QUERY_SET queries. */
INLINE void attend_set(const Attention *attention, int64_t task, int64_t size, Floats *scores) {
    const Shape *shape = attention->shape;
    const Sequence *sequence = attention->sequence;
    int64_t vectors = divide_up(size, LANES);
    int64_t group_size = shape->heads / shape->kv_heads;
    int64_t kv_head = task / query_sets(attention);
    int64_t first = task % query_sets(attention) * QUERY_SET;
    int64_t count = smaller(QUERY_SET, sequence->tokens * group_size - first);
    int64_t slots = sequence->start + (first + count - 1) / group_size + 1;
    int64_t chunks = divide_up(slots, CHUNK);

    Floats rotated[QUERY_SET * vectors] __attribute__((aligned(64)));
    Floats outputs[QUERY_SET * vectors] __attribute__((aligned(64)));
    Floats buffer[CHUNK * vectors] __attribute__((aligned(64)));
    Query queries[QUERY_SET];
    EACH(i, count) {
        int64_t token = (first + i) / group_size;
        int64_t head = kv_head * group_size + (first + i) % group_size;
        Query *query = queries + i;
        *query = (Query){
            .path = sequence->paths + token * sequence->path_columns,
            .rotated = rotated + i * vectors,
            .scores = scores + i * chunks,
            .output = outputs + i * vectors,
            .y = attention->y + (token * shape->heads + head) * size,
        };
        query->rotated[vectors - 1] = (Floats){0};
        rotate(attention, token, head, (float *)query->rotated);
        EACH(e, vectors) query->rotated[e] *= 1 / __builtin_sqrtf(size);
        EACH(e, vectors) query->output[e] = (Floats){0};
    }

    Reading reading = {
        .entries = cached(attention, kv_head),
        .then = cached(attention, shape->kv_heads + kv_head),
        .slots = slots,
        .slot_bytes = slot_bytes(attention),
        .is_float16 = sequence->is_float16,
    };
    EACH(chunk, chunks) {
        read_chunk(reading, chunk * CHUNK, size, buffer);
        EACH(i, count) queries[i].scores[chunk] = chunk_scores(queries[i].rotated, buffer, vectors);
    }
    EACH(i, count) exponentiate(queries + i, chunks);

    reading.entries = reading.then;
    reading.then = cached(attention, kv_head + 1);
    EACH(chunk, chunks) {
        read_chunk(reading, chunk * CHUNK, size, buffer);
        EACH(i, count) add_values(queries + i, chunk, buffer, vectors);
    }
    EACH(i, count) EACH_VECTOR(e, size)
        store(queries[i].y + e, size - e, queries[i].output[e / LANES] / queries[i].total);
}

static void attend_sets(const void *arguments, int64_t first, int64_t end) {
    const Attention *attention = arguments;
    int64_t size = attention->shape->head_size;
    int64_t slots = attention->sequence->start + attention->sequence->tokens;
    Floats *scores = malloc(QUERY_SET * divide_up(slots, CHUNK) * sizeof(Floats));
    for (int64_t task = first; task < end; task++) {
        /* The usual sizes get their own copies of the code, with constant strides. */
        if (size == 64) attend_set(attention, task, 64, scores);
        else if (size == 128) attend_set(attention, task, 128, scores);
        else attend_set(attention, task, size, scores);
    }
    free(scores);
}

/* Cache the new keys and values of one layer, and attend. */
void attend(const Shape *shape, const Sequence *sequence, int64_t layer, int64_t uses_rope,
            const float *qkv, float *y) {
    Attention attention = {shape, sequence, layer, uses_rope, qkv, y};
    in_parallel(store_tokens, &attention, sequence->tokens, 4);
    in_parallel(attend_sets, &attention, shape->kv_heads * query_sets(&attention), 1);
}
