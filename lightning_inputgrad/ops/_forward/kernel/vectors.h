// Vectors of the CPU's own width, and the elementary functions on them. All let NaN through.
//
// The compiler is given REAL, VECTOR_BYTES and REGISTERS.

#include <math.h>

#include <limits>
#include <utility>

namespace {

using Real = REAL;
typedef Real Vector __attribute__((vector_size(VECTOR_BYTES)));
using Bits = decltype(Vector{} < Vector{});

constexpr int LANES = VECTOR_BYTES / sizeof(Real);
constexpr bool IS_DOUBLE = sizeof(Real) == 8;
constexpr int MANTISSA_BITS = IS_DOUBLE ? 52 : 23;

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

INLINE Vector splat(Real value) { return value - Vector{}; }
INLINE Bits sign_of(Vector x) { return (Bits)x & (Bits)splat(-0.0); }
INLINE Vector flip(Vector x, Bits sign) { return (Vector)((Bits)x ^ sign); }
INLINE Vector magnitude(Vector x) { return flip(x, sign_of(x)); }
INLINE Vector at_most(Vector x, Real limit) { return splat(limit) < x ? splat(limit) : x; }
INLINE Vector at_least(Vector x, Real limit) { return splat(limit) > x ? splat(limit) : x; }

// Adding this rounds a number to an integer, which then stands in the lowest bits.
constexpr Real ROUNDER = 1.5 * (1LL << MANTISSA_BITS);

// 2^n, from n + ROUNDER.
INLINE Vector power_of_two(Vector rounded) { return (Vector)(((Bits)rounded << MANTISSA_BITS) + (Bits)splat(1)); }

template <typename Function>
INLINE Vector by_lanes(Vector x, Function function) {
    UNROLL for (int lane = 0; lane < LANES; ++lane) x[lane] = function(x[lane]);
    return x;
}

// Halves go to the even neighbour, as in torch.
INLINE Vector nearest_integer(Vector x) {
    constexpr Real WHOLE = 1LL << MANTISSA_BITS;  // all numbers from here on are integers
    return magnitude(x) < WHOLE ? flip((magnitude(x) + WHOLE) - WHOLE, sign_of(x)) : x;
}

INLINE Vector truncated_remainder(Vector x, Vector y) {
    for (int lane = 0; lane < LANES; ++lane) x[lane] = fmod(x[lane], y[lane]);
    return x;
}

// The sum of square^k / (2 k + 1) for k < TERMS, which is atanh(s) / s if square = s^2, and atan(s) / s if it is -s^2.
template <int TERMS>
INLINE Vector odd_series(Vector square) {
    Vector series{};
    UNROLL for (int k = TERMS - 1; k >= 0; --k) series = series * square + Real(1.0 / (2 * k + 1));
    return series;
}

constexpr double factorial(int n) { return n ? n * factorial(n - 1) : 1; }

// The sum of x^k / (FIRST + STEP k)! for k < TERMS, by Horner's rule.
template <int FIRST, int STEP, int TERMS>
INLINE Vector taylor_series(Vector x) {
    constexpr Real coefficient = 1 / factorial(FIRST);
    if constexpr (TERMS == 1) {
        return splat(coefficient);
    } else {
        return coefficient + x * taylor_series<FIRST + STEP, STEP, TERMS - 1>(x);
    }
}

// --- The exponential function, and what follows from it ---

// exp(x) = 2^n (1 + rest).
struct Exponential {
    Vector rounded;  // n + ROUNDER
    Vector rest;
};

INLINE Exponential split_exponential(Vector x) {
    // The first part of ln 2 has so few bits that its multiples are exact.
    constexpr Real LN2_HIGH = 355.0 / 512, LN2_LOW = -2.1219444005469058277e-4;
    Vector rounded = x * Real(M_LOG2E) + ROUNDER, n = rounded - ROUNDER;
    Vector r = x - n * LN2_HIGH - n * LN2_LOW;
    return {rounded, r + r * r * taylor_series<2, 1, IS_DOUBLE ? 12 : 6>(r)};
}

INLINE Vector exponential(Vector x) {
    constexpr Real OUT_OF_RANGE = IS_DOUBLE ? 750 : 105;
    auto [rounded, rest] = split_exponential(at_least(at_most(x, OUT_OF_RANGE), -OUT_OF_RANGE));
    // 2^n itself may be out of range, so it comes in two factors.
    Vector n = rounded - ROUNDER, half = n * Real(0.5) + ROUNDER;
    return (1 + rest) * power_of_two(half) * power_of_two(n - (half - ROUNDER) + ROUNDER);
}

INLINE Vector exponential_minus_one(Vector x) {
    constexpr Real ONE_IS_LOST = 40;
    auto [rounded, rest] = split_exponential(at_least(at_most(x, ONE_IS_LOST), -ONE_IS_LOST));
    Vector scale = power_of_two(rounded);
    return x > ONE_IS_LOST ? exponential(x) : scale * rest + (scale - 1);
}

INLINE Vector hyperbolic_tangent(Vector x) {
    constexpr Real SATURATED = IS_DOUBLE ? 20 : 9.5;
    Vector size = at_most(magnitude(x), SATURATED);
    if constexpr (IS_DOUBLE) {
        auto [rounded, rest] = split_exponential(2 * size);
        Vector scale = power_of_two(rounded), expm1 = scale * rest + (scale - 1);
        return flip(expm1 / (expm1 + 2), sign_of(x));
    } else {
        // As `tanh_by_fraction` in `pointwise.py`: tanh(x / 2) = p / q by Lambert's continued fraction.
        Vector square = size * size;
        Vector p = size * (Real(135135. / 2) + square * (Real(17325. / 8) + square * (Real(378. / 32) + square / 128)));
        Vector q = 135135 + square * (Real(62370. / 4) + square * (Real(3150. / 16) + square * Real(28. / 64)));
        Vector twice = 2 * p * q, gap = q - p;
        return flip(twice / (twice + gap * gap), sign_of(x));
    }
}

INLINE Vector sigmoid(Vector x) {
    Vector small = exponential(-magnitude(x));
    return (x > 0 ? splat(1) : small) / (1 + small);
}

INLINE Vector softplus(Vector x) {
    // log(1 + small) = 2 atanh(s), and s is at most 1/3.
    Vector small = exponential(-magnitude(x)), s = small / (2 + small);
    return at_least(x, 0) + 2 * s * odd_series<IS_DOUBLE ? 17 : 8>(s * s);
}

// --- The logarithm and the arc tangent ---

INLINE Vector logarithm(Vector x) {
    // x = 2^n m with m between the roots of 1/2 and 2. Then log(m) = 2 atanh(s), and s is at most 0.172.
    Bits n = ((Bits)x - (Bits)splat(M_SQRT1_2)) >> MANTISSA_BITS;
    Vector m = (Vector)((Bits)x - (n << MANTISSA_BITS)), s = (m - 1) / (m + 1);
    Vector exponent = (Vector)(n + (Bits)splat(ROUNDER)) - ROUNDER;
    Vector result = exponent * Real(M_LN2) + 2 * s * odd_series<IS_DOUBLE ? 11 : 5>(s * s);
    constexpr Real SMALLEST = std::numeric_limits<Real>::min(), INFINITE = std::numeric_limits<Real>::infinity();
    result = x < SMALLEST ? splat(-INFINITE) : result;
    return x >= 0 ? (x < INFINITE ? result : x) : splat(NAN);
}

INLINE Vector logarithm_of_one_plus(Vector x) {
    // The second term makes up for the rounding of the sum.
    Vector sum = 1 + x;
    return logarithm(sum) + (x - (sum - 1)) / sum;
}

INLINE Vector arc_tangent(Vector x) {
    // Turning by a quarter or an eighth of a circle leaves a tangent of at most tan(pi / 8).
    Vector size = magnitude(x);
    Bits is_steep = size > Real(M_SQRT2 + 1), is_flat = size <= Real(M_SQRT2 - 1);
    Vector t = (is_steep ? splat(-1) : is_flat ? size : size - 1) / (is_steep ? size : is_flat ? splat(1) : size + 1);
    Vector turn = is_steep ? splat(M_PI_2) : is_flat ? splat(0) : splat(M_PI_4);
    return flip(turn + t * odd_series<IS_DOUBLE ? 21 : 9>(-t * t), sign_of(x));
}

// --- The error function ---

// erfc(x) exp(x^2) is smooth in t = 9 / (3 + x) - 2, which runs from 1 to -1 as x runs from 0 to ERF_SATURATED.
constexpr Real ERF_SATURATED = 6;

struct ChebyshevSeries {
    static constexpr int TERMS = IS_DOUBLE ? 20 : 10;
    Real coefficients[TERMS];

