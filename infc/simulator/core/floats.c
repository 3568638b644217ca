/* Floating-point operations.

   The common ones, which round to nearest, have their own functions. Any other goes through a double that is rounded
   to odd, which then rounds to a narrower format as the exact result would. */
#ifdef __AVX2__
#include <immintrin.h>
#endif

enum { NEAREST, TO_ZERO, DOWN, UP, AWAY, TO_ODD };
/* What a format's largest exponent holds: infinities and NaNs, numbers but for one NaN, or only numbers. */
enum { IEEE, ONE_NAN, FINITE };
/* As `PtxType.code` in instructions/types.py. */
#define MANTISSA_BITS(format) ((format) & 255)
#define EXPONENT_BITS(format) ((format) >> 8 & 15)
#define SPECIALS(format) ((format) >> 12 & 3)
#define BIAS(format) ((1 << (EXPONENT_BITS(format) - 1)) - 1)
enum { F16 = 5 << 8 | 10, F32 = 8 << 8 | 23, CANONICAL_NAN = 0x7fffffff };

INLINE float f32(u32 bits) { return (union { u32 bits; float value; }){bits}.value; }
INLINE double f64(u64 bits) { return (union { u64 bits; double value; }){bits}.value; }
INLINE u32 bits_of(float value) { return (union { float value; u32 bits; }){value}.bits; }
INLINE u64 bits_of_64(double value) { return (union { double value; u64 bits; }){value}.bits; }
INLINE u32 result(float value) { return value != value ? CANONICAL_NAN : bits_of(value); }
INLINE double power_of_two(int exponent) { return f64((u64)(exponent + 1023) << 52); }

static double decode(u32 bits, int format) {
    int m = MANTISSA_BITS(format), e = EXPONENT_BITS(format);
    u32 fraction = bits & low_bits(m), exponent = bits >> m & low_bits(e);
    double size = (fraction | (exponent ? 1u << m : 0)) * power_of_two((int)MAX(exponent, 1u) - BIAS(format) - m);
    if (exponent == low_bits(e) && SPECIALS(format) == IEEE) size = fraction ? NAN : INFINITY;
    if (exponent == low_bits(e) && SPECIALS(format) == ONE_NAN && fraction == low_bits(m)) size = NAN;
    return bits >> (m + e) & 1 ? -size : size;
}

INLINE double whole(double value, int mode) {
    if (mode == NEAREST) return rint(value);
    return mode == TO_ZERO ? trunc(value) : mode == DOWN ? floor(value) : mode == UP ? ceil(value) : round(value);
}

static u32 encode(double value, int format, int mode, bool saturates) {
    int m = MANTISSA_BITS(format), e = EXPONENT_BITS(format), least = 1 - BIAS(format);
    u32 ones = low_bits(m + e), sign = (u32)(bits_of_64(value) >> 63) << (m + e);
    u32 largest = ones - (SPECIALS(format) == IEEE ? 1u << m : SPECIALS(format) == ONE_NAN);
    if (value != value) return ones;
    int exponent = MAX((int)(bits_of_64(value) >> 52 & 2047) - 1023, least);
    if (exponent < 200) {
        u64 size = ((u64)(exponent - least) << m) + (u64)fabs(whole(value * power_of_two(m - exponent), mode));
        if (size <= largest) return sign | size;
    }
    bool inward = !isinf(value) && (mode == TO_ZERO || mode == (sign ? UP : DOWN));
    return sign | (largest + !(saturates || inward));
}

/* The fp16 numbers in the low (shift 0) or high (16) halves of a register, and back. */
INLINE void widen(float *out, const u32 *in, int shift) {
#if defined(__AVX512F__)
    for (int l = 0; l < 32; l += 16) {
        __m512i words = _mm512_srli_epi32(_mm512_loadu_si512(in + l), shift);
        _mm512_storeu_ps(out + l, _mm512_cvtph_ps(_mm512_cvtepi32_epi16(words)));
    }
#elif defined(__AVX2__)
    u16 halves[32];
    EVERY_LANE halves[l] = in[l] >> shift;
    for (int l = 0; l < 32; l += 8) _mm256_storeu_ps(out + l, _mm256_cvtph_ps(_mm_loadu_si128((void *)(halves + l))));
#else
    EVERY_LANE {
        u32 half = in[l] >> shift, size = half & 0x7fff;
        u32 bits = size < 0x400 ? bits_of((s32)size * 0x1p-24f) : (size << 13) + ((size < 0x7c00 ? 112u : 224u) << 23);
        out[l] = f32(bits | (half & 0x8000) << 16);
    }
#endif
}

