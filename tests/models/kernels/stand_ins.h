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
