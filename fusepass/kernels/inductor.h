// What Inductor's generated loops call. Vectors of float32 go to fusepass::lanes; halves arrive
// as several such vectors. Every other type, and every compiler without GCC's vector extensions,
// keeps ATen's own function.
namespace fusepass {

using at::vec::VecMask;
using at::vec::Vectorized;
using at::vec::VectorizedN;

#ifdef FUSEPASS_LANES
template <lanes::Floats (*function)(lanes::Floats)>
FUSEPASS_INLINE Vectorized<float> on_lanes(const Vectorized<float>& x) {
#if defined(FUSEPASS_AVX512) || defined(FUSEPASS_AVX2)
  return function(x);
#else
  constexpr int kSize = Vectorized<float>::size();
  lanes::Floats parts[(kSize + lanes::kCount - 1) / lanes::kCount] = {};
  x.store(reinterpret_cast<float*>(parts));
  for (auto& part : parts) part = function(part);
  return Vectorized<float>::loadu(parts);
#endif
}

#define FUSEPASS_FLOAT_OVERLOADS(name)                                          \
  FUSEPASS_INLINE Vectorized<float> name(const Vectorized<float>& x) {          \
    return on_lanes<lanes::name>(x);                                            \
  }                                                                             \
  template <int N>                                                              \
  FUSEPASS_INLINE VectorizedN<float, N> name(const VectorizedN<float, N>& x) {  \
    VectorizedN<float, N> result;                                               \
    _Pragma("GCC unroll 8") for (int i = 0; i < N; ++i) result[i] = name(x[i]); \
    return result;                                                              \
  }
#else
#define FUSEPASS_FLOAT_OVERLOADS(name)
#endif

#define FUSEPASS_DEFINE(name, stock) \
  template <typename V>              \
  inline V name(const V& x) {        \
    return stock;                    \
  }                                  \
  FUSEPASS_FLOAT_OVERLOADS(name)

FUSEPASS_DEFINE(log, x.log())
FUSEPASS_DEFINE(log2, x.log2())
FUSEPASS_DEFINE(log10, x.log10())
FUSEPASS_DEFINE(log1p, x.log1p())
FUSEPASS_DEFINE(exp, x.exp())
FUSEPASS_DEFINE(expm1, x.expm1())
FUSEPASS_DEFINE(sigmoid, V(1) / (V(1) + x.neg().exp()))

// ATen converts between bool arrays and masks one lane at a time.
template <typename T, int N>
inline VecMask<T, N> load_mask(const bool* source, int64_t count) {
  return VecMask<T, N>::from(source, count);
}

template <typename T, int N>
inline void store_mask(const VecMask<T, N>& mask, bool* target, int64_t count) {
  VecMask<T, N>(mask).store(target, count);
}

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

#define FUSEPASS_MASK_OVERLOADS(N)                                                              \
  template <>                                                                                   \
  FUSEPASS_INLINE VecMask<float, N> load_mask<float, N>(const bool* source, int64_t count) {    \
    char bytes[N * lanes::kCount] = {};                                                         \
    std::memcpy(bytes, source, count);                                                          \
    VectorizedN<float, N> mask;                                                                 \
    for (int i = 0; i < N; ++i) mask[i] = bytes_to_mask(bytes + i * lanes::kCount);             \
    return mask;                                                                                \
  }                                                                                             \
  FUSEPASS_INLINE void store_mask(const VecMask<float, N>& mask, bool* target, int64_t count) { \
    char bytes[N * lanes::kCount];                                                              \
    for (int i = 0; i < N; ++i) mask_to_bytes(mask[i], bytes + i * lanes::kCount);              \
    std::memcpy(target, bytes, count);                                                          \
  }

FUSEPASS_MASK_OVERLOADS(1)
FUSEPASS_MASK_OVERLOADS(2)
#endif

// Stands in for Inductor's cascade sum, which allocates for every row and keeps its accumulator in
// memory. Short blocks are summed in a register and then added with compensation, so the error
// does not grow with the length.
template <typename T, uint64_t kIgnoredChunkSize>
struct BlockSum {
  static constexpr int kBlock = 128;
  T block = T(0), sum = T(0), lost = T(0);
  int room = kBlock;

  BlockSum() = default;
  explicit BlockSum(uint64_t) {}

  T add(const T& updated_block) {
    block = updated_block;
    if (C10_UNLIKELY(--room == 0)) {
      T corrected = block - lost, next = sum + corrected;
      lost = finite_or_zero((next - sum) - corrected);
      sum = next, block = T(0), room = kBlock;
    }
    return block;
  }

  // An infinite sum must stay infinite, not turn into NaN through its correction.
  static T finite_or_zero(const T& x) {
    if constexpr (std::is_arithmetic_v<T>) {
      return x - x == 0 ? x : 0;
    } else {
      return x & (x - x == T(0));
    }
  }
};

template <typename T, uint64_t K>
inline T cascade_sum_combine(const T& x, BlockSum<T, K>* total) {
  return total->add(total->block + x);
}

template <typename T, uint64_t K>
inline T cascade_sum_combine(const T& x, int64_t count, BlockSum<T, K>* total) {
  return total->add(T::set(total->block, total->block + x, count));
}

template <typename T, uint64_t K>
inline T cascade_sum_final(BlockSum<T, K>* total) {
  return total->sum + (total->block - total->lost);
}

}  // namespace fusepass
