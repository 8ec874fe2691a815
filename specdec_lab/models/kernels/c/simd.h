/* The vector instructions of each processor. The rest of the source is the same for all.
 *
 * A vector has LANES words of 32 bits, and each word holds two or four numbers. `dot_*` multiplies
 * the numbers in each word of `weights` by those in the word `x`, and adds them to that lane of
 * `sums`. TILE is the most rows whose sums are kept in registers.
 */
#include "kernels.h"

#if defined(__aarch64__)
#include <arm_neon.h>
enum { LANES = 4, TILE = 8 };
#elif defined(__AVX512BW__)
#include <immintrin.h>
enum { LANES = 16, TILE = 12 };
#else
#include <immintrin.h>
enum { LANES = 8, TILE = 6 };
#endif

#define VECTOR(name, type) \
    typedef type name __attribute__((vector_size(4 * LANES), aligned(1), may_alias))
VECTOR(Floats, float);
VECTOR(Ints, int32_t);
VECTOR(Shorts, int16_t);
VECTOR(UnsignedInts, uint32_t);
VECTOR(UnsignedShorts, uint16_t);

INLINE Ints repeated(int32_t word) { return (Ints){0} + word; }

/* dot_int16: two int16 by two int16.
 * dot_int8: four bytes, unsigned unless HAS_SIGNED_BYTES, by four int8. Its sums are int32, or if
 * SHORT_SUMS, a pair of int16 that `widen_sums` adds up afterwards.
 * dot_bf16, if HAS_BF16: two bfloat16 by two bfloat16, into float32. */
#if defined(__aarch64__)
enum { HAS_SIGNED_BYTES = 1, SHORT_SUMS = 0 };

INLINE Ints dot_int16(Ints sums, Ints weights, int32_t x) {
    int16x4_t pair = (int16x4_t)vdup_n_s32(x);
    int32x4_t first = vmlal_lane_s16((int32x4_t)sums, vmovn_s32((int32x4_t)weights), pair, 0);
    return (Ints)vmlal_lane_s16(first, vshrn_n_s32((int32x4_t)weights, 16), pair, 1);
}
INLINE Ints dot_int8(Ints sums, Ints weights, int32_t x) {
    int8x16_t a = (int8x16_t)weights;
    int8x16_t b = (int8x16_t)repeated(x);
#ifdef __ARM_FEATURE_DOTPROD
    return (Ints)vdotq_s32((int32x4_t)sums, a, b);
#else
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return (Ints)vpadalq_s16((int32x4_t)sums, pairs);
#endif
}
#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
#define HAS_BF16
INLINE Ints dot_bf16(Ints sums, Ints weights, int32_t x) {
    return (Ints)vbfdotq_f32((float32x4_t)sums, vreinterpretq_bf16_s32((int32x4_t)weights),
                             vreinterpretq_bf16_s32(vdupq_n_s32(x)));
}
#endif

#else /* x86, where the two widths differ only in their names */

#ifdef __AVX512BW__
#define INTRINSIC(name) _mm512_##name
typedef __m512i Register;
#else
#define INTRINSIC(name) _mm256_##name
typedef __m256i Register;
#endif
#define X86(name, ...) (Ints) INTRINSIC(name)(__VA_ARGS__)

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
enum { HAS_SIGNED_BYTES = 0, SHORT_SUMS = 0 };
INLINE Ints dot_int16(Ints sums, Ints weights, int32_t x) {
    return X86(dpwssd_epi32, (Register)sums, (Register)weights, (Register)repeated(x));
}
INLINE Ints dot_int8(Ints sums, Ints weights, int32_t x) {
    return X86(dpbusd_epi32, (Register)sums, (Register)weights, (Register)repeated(x));
}
#else
enum { HAS_SIGNED_BYTES = 0, SHORT_SUMS = 1 };
INLINE Ints dot_int16(Ints sums, Ints weights, int32_t x) {
    return sums + X86(madd_epi16, (Register)weights, (Register)repeated(x));
}
INLINE Ints dot_int8(Ints sums, Ints weights, int32_t x) {
    Ints pairs = X86(maddubs_epi16, (Register)weights, (Register)repeated(x));
    return (Ints)((UnsignedShorts)sums + (UnsignedShorts)pairs);
}
#endif

#ifdef __AVX512BF16__
#define HAS_BF16
INLINE Ints dot_bf16(Ints sums, Ints weights, int32_t x) {
    return X86(dpbf16_ps, (__m512)sums, (__m512bh)weights, (__m512bh)repeated(x));
}
#endif

#endif

INLINE Ints widen_sums(Ints sums) { return dot_int16((Ints){0}, sums, 0x00010001); }

INLINE Floats choose(Ints where, Floats yes, Floats no) {
    return (Floats)((where & (Ints)yes) | (~where & (Ints)no));
}
INLINE Floats absolute(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }
INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }

/* The lanes whose number has the bit `stride`, and each lane's partner across that bit. */
INLINE Ints upper(int stride) {
    Ints is_upper;
    UNROLLED EACH(lane, LANES) is_upper[lane] = lane & stride ? -1 : 0;
    return is_upper;
}
INLINE Floats swapped(Floats x, int stride) {
    Floats partners;
    UNROLLED EACH(lane, LANES) partners[lane] = x[lane ^ stride];
    return partners;
}
#define EACH_STRIDE UNROLLED for (int stride = 1; stride < LANES; stride *= 2)
INLINE float sum_of_lanes(Floats x) {
    EACH_STRIDE x += swapped(x, stride);
    return x[0];
}
INLINE float largest_lane(Floats x) {
    EACH_STRIDE x = larger(x, swapped(x, stride));
    return x[0];
}

/* These two take `count` floats if there are fewer than LANES left. The other lanes are 0. */
#define EACH_VECTOR(i, count) for (int64_t i = 0; i < (count); i += LANES)
INLINE Floats load(const float *from, int64_t count) {
    if (count >= LANES) return *(const Floats *)from;
    Floats x = {0};
    memcpy(&x, from, count * sizeof(float));
    return x;
}
INLINE void store(float *to, int64_t count, Floats x) {
    if (count >= LANES) *(Floats *)to = x;
    else memcpy(to, &x, count * sizeof(float));
}

/* Adding 1.5 * 2^23 leaves the nearest whole number in a float's low bits. */
INLINE Ints nearest_int(Floats x) { return (Ints)((UnsignedInts)(x + 12582912.f) - 0x4b400000); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

/* bfloat16 is the top half of a float32. Ties go to even, and NaN stays NaN. */
INLINE Floats nearest_bf16(Floats x) {
    UnsignedInts bits = (UnsignedInts)x;
    Floats rounded = (Floats)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
    return choose(x == x, rounded, (Floats)repeated(0x7fc00000));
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
#if defined(__aarch64__)
INLINE void to_float16(Floats x, uint16_t *to) { vst1_u16(to, (uint16x4_t)vcvt_f16_f32(x)); }
INLINE Floats from_float16(const uint16_t *at) { return vcvt_f32_f16((float16x4_t)vld1_u16(at)); }
#else
typedef long long Halves __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
INLINE void to_float16(Floats x, uint16_t *to) { *(Halves *)to = INTRINSIC(cvtps_ph)(x, 0); }
INLINE Floats from_float16(const uint16_t *at) { return INTRINSIC(cvtph_ps)(*(const Halves *)at); }
#endif
