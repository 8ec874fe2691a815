/* Vectors of eight floats on every processor, for the work between the matrix products. */
#include "kernels.h"

#ifdef __aarch64__
#include <arm_neon.h>
#else
#include <immintrin.h>
#endif

enum { LANES = 8 };
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE Floats choose(Ints where, Floats yes, Floats no) {
    return (Floats)((where & (Ints)yes) | (~where & (Ints)no));
}

/* e^x = 2^n e^r with |r| <= ln(2) / 2, where a short Taylor series is enough. */
INLINE Floats exponential(Floats x) {
    Floats n = (x * 1.44269504f + 12582912.f) - 12582912.f; /* rounds to a whole number */
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln(2) in two parts, for precision */
    Floats series = 1.f / 720 + r * (1.f / 5040);
    series = 1.f / 24 + r * (1.f / 120 + r * series);
    series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * series)));
    Floats power = (Floats)((__builtin_convertvector(n, Ints) + 127) << 23); /* 2^n */
    Floats zero = {0};
    return choose(x < -80, zero, choose(x > 80, zero + __builtin_inff(), series * power));
}

/* These two convert LANES numbers. */
INLINE void to_float16(const float *from, uint16_t *to) {
#ifdef __aarch64__
    EACH(i, 2) vst1_u16(to + 4 * i, (uint16x4_t)vcvt_f16_f32(vld1q_f32(from + 4 * i)));
#else
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(_mm256_loadu_ps(from), 0));
#endif
}

INLINE void from_float16(const uint16_t *from, float *to) {
#ifdef __aarch64__
    EACH(i, 2) vst1q_f32(to + 4 * i, vcvt_f32_f16((float16x4_t)vld1_u16(from + 4 * i)));
#else
    _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from)));
#endif
}
