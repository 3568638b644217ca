/* The products of mma and wgmma, summed as the hardware sums them.

   A block of products and the running total are aligned to the largest exponent among them, where a product's exponent
   is the sum of its factors'. Each is truncated to some fractional bits. Their exact sum is truncated to the total's
   width, and is the running total of the next block. `Summation` in instructions/tensor_cores.py has each card's sizes.

   The outputs are four registers for each 8 columns. The inputs are A's four registers, two of B for each 8 columns,
   the totals so far, a predicate that says whether to use those, and then any block scales and their selectors.
   p[0] and p[1] describe the elements of A and B, p[2] the summation, and p[3] the scales. */

#define ELEMENT_BITS(element) ((element) >> 16 & 63)
#define ELEMENT_SHIFT(element) ((element) >> 22 & 15) /* Unused bits below the number. */
#define BLOCK(summation) ((summation) & 255)
#define FRACTION_BITS(summation) ((summation) >> 8 & 255)
#define TOTAL_BITS(summation) ((summation) >> 16 & 255) /* Of the mantissa. 10 is fp16, which rounds to nearest. */
enum { MAX_DEPTH = 64, NO_EXPONENT = -1000, ONLY_ZERO_PRODUCTS = -90 };

/* The numbers of A's 16 rows, or of B's 8 columns. */
typedef struct {
    float value[MAX_DEPTH * 16] __attribute__((aligned(64)));
    s32 exponent[MAX_DEPTH * 16];
} Factors;

/* Element e of `count` words goes to `count` * e onwards. An integer's format has no exponent, and is 1 if signed. */
INLINE void unpack(Factors *restrict out, const u32 *restrict words, int count, int element) {
    const int bits = ELEMENT_BITS(element), m = MANTISSA_BITS(element), e = EXPONENT_BITS(element);
    for (int index = 0; index < 32 / bits; index++) {
        float *restrict value = out->value + index * count;
        s32 *restrict exponent = out->exponent + index * count;
        const int shift = index * bits + ELEMENT_SHIFT(element);
        if (!e) {
            const u32 keep = m ? ~0u : low_bits(bits);
            for (int i = 0; i < count; i++)
                value[i] = (s32)((s32)(words[i] << (32 - bits - shift)) >> (32 - bits) & keep);
            continue;
        }
        const u32 ones = low_bits(m + e), infinity = low_bits(e) << m, bias = BIAS(element);
        const u32 first_special = SPECIALS(element) == IEEE ? infinity : SPECIALS(element) == ONE_NAN ? ones : ~0u;
        const float unit = power_of_two(-m);
        for (int i = 0; i < count; i++) {
            u32 code = words[i] >> shift, size = code & ones, field = MAX(size >> m, 1u);
            float number = (s32)(size - ((field - 1) << m)) * unit * f32((field - bias + 127) << 23);
            u32 special = size == infinity ? 0x7f800000 : CANONICAL_NAN;
            value[i] = f32((size >= first_special ? special : bits_of(number)) | code >> (m + e) << 31);
            exponent[i] = size ? (s32)(field - bias) : NO_EXPONENT;
        }
    }
}

/* Where `unpack` has put depth k of A's row 0, and of B's column 0. Rows are 1 apart, and columns 4. */
INLINE int left_at(int k, int each) {
    return k % each * 128 + k / each * 16;
}
INLINE int right_at(int k, int each) { return k % each * 64 + k / each / 4 * 32 + k / each % 4; }

/* Some of the 16 rows, as many as the processor takes at once. */
#if defined(__AVX512F__)
enum { ROWS = 16 };
#define LARGER(a, b) (Words) _mm512_max_epi32((__m512i)(a), (__m512i)(b))
#elif defined(__AVX2__)
enum { ROWS = 8 };
#define LARGER(a, b) (Words) _mm256_max_epi32((__m256i)(a), (__m256i)(b))
#else
enum { ROWS = 4 };
#define LARGER(a, b) where((a) > (b), a, b)
#endif
typedef float Floats __attribute__((vector_size(4 * ROWS), aligned(4), may_alias));
typedef s32 Words __attribute__((vector_size(4 * ROWS), aligned(4), may_alias));
#define UNROLLED _Pragma("GCC unroll 32")
#define TO_FLOATS(words) __builtin_convertvector(words, Floats)
#define TO_WORDS(floats) __builtin_convertvector(floats, Words)

INLINE Words where(Words chosen, Words a, Words b) { return (chosen & a) | (~chosen & b); }
INLINE Floats powers_of_two(Words exponents) { return (Floats)((exponents + 127) << 23); }

/* The sum of three words, truncated to a float. */
INLINE Words truncated_sum(Words a, Words b, Words c) {
    Floats high = TO_FLOATS((a >> 12) + (b >> 12) + (c >> 12)) * 4096,
           low = TO_FLOATS((a & 4095) + (b & 4095) + (c & 4095));
    Floats nearest = high + low, lost = low - (nearest - high);
    return (Words)nearest + (lost * nearest < 0);
}

