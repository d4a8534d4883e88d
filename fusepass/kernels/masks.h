// Comparisons, selects and bool arrays. The templates are ATen's own code; the overloads for
// float32 use vector extensions, which let the compiler keep a mask in a mask register.
namespace fusepass {

#if defined(FUSEPASS_AVX512) || defined(FUSEPASS_AVX2)
#define FUSEPASS_FOR_LANES(name, expression)                                                  \
  FUSEPASS_INLINE Vector1 name(const Vector1& x, const Vector1& y) {                          \
    lanes::Floats a = x, b = y;                                                               \
    return (lanes::Floats)(expression);                                                       \
  }                                                                                           \
  FUSEPASS_INLINE Vector2 name(const Vector2& x, const Vector2& y) {                          \
    return Vector2(name(x[0], y[0]), name(x[1], y[1]));                                       \
  }
#else
#define FUSEPASS_FOR_LANES(name, expression)
#endif

using Vector1 = Vectorized<float>;
using Vector2 = VectorizedN<float, 2>;

#define FUSEPASS_BINARY(name, stock, ours)     \
  template <typename X, typename Y>            \
  inline auto name(const X& a, const Y& b) {   \
    return stock;                              \
  }                                            \
  FUSEPASS_FOR_LANES(name, ours)

FUSEPASS_BINARY(eq, a == b, a == b)
FUSEPASS_BINARY(ne, a != b, a != b)
FUSEPASS_BINARY(lt, a < b, a < b)
FUSEPASS_BINARY(le, a <= b, a <= b)
FUSEPASS_BINARY(gt, a > b, a > b)
FUSEPASS_BINARY(ge, a >= b, a >= b)
// Only a is tested for NaN, so the test folds away for a constant and never waits for an accumulator.
FUSEPASS_BINARY(maximum, at::vec::maximum(a, b), lanes::unless_nan(a, lanes::at_least(b, a)))
FUSEPASS_BINARY(minimum, at::vec::minimum(a, b), lanes::unless_nan(a, lanes::at_most(b, a)))

template <typename M, typename A, typename B>
inline A where(const M& mask, const A& a, const B& b) {
  return A::blendv(b, a, mask);
}

#if defined(FUSEPASS_AVX512)
FUSEPASS_INLINE Vector1 where(const VecMask<float, 1>& mask, const Vector1& a, const Vector1& b) {
  lanes::Floats bits = mask[0], chosen = a, otherwise = b;
  return (lanes::Ints)bits < 0 ? chosen : otherwise;
}

FUSEPASS_INLINE Vector2 where(const VecMask<float, 2>& mask, const Vector2& a, const Vector2& b) {
  using Half = VecMask<float, 1>;
  return Vector2(where(Half(mask[0]), a[0], b[0]), where(Half(mask[1]), a[1], b[1]));
}
#endif

// ATen converts between bool arrays and masks one lane at a time.
#if defined(FUSEPASS_AVX512) || defined(FUSEPASS_AVX2)
FUSEPASS_INLINE Vectorized<float> bytes_to_mask(const char* bytes) {
#if defined(FUSEPASS_AVX512)
  __m512i wide = _mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes)));
#else
  __m256i wide = _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes)));
#endif
  return (lanes::Floats)((lanes::Ints)wide > 0);
}

FUSEPASS_INLINE void mask_to_bytes(const Vectorized<float>& mask, char* bytes) {
#if defined(FUSEPASS_AVX512)
  __m128i packed = _mm512_cvtepi32_epi8(_mm512_srli_epi32(_mm512_castps_si512(mask), 31));
#else
  __m256i ones = _mm256_srli_epi32(_mm256_castps_si256(mask), 31);
  __m128i words = _mm_packs_epi32(_mm256_castsi256_si128(ones), _mm256_extracti128_si256(ones, 1));
  __m128i packed = _mm_packs_epi16(words, words);
#endif
  std::memcpy(bytes, &packed, lanes::kCount);
}
#endif

template <typename T, int N>
inline VecMask<T, N> load_mask(const bool* source, int64_t count) {
#if defined(FUSEPASS_AVX512) || defined(FUSEPASS_AVX2)
  char bytes[N * lanes::kCount] = {};
  std::memcpy(bytes, source, count);
  VectorizedN<float, N> mask;
  for (int i = 0; i < N; ++i) mask[i] = bytes_to_mask(bytes + i * lanes::kCount);
  return mask;
#else
  return VecMask<T, N>::from(source, count);
#endif
}

template <typename T, int N>
inline void store_mask(VecMask<T, N> mask, bool* target, int64_t count) {
#if defined(FUSEPASS_AVX512) || defined(FUSEPASS_AVX2)
  if constexpr (sizeof(T) >= 4 && VecMask<T, N>::size() % lanes::kCount == 0) {
    constexpr int kVectors = VecMask<T, N>::size() / lanes::kCount;
    auto floats = mask.template cast<float, kVectors>();
    char bytes[kVectors * lanes::kCount];
    for (int i = 0; i < kVectors; ++i) mask_to_bytes(floats[i], bytes + i * lanes::kCount);
    std::memcpy(target, bytes, count);
    return;
  }
#endif
  mask.store(target, count);
}

}  // namespace fusepass
