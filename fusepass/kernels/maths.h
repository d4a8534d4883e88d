// Logarithms and exponentials of float32 lanes, with IEEE special values and subnormals.
// The error beside each function is its worst over all 2^32 inputs (tools/check_ulp.py).
// Polynomials are evaluated in pairs, because these loops are bound by latency.
namespace fusepass::lanes {

constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
// The high part has so few bits that its product with any exponent is exact.
constexpr float kLn2High = 0.693145751953125f, kLn2Low = 1.428606765e-6f;
constexpr float kLn2 = 0.6931471806f, kLog2E = 1.442695041f;
constexpr uint32_t kSqrtHalfBits = 0x3f3504f3, kOneBits = 0x3f800000, kExponentBits = 0xff800000;

// log1p(r) - r, divided by r^2.
FUSEPASS_INLINE Floats log_polynomial(Floats r, Floats r2) {
  Floats low = fma(r2, fma(r, kLog[4], kLog[3]), fma(r, kLog[2], kLog[1]));
  Floats high = fma(r2, fma(r, kLog[8], kLog[7]), fma(r, kLog[6], kLog[5]));
  return fma(r, fma(r2 * r2, high, low), kLog[0]);
}

// Each base gives the logarithm of 2^e (1 + r).
struct Natural {
  static FUSEPASS_INLINE Floats log(Floats e, Floats r) {
    Floats r2 = r * r;
    return fma(e, kLn2, fma(r2, log_polynomial(r, r2), r));
  }
};

struct Binary {
  static FUSEPASS_INLINE Floats log(Floats e, Floats r) {
    Floats r2 = r * r;
    return fma(r, kLog2E, fma(r2 * kLog2E, log_polynomial(r, r2), r * 1.925963034e-8f)) + e;
  }
};

struct Decimal {
  static FUSEPASS_INLINE Floats log(Floats e, Floats r) {
    Floats r2 = r * r;
    Floats low = fma(e, 4.605038981e-6f, r * -1.010304995e-8f);
    Floats high = fma(r, 0.4342944920f, fma(r2 * 0.4342944920f, log_polynomial(r, r2), low));
    return fma(e, 0.301025390625f, high);
  }
};

FUSEPASS_INLINE Floats exponent(Bits offset) {
  return __builtin_convertvector((Ints)offset >> 23, Floats);
}

// x is negative, zero, subnormal, infinite or NaN.
FUSEPASS_INLINE Ints unusual(Floats x) { return (Ints)((Bits)x + 0x7f800000u) > (int32_t)0xfeffffff; }

template <typename Base>
FUSEPASS_INLINE Floats logarithm(Floats x) {
#if defined(FUSEPASS_AVX512)
  // These two instructions handle every special value. A negative x gets a mantissa of NaN.
  Floats m = _mm512_getmant_ps(x, _MM_MANT_NORM_1_2, (_MM_MANTISSA_SIGN_ENUM)3);
  Floats e = _mm512_getexp_ps(x);
  Ints halved = m >= 0x1.6a09e6p0f;
  return Base::log(halved ? e + 1 : e, halved ? fma(m, 0.5f, -1.0f) : m - 1);
#else
  // Zeros are common in probabilities, so they do not take the slow branch.
  Bits offset = (Bits)x - kSqrtHalfBits;
  Floats e = exponent(offset);
  Ints zero = x == 0;
  if (__builtin_expect(any(unusual(x), /*except=*/zero), 0)) {
    Ints subnormal = x < std::numeric_limits<float>::min();
    offset = (Bits)(subnormal ? x * 0x1p23f : x) - kSqrtHalfBits;
    e = exponent(offset) - (subnormal ? all(23) : all(0));
    e = x < 0 ? all(kNaN) : (x < kInf ? e : x);
  }
  Floats r = (Floats)((offset & ~kExponentBits) + kSqrtHalfBits) - 1;
  return Base::log(zero ? all(-kInf) : e, r);
#endif
}

// 0.92 ULP, at 0x1.931e42p+0
FUSEPASS_INLINE Floats log(Floats x) { return logarithm<Natural>(x); }
// 1.02 ULP, at 0x1.65127ap+0
FUSEPASS_INLINE Floats log2(Floats x) { return logarithm<Binary>(x); }
// 0.99 ULP, at 0x1.55245ep-1
FUSEPASS_INLINE Floats log10(Floats x) { return logarithm<Decimal>(x); }

// 1.46 ULP, at 0x1.a84c8ep-2
FUSEPASS_INLINE Floats log1p(Floats x) {
  // 1 + x only chooses the exponent; r = x 2^-e + (2^-e - 1) keeps the low bits of x.
  // 2^-e is built four times too large, to stay normal when e is 128.
  Floats sum = x + 1;
  Bits offset = (Bits)sum - kSqrtHalfBits;
  Bits shift = offset & kExponentBits;
  Floats r = (Floats)((Bits)x - shift) + fma((Floats)(0x40800000u - shift), 0.25f, -1.0f);
  Floats e = exponent(offset);
#if defined(FUSEPASS_AVX512)
  // One instruction puts in the results for a sum that is NaN, 0, infinite or negative.
  Floats result = _mm512_fixupimm_ps(Natural::log(e, r), sum, _mm512_set1_epi32(0x03530433), 0);
#else
  if (__builtin_expect(any(unusual(sum)), 0)) {
    Ints usual = (sum > 0) & (sum < kInf);
    r = usual ? r : all(0);
    e = usual ? e : (sum == 0 ? all(-kInf) : (sum < 0 ? all(kNaN) : sum));
  }
  Floats result = Natural::log(e, r);
#endif
  // The result has the sign of x, which matters for -0.
  return (Floats)((Bits)result | ((Bits)x & 0x80000000u));
}

// x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
struct Reduced {
  static constexpr float kRound = 0x1.8p23f;
  Floats rounded, r;