INLINE void narrow(u32 *out, const float *in) {
#if defined(__AVX512F__)
    for (int l = 0; l < 32; l += 16)
        _mm512_storeu_si512(out + l, _mm512_cvtepu16_epi32(_mm512_cvtps_ph(_mm512_loadu_ps(in + l), 0)));
#elif defined(__AVX2__)
    for (int l = 0; l < 32; l += 8)
        _mm256_storeu_si256((void *)(out + l), _mm256_cvtepu16_epi32(_mm256_cvtps_ph(_mm256_loadu_ps(in + l), 0)));
#else
    EVERY_LANE {
        u32 bits = bits_of(in[l]), size = bits & 0x7fffffff;
        /* Adding a half leaves a subnormal's code in the low bits, rounded. */
        u32 small = bits_of(f32(size) + 0.5f) - bits_of(0.5f);
        u32 normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
        out[l] = (size < 113u << 23 ? small : MIN(normal, 0x7c00u)) | (bits >> 16 & 0x8000);
    }
#endif
    EVERY_LANE out[l] = in[l] != in[l] ? 0x7fff : out[l];
}

/* Sums, differences and products of fp16 are this too. p[0] is how many numbers a register holds. */
OP(fma_f16) {
    u32 halves[2][32];
    for (int half = 0; half < op->p[0]; half++) {
        float a[32], b[32], c[32], odd[32];
        widen(a, R(1), 16 * half), widen(b, R(2), 16 * half), widen(c, R(3), 16 * half);
        EVERY_LANE {
            float product = a[l] * b[l], sum = product + c[l], part = sum - product;
            float lost = (product - (sum - part)) + (c[l] - part);
            u32 inexact = lost < 0 || lost > 0;
            odd[l] = f32((bits_of(sum) - (inexact & (bits_of(sum) ^ bits_of(lost)) >> 31)) | inexact);
        }
        narrow(halves[half], odd);
    }
    u32 *out = R(0);
    if (op->p[0] == 1) EVERY_LANE out[l] = halves[0][l];
    else EVERY_LANE out[l] = halves[0][l] | halves[1][l] << 16;
}

OP(f16_to_f32) {
    float wide[32];
    u32 *out = R(0);
    widen(wide, R(1), 0);
    EVERY_LANE out[l] = result(wide[l]);
}

OP(f32_to_f16) {
    float wide[32];
    const u32 *in = R(1);
    EVERY_LANE wide[l] = f32(in[l]);
    narrow(R(0), wide);
}

/* A NaN gives way to a number unless `keeps_nan`, and -0 is below +0. */
INLINE u32 extreme(u32 a, u32 b, bool largest, bool keeps_nan) {
    float x = f32(a), y = f32(b);
    u32 ordered = x == y ? (largest ? a & b : a | b) : (x > y) == largest ? a : b;
    u32 with_nan = keeps_nan ? CANONICAL_NAN : result(x != x ? y : x);
    return x != x || y != y ? with_nan : ordered;
}

INLINE double extreme_64(double x, double y, bool largest) {
    if (x != x || y != y) return x != x ? y : x;
    return (x == y ? !signbit(x) : x > y) == largest ? x : y;
}

INLINE u32 to_word(double value, bool is_signed) {
    value = value != value ? 0 : is_signed ? MAX(MIN(value, 0x1p31 - 1), -0x1p31) : MAX(MIN(value, 0x1p32 - 1), 0);
    return (s64)value;
}

INLINE u64 to_long(double value, bool is_signed) {
    if (value != value) return 1ull << 63;
    if (is_signed) return value >= 0x1p63 ? INT64_MAX : (s64)MAX(value, -0x1p63);
    return value >= 0x1p64 ? UINT64_MAX : (u64)MAX(value, 0);
}

