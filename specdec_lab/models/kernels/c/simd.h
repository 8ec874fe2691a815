/* The dot-product instructions of each processor. The rest of the source is the same for all.
 *
 * A vector has LANES words of 32 bits, and each word holds two or four numbers. `dot_*` multiplies
 * the numbers in each word of `weights` by those in the word `x`, and adds them to that lane of
 * `sums`. TILE is the most rows whose sums are kept in registers.
 */
#if defined(__aarch64__)
#include <arm_neon.h>
enum { LANES = 4, TILE = 8 };
#elif defined(__AVX512BW__)
#include <immintrin.h>
enum { LANES = 16, TILE = 8 };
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
 * dot_int4: four bytes from 0 to 15 by four int8. Its sums are int32, or if SHORT_SUMS, a pair of
 * int16 that `widen_sums` adds up afterwards.
 * dot_bf16, if HAS_BF16: two bfloat16 by two bfloat16, into float32. */
#if defined(__aarch64__)

INLINE Ints dot_int16(Ints sums, Ints weights, int32_t x) {
    int16x4_t pair = (int16x4_t)vdup_n_s32(x);
    int32x4_t first = vmlal_lane_s16((int32x4_t)sums, vmovn_s32((int32x4_t)weights), pair, 0);
    return (Ints)vmlal_lane_s16(first, vshrn_n_s32((int32x4_t)weights, 16), pair, 1);
}
INLINE Ints dot_int4(Ints sums, Ints weights, int32_t x) {
    int8x16_t a = (int8x16_t)weights;
    int8x16_t b = (int8x16_t)repeated(x);
#ifdef __ARM_FEATURE_DOTPROD
#define HAS_SIGNED_BYTES /* the same instruction takes any int8 weights */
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
#define X86(name, ...) (Ints) _mm512_##name(__VA_ARGS__)
typedef __m512i Register;
#else
#define X86(name, ...) (Ints) _mm256_##name(__VA_ARGS__)
typedef __m256i Register;
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
INLINE Ints dot_int16(Ints sums, Ints weights, int32_t x) {
    return X86(dpwssd_epi32, (Register)sums, (Register)weights, (Register)repeated(x));
}
INLINE Ints dot_int4(Ints sums, Ints weights, int32_t x) {
    return X86(dpbusd_epi32, (Register)sums, (Register)weights, (Register)repeated(x));
}
#else
#define SHORT_SUMS
INLINE Ints dot_int16(Ints sums, Ints weights, int32_t x) {
    return sums + X86(madd_epi16, (Register)weights, (Register)repeated(x));
}
INLINE Ints dot_int4(Ints sums, Ints weights, int32_t x) {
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

INLINE Ints widen_sums(Ints sums) {
#ifdef SHORT_SUMS
    return dot_int16((Ints){0}, sums, 0x00010001);
#else
    return sums;
#endif
}

INLINE Floats choose(Ints where, Floats yes, Floats no) {
    return (Floats)((where & (Ints)yes) | (~where & (Ints)no));
}
INLINE Floats absolute(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }
INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }

/* Adding 1.5 * 2^23 leaves the nearest whole number in a float's low bits. */
INLINE Ints nearest_int(Floats x) { return (Ints)((UnsignedInts)(x + 12582912.f) - 0x4b400000); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

/* bfloat16 is the top half of a float32. Ties go to even, and NaN stays NaN. */
INLINE Floats nearest_bf16(Floats x) {
    UnsignedInts bits = (UnsignedInts)x;
    Floats rounded = (Floats)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
    return choose(x == x, rounded, (Floats)repeated(0x7fc00000));
}