  FUSEPASS_INLINE explicit Reduced(Floats x) : rounded(fma(x, kLog2E, kRound)) {
    Floats n = rounded - kRound;
    r = fma(n, -kLn2Low, fma(n, -kLn2High, x));
  }
  FUSEPASS_INLINE Bits n_as_exponent() const { return (Bits)rounded << 23; }
  FUSEPASS_INLINE Floats exp_r() const {
    Floats r2 = r * r;
    Floats high = fma(r2, kExp[4], fma(r, kExp[3], kExp[2]));
    return fma(r, fma(r, fma(r2, high, fma(r, kExp[1], kExp[0])), 1.0f), 1.0f);
  }
};

// 0.92 ULP, at 0x1.dfa43cp+5
// Masked logits are zeroed outright, since an underflowing product is slow on Intel.
FUSEPASS_INLINE Floats exp(Floats x) {
#if defined(FUSEPASS_AVX512)
  Reduced parts(at_most(x, all(89.0f)));
  __mmask16 survives = _mm512_cmp_ps_mask(x, all(-104.0f), _CMP_NLT_UQ);
  return _mm512_maskz_scalef_ps(survives, parts.exp_r(), parts.rounded - Reduced::kRound);
#else
  if (__builtin_expect(any((Ints)abs(x) > (Ints)all(86.5f)), 0)) {
    Ints vanishes = x < -104.0f;
    Reduced parts(vanishes ? all(0) : at_most(x, all(89.0f)));
    Ints n = (Ints)((Bits)parts.rounded - (Bits)all(Reduced::kRound));
    Floats first = (Floats)(((Bits)(n >> 1) << 23) + kOneBits);
    Floats second = (Floats)(((Bits)(n - (n >> 1)) << 23) + kOneBits);
    return vanishes ? all(0) : parts.exp_r() * first * second;
  }
  Reduced parts(x);
  return (Floats)((Bits)parts.exp_r() + parts.n_as_exponent());
#endif
}

// 1.46 ULP, at 0x1.0ffefap+4
FUSEPASS_INLINE Floats expm1(Floats x) {
  Reduced parts(at_most(at_least(x, all(-20.0f)), all(89.0f)));
  Floats r = parts.r, r2 = r * r;
  Floats high = fma(r2, fma(r, kExpm1[5], kExpm1[4]), fma(r, kExpm1[3], kExpm1[2]));
  Floats expm1_r = fma(r2, fma(r2, high, fma(r, kExpm1[1], kExpm1[0])), r);
  // Half of 2^n, so that n = 128 does not overflow.
  Floats half = (Floats)(parts.n_as_exponent() + 0x3f000000u);
  return abs(x) < 0x1p-25f ? x : fma(expm1_r, half, half - 0.5f) * 2;
}

// 2.41 ULP, at -0x1.0a111ap+2
FUSEPASS_INLINE Floats sigmoid(Floats x) {
  Floats small = exp((Floats)((Bits)x | 0x80000000u));
  return (x < 0 ? small : all(1)) / (small + 1);
}

}  // namespace fusepass::lanes