LANEWISE(add_f32, result(f32(a) + f32(b)))
LANEWISE(sub_f32, result(f32(a) - f32(b)))
LANEWISE(mul_f32, result(f32(a) * f32(b)))
LANEWISE(div_f32, result(f32(a) / f32(b)))
LANEWISE(fma_f32, result(fmaf(f32(a), f32(b), f32(c))))
LANEWISE(sqrt_f32, result(sqrtf(f32(a))))
LANEWISE(rsqrt_f32, result(1 / sqrt(f32(a))))
LANEWISE(ex2_f32, result(exp2f(f32(a))))
LANEWISE(lg2_f32, result(log2f(f32(a))))
LANEWISE(sin_f32, result(sinf(f32(a))))
LANEWISE(cos_f32, result(cosf(f32(a))))
LANEWISE(tanh_f32, result(tanhf(f32(a))))
LANEWISE(min_f32, extreme(a, b, false, p))
LANEWISE(max_f32, extreme(a, b, true, p))
LANEWISE(compare_f32, RELATED(f32(a), f32(b)))
LANEWISE(compare_f64, RELATED(f64(join(a, b)), f64(join(c, d))))
/* b has the format's exponent bits, and c its sign. */
LANEWISE(flush, a & b ? a : a & c)
LANEWISE(saturate_f32, f32(a) > 0 ? MIN(a, bits_of(1)) : 0)
LANEWISE(whole_f32, result(whole(f32(a), p)))
LANEWISE(f32_to_word, to_word(f32(a), p))
LANEWISE(s32_to_f32, bits_of((s32)a))
LANEWISE(u32_to_f32, bits_of(a))
LANEWISE(from_f64, encode(f64(join(a, b)), p, op->p[1], op->p[2]))
LANEWISE_64(to_f64, bits_of_64(decode(a, p)))
LANEWISE_64(whole_f64, bits_of_64(whole(f64(a), p)))
LANEWISE_64(f64_to_long, to_long(f64(a), p))
LANEWISE_64(min_f64, bits_of_64(extreme_64(f64(a), f64(b), false)))
LANEWISE_64(max_f64, bits_of_64(extreme_64(f64(a), f64(b), true)))

/* As `_EXACT` in instructions/floats.py. */
enum { ADD, SUB, MUL, FMA, DIV, SQRT, FROM_SIGNED, FROM_UNSIGNED };

static void in_mode(volatile double *out, Warp *w, const s32 *o, int function, int mode) {
    fesetround((int[]){FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD}[mode]);
    for (int l = 0; l < 32; l++) {
        /* Volatile, so that the arithmetic stays between the two changes of mode. */
        volatile u64 bits = R64(2);
        double a = f64(bits), b = f64(R64(4)), c = f64(R64(6));
        switch (function) {
        case ADD: out[l] = a + b; break;
        case SUB: out[l] = a - b; break;
        case MUL: out[l] = a * b; break;
        case FMA: out[l] = fma(a, b, c); break;
        case DIV: out[l] = a / b; break;
        case SQRT: out[l] = sqrt(a); break;
        case FROM_SIGNED: out[l] = (s64)bits; break;
        default: out[l] = fabs((s64)(bits >> 32) * 0x1p32 + (s64)(u32)bits);
        }
    }
    fesetround(FE_TONEAREST);
}

/* The function p[0] of doubles, in the rounding mode p[1]. With TO_ODD, p[2] is the mode that signs a zero. */
OP(exact) {
    double down[32], up[32];
    bool to_odd = op->p[1] == TO_ODD;
    in_mode(up, w, o, op->p[0], to_odd ? UP : op->p[1]);
    if (to_odd) in_mode(down, w, o, op->p[0], DOWN);
    for (int l = 0; l < 32; l++) {
        bool lower = to_odd && (down[l] == up[l] ? op->p[2] == DOWN : bits_of_64(down[l]) & 1);
        u64 bits = bits_of_64(lower ? down[l] : up[l]);
        R(0)[l] = bits, R(1)[l] = bits >> 32;
    }
}
