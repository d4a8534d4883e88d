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

// A value may be computed both in a vector and by itself, and then be compared with its copy.
namespace scalar {
#define FUSEPASS_SCALAR(name)                          \
  template <typename T>                                \
  inline auto name(T x) {                              \
    return std::name(x);                               \
  }                                                    \
  inline float name(float x) {                         \
    float lanes[Vectorized<float>::size()];            \
    fusepass::name(Vectorized<float>(x)).store(lanes); \
    return lanes[0];                                   \
  }

FUSEPASS_SCALAR(log)
FUSEPASS_SCALAR(log2)
FUSEPASS_SCALAR(log10)
FUSEPASS_SCALAR(log1p)
FUSEPASS_SCALAR(exp)
FUSEPASS_SCALAR(expm1)
}  // namespace scalar

// Fetches the line `ahead` elements on. That address may be invalid, so it is computed as an integer.
template <int kLocality, typename T>
inline void prefetch(const T* base, int64_t ahead) {
#if defined(__GNUC__)
  auto address = reinterpret_cast<uintptr_t>(base) + ahead * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLocality);
#endif
}

}  // namespace fusepass
