/* The AVX-512 and VNNI instructions that simd.h uses, written out so that AVX2 can run them. */
#include <immintrin.h>

#define TYPE(name, type) typedef type name __attribute__((vector_size(STAND_IN_BYTES)))
TYPE(Words, int);
TYPE(Reals, float);

#define HALF(a, i) ((Words)(a) << (16 - 16 * (i)) >> 16)
#define BYTE(a, i) ((Words)(a) << (24 - 8 * (i)) >> 24)
#define UNSIGNED_BY_SIGNED(a, b, i) ((BYTE(a, i) & 255) * BYTE(b, i))
#define PAIR(a, b, i) (UNSIGNED_BY_SIGNED(a, b, 2 * (i)) + UNSIGNED_BY_SIGNED(a, b, 2 * (i) + 1))
#define BF16_AT(a, i) ((Reals)(HALF(a, i) << 16))

#define _mm512_madd_epi16(a, b) (HALF(a, 0) * HALF(b, 0) + HALF(a, 1) * HALF(b, 1))
#define _mm512_maddubs_epi16(a, b) ((PAIR(a, b, 0) & 0xffff) | PAIR(a, b, 1) << 16)
#define _mm512_dpwssd_epi32(sums, a, b) ((Words)(sums) + _mm512_madd_epi16(a, b))
#define _mm512_dpbusd_epi32(sums, a, b) ((Words)(sums) + PAIR(a, b, 0) + PAIR(a, b, 1))
#define _mm512_dpbf16_ps(sums, a, b) \
    ((Reals)(sums) + BF16_AT(a, 0) * BF16_AT(b, 0) + BF16_AT(a, 1) * BF16_AT(b, 1))
#undef _mm256_dpwssd_epi32
#undef _mm256_dpbusd_epi32
#define _mm256_dpwssd_epi32 _mm512_dpwssd_epi32
#define _mm256_dpbusd_epi32 _mm512_dpbusd_epi32

/* Sixteen float16 are converted as two halves. */
typedef union {
    __m256i whole;
    __m128i halves[2];
} Narrow;
typedef union {
    __m512 whole;
    __m256 halves[2];
} Wide;
#undef _mm512_cvtps_ph
#define TO_HALF(x, i) _mm256_cvtps_ph(((Wide){.whole = (x)}).halves[i], 0)
#define FROM_HALF(x, i) _mm256_cvtph_ps(((Narrow){.whole = (x)}).halves[i])
#define _mm512_cvtps_ph(x, rounding) ((Narrow){.halves = {TO_HALF(x, 0), TO_HALF(x, 1)}}).whole
#define _mm512_cvtph_ps(x) ((Wide){.halves = {FROM_HALF(x, 0), FROM_HALF(x, 1)}}).whole