/* For fp16 and fp8, whose products and their scaled values fit a float. */
INLINE void add_block(float total[8][16], const Factors *a, const Factors *b, int first, int block, int each,
                      int summation) {
    const s32 fraction = FRACTION_BITS(summation), kept = ~low_bits(23 - TOTAL_BITS(summation));
    for (int column = 0; column < 8; column++)
        for (int row = 0; row < 16; row += ROWS) {
            const int i = left_at(first, each) + row, j = right_at(first, each) + 4 * column;
            Floats before = *(Floats *)&total[column][row], plain[2] = {before};
            Words tops[2] = {((Words)before >> 23 & 255) - 127, (Words){0} + ONLY_ZERO_PRODUCTS}, sums[2] = {0};
            UNROLLED for (int k = 0; k < block; k++) {
                Words exponent = *(Words *)(a->exponent + i + left_at(k, each)) + b->exponent[j + right_at(k, each)];
                tops[k % 2] = LARGER(tops[k % 2], exponent);
            }
            Words top = LARGER(tops[0], tops[1]);
            Floats scale = powers_of_two(fraction - top);
            UNROLLED for (int k = 0; k < block; k++) {
                Floats product = *(Floats *)(a->value + i + left_at(k, each)) * b->value[j + right_at(k, each)];
                plain[k % 2] += product, sums[k % 2] += TO_WORDS(product * scale);
            }
            Floats sum =
                (Floats)truncated_sum(sums[0], sums[1], TO_WORDS(before * scale)) * powers_of_two(top - fraction);
            Words finite = where(top == ONLY_ZERO_PRODUCTS, (Words)(before + 0.0f), (Words)sum) & kept;
            Words plain_sum = (Words)(plain[0] + plain[1]);
            *(Words *)&total[column][row] = where((plain_sum & 0x7f800000) == 0x7f800000, plain_sum, finite);
        }
}

/* The same for any terms. */
static float add_terms(float total, const double *terms, const s32 *exponents, int count, int summation) {
    const bool is_f16 = TOTAL_BITS(summation) == 10;
    s32 top = total ? MAX((s32)(bits_of(total) >> 23 & 255) - 127, is_f16 ? -14 : -126) : -132;
    double plain = total;
    for (int k = 0; k < count; k++) plain += terms[k], top = MAX(top, exponents[k]);
    if (!isfinite(plain)) return plain;
    double scale = power_of_two(FRACTION_BITS(summation) - top), sum = 0 + trunc(total * scale);
    for (int k = 0; k < count; k++) sum += trunc(terms[k] * scale);
    sum /= scale;
    if (is_f16) return decode(encode(sum, F16, NEAREST, false), F16);
    if (fabs(sum) >= 0x1p128) return copysign(INFINITY, sum);
    return f32(encode(sum, F32, TO_ZERO, false) & ~low_bits(23 - TOTAL_BITS(summation)));
}

INLINE void dot(float out[16], const Factors *a, const Factors *b, int column, int first, int count, int each) {
    for (int row = 0; row < 16; row += ROWS) {
        const int i = left_at(first, each) + row, j = right_at(first, each) + 4 * column;
        Floats sums[4] = {0};
        UNROLLED for (int k = 0; k < count; k++)
            sums[k % 4] += *(Floats *)(a->value + i + left_at(k, each)) * b->value[j + right_at(k, each)];
        *(Floats *)(out + row) = sums[0] + sums[1] + (sums[2] + sums[3]);
    }
}

typedef struct {
    double value;
    s32 exponent;
} Scale;

/* `scales` has how many there are along the depth, and 8 if they are fp8 and not powers of two. */
static Scale scale_of(u32 word, int byte, int scales) {
    u32 code = word >> 8 * byte & 255;
    if (scales & 8)
        return (Scale){decode(code & 127, ONE_NAN << 12 | 4 << 8 | 3),
                       code & 127 ? MAX((s32)(code >> 3 & 15), 1) - 7 : NO_EXPONENT};
    return (Scale){code == 255 ? NAN : power_of_two(code - 127), code - 127};
}

/* With block scales, or for formats with the range of a float. The 16 products of fp4 under a scale are one term.
   `o` has, for A and then for B, the scales' register, the first byte and the thread of each quad that gives them. */