    ChebyshevSeries() {
        const long double pi = acosl(-1);
        for (int k = 0; k < TERMS; ++k) {
            long double sum = 0;
            for (int node = 0; node < TERMS; ++node) {
                long double angle = pi * (node + 0.5L) / TERMS, x = 9 / (cosl(angle) + 2) - 3;
                sum += erfcl(x) * expl(x * x) * cosl(k * angle);
            }
            coefficients[k] = sum * (k ? 2 : 1) / TERMS;
        }
    }

    // By Clenshaw's recurrence.
    INLINE Vector operator()(Vector t) const {
        Vector next{}, after_next{};
        UNROLL for (int k = TERMS - 1; k > 0; --k) {
            after_next = std::exchange(next, 2 * t * next + (coefficients[k] - after_next));
        }
        return t * next + (coefficients[0] - after_next);
    }
} const SCALED_ERFC;

// Its error is small beside 1, which is all that GELU needs.
INLINE Vector quick_error_function(Vector x) {
    Vector size = at_most(magnitude(x), ERF_SATURATED);
    return flip(1 - exponential(-size * size) * SCALED_ERFC(9 / (3 + size) - 2), sign_of(x));
}

// Near zero, the Taylor series keeps all digits.
INLINE Vector error_function(Vector x) {
    Vector series{};
    UNROLL for (int k = IS_DOUBLE ? 13 : 6; k >= 0; --k) {
        series = Real(M_2_SQRTPI / (2 * k + 1)) - series * (x * x) * Real(1.0 / (k + 1));
    }
    return magnitude(x) < Real(0.5) ? x * series : quick_error_function(x);
}

// --- Sine and cosine ---

// Beyond this, multiples of the parts of pi/2 are no longer exact.
constexpr Real LARGEST_QUICK_ANGLE = IS_DOUBLE ? 1e6 : 6000;

INLINE void sine_and_cosine(Vector x, Vector& sine, Vector& cosine) {
    constexpr Real HIGH = IS_DOUBLE ? 0x1.921fb544p0 : 0x1.922p0;
    constexpr Real MIDDLE = IS_DOUBLE ? 0x1.0b4611a6p-34 : -0x1.2aep-18;
    constexpr Real LOW = IS_DOUBLE ? 0x1.3198a2e037073p-69 : -0x1.de973ep-31;
    constexpr int TERMS = IS_DOUBLE ? 9 : 5;
    Vector rounded = x * Real(M_2_PI) + ROUNDER, quarters = rounded - ROUNDER;
    Vector r = x - quarters * HIGH - quarters * MIDDLE - quarters * LOW;
    Vector odd = r * taylor_series<1, 2, TERMS>(-r * r), even = taylor_series<0, 2, TERMS + 1>(-r * r);
    // The two lowest bits give the quadrant.
    constexpr int SECOND_BIT_TO_SIGN = 8 * sizeof(Real) - 2;
    Bits quadrant = (Bits)rounded, is_swapped = (quadrant & 1) != 0;
    sine = flip(is_swapped ? even : odd, (quadrant & 2) << SECOND_BIT_TO_SIGN);
    cosine = flip(is_swapped ? odd : even, ((quadrant + 1) & 2) << SECOND_BIT_TO_SIGN);
}

// --- Transposing ---

// Picks lanes of two vectors. In each block of 2 * SIZE lanes, the same half comes from the first and the second.
template <int SIZE, int HALF, int... LANE>
INLINE Vector halves(Vector first, Vector second, std::integer_sequence<int, LANE...>) {
#ifdef __clang__
    return __builtin_shufflevector(first, second, (LANE + HALF * SIZE + (LANE & SIZE ? LANES - SIZE : 0))...);
#else
    return __builtin_shuffle(first, second, Bits{(LANE + HALF * SIZE + (LANE & SIZE ? LANES - SIZE : 0))...});
#endif
}

// Swaps the blocks beside the diagonal, from the largest to single numbers.
template <int SIZE = LANES / 2>
INLINE void transpose(Vector (&square)[LANES]) {
    constexpr auto lanes = std::make_integer_sequence<int, LANES>{};
    UNROLL for (int line = 0; line < LANES; ++line) {
        if (!(line & SIZE)) {
            Vector upper = square[line], lower = square[line + SIZE];
            square[line] = halves<SIZE, 0>(upper, lower, lanes);
            square[line + SIZE] = halves<SIZE, 1>(upper, lower, lanes);
        }
    }
    if constexpr (SIZE > 1) transpose<SIZE / 2>(square);
}

}  // namespace