static void add_slowly(float total[8][16], const Factors *a, const Factors *b, Warp *w, const Op *op, const s32 *o) {
    const int each = 32 / ELEMENT_BITS(op->p[0]), depth = 8 * each, scales = op->p[3], count = MAX(scales & 7, 1);
    const int block = BLOCK(op->p[2]), width = each == 8 ? 16 : 1;
    Scale left[16][4], right[8][4];
    for (int part = 0; part < count; part++)
        for (int i = 0; i < 16; i++) {
            left[i][part] = scales ? scale_of(R(0)[i % 8 * 4 + R(2)[0] % 2 * 2 + i / 8], (R(1)[0] + part) % 4, scales)
                                   : (Scale){1, 0};
            right[i % 8][part] =
                scales ? scale_of(R(3)[i % 8 * 4 + R(5)[0] % 4], (R(4)[0] + part) % 4, scales) : (Scale){1, 0};
        }
    for (int column = 0; column < 8; column++)
        for (int first = 0; first < depth; first += block) {
            double terms[16][32];
            s32 exponents[16][32];
            for (int term = 0, k = first; k < first + block; term++, k += width) {
                float group[16];
                if (width > 1) dot(group, a, b, column, k, 16, 8);
                for (int row = 0, part = k * count / depth, i = left_at(k, each), j = right_at(k, each) + 4 * column;
                     row < 16; row++) {
                    double product = width > 1 ? group[row] : (double)a->value[i + row] * b->value[j];
                    terms[row][term] = product * left[row][part].value * right[column][part].value;
                    exponents[row][term] = left[row][part].exponent + right[column][part].exponent +
                                           (width > 1 ? 0 : a->exponent[i + row] + b->exponent[j]);
                }
            }
            for (int row = 0; row < 16; row++)
                total[column][row] = add_terms(total[column][row], terms[row], exponents[row], block / width, op->p[2]);
        }
}

/* p[2] is whether the totals saturate. A row's products add up exactly in a float. */
INLINE void add_integers(s32 total[8][16], const Factors *a, const Factors *b, int each, bool saturates) {
    for (int column = 0; column < 8; column++) {
        float sums[16];
        dot(sums, a, b, column, 0, 8 * each, each);
        for (int row = 0; row < 16; row++) {
            s64 sum = (s64)total[column][row] + (s32)sums[row];
            total[column][row] = (u32)(saturates ? MAX(MIN(sum, INT32_MAX), INT32_MIN) : sum);
        }
    }
}

/* Two registers hold rows 0 to 7 and 8 to 15, and a quad of lanes has four columns of one row. */
INLINE void to_columns(u32 *restrict out, int stride, const u32 *upper, const u32 *lower, u32 keep) {
    u32 rows[64];
    memcpy(rows, upper, sizeof(Register)), memcpy(rows + 32, lower, sizeof(Register));
    _Pragma("GCC unroll 1") for (int row = 0; row < 16; row++)
        for (int j = 0; j < 4; j++) out[j * stride + row] = rows[4 * row + j] & keep;
}

INLINE void to_rows(u32 *upper, u32 *lower, const u32 *restrict in, int stride) {
    u32 rows[64];
    _Pragma("GCC unroll 1") for (int row = 0; row < 16; row++)
        for (int j = 0; j < 4; j++) rows[4 * row + j] = in[j * stride + row];
    memcpy(upper, rows, sizeof(Register)), memcpy(lower, rows + 32, sizeof(Register));
}

OP(product) {
    const int tiles = op->outputs / 4, each = 32 / ELEMENT_BITS(op->p[0]), summation = op->p[2],
              block = BLOCK(summation);
    const int first_a = op->outputs, first_b = first_a + 4, first_c = first_b + 2 * tiles,
              use_c = first_c + op->outputs;
    const bool is_integer = !EXPONENT_BITS(op->p[0]);
    const bool is_quick = !op->p[3] && EXPONENT_BITS(op->p[0]) < 8 && TOTAL_BITS(summation) != 10;
    Factors a, b;
    u32 words[128];
    for (int i = 0; i < 2; i++) to_columns(words + 64 * i, 16, R(first_a + 2 * i), R(first_a + 2 * i + 1), ~0u);
    unpack(&a, words, 128, op->p[0]);
    for (int tile = 0; tile < tiles; tile++) {
        union {
            u32 bits[128];
            s32 whole[8][16];
            float real[8][16];
        } total;
        for (int i = 0; i < 2; i++) {
            memcpy(words + 32 * i, R(first_b + 2 * tile + i), sizeof(Register));
            to_columns(total.bits + 16 * i, 32, R(first_c + 4 * tile + i), R(first_c + 4 * tile + i + 2), -R(use_c)[0]);
        }
        unpack(&b, words, 64, op->p[1]);
        if (is_integer && each == 4) add_integers(total.whole, &a, &b, 4, summation);
        else if (is_integer) add_integers(total.whole, &a, &b, 8, summation);
        else if (!is_quick) add_slowly(total.real, &a, &b, w, op, o + use_c + 1);
        else
            for (int first = 0; first < 8 * each; first += block) {
                if (each == 2 && block == 8) add_block(total.real, &a, &b, first, 8, 2, summation);
                else if (each == 2) add_block(total.real, &a, &b, first, 16, 2, summation);
                else if (block == 16) add_block(total.real, &a, &b, first, 16, 4, summation);
                else add_block(total.real, &a, &b, first, 32, 4, summation);
            }
        for (int i = 0; i < 128 && !is_integer; i++) total.bits[i] = result(f32(total.bits[i]));
        for (int i = 0; i < 2; i++) to_rows(R(4 * tile + i), R(4 * tile + i + 2), total.bits + 16 * i, 32);
    }
}
