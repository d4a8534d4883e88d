// What the kernels of row programs call. A per-row value is kept in every lane of a vector, so
// that rows and elements share one set of functions.
// <algorithm> and <cmath> are left out, as they take longer to parse than a kernel to compile.
#include <omp.h>
#if !defined(FUSEPASS_AVX512) && !defined(FUSEPASS_AVX2)
#include <c10/util/Half.h>
#endif

namespace fusepass::lanes {

// A block's shifted logits stay in L1 between the search for their maximum and their use.
constexpr int64_t kBlock = 2048;
constexpr int64_t kShortestPart = 4 * kBlock;
constexpr float kLargest = std::numeric_limits<float>::max();

constexpr int64_t fewer(int64_t a, int64_t b) { return a < b ? a : b; }

struct BFloat16 { uint16_t bits; };
struct Half { uint16_t bits; };
typedef uint16_t Shorts __attribute__((vector_size(2 * kCount)));
typedef uint8_t Bytes __attribute__((vector_size(kCount)));

// How many lanes of a vector are inside the row.
struct Whole {
  static constexpr int count = kCount;
};
struct Tail {
  int count;
};

FUSEPASS_INLINE Ints columns(int64_t first) {
  Ints offsets;
  for (int i = 0; i < kCount; ++i) offsets[i] = i;
  return offsets + (int32_t)first;
}

FUSEPASS_INLINE Floats inside(Whole, Floats x, float) { return x; }
FUSEPASS_INLINE Floats inside(Tail part, Floats x, float otherwise) {
  return columns(0) < part.count ? x : all(otherwise);
}

template <typename V, typename T, typename Part>
FUSEPASS_INLINE V raw(const T* source, Part part) {
#if defined(FUSEPASS_AVX512)
  constexpr bool kIsTailOfFloats = sizeof(V) == sizeof(Floats) && sizeof(T) == 4 && sizeof(Part) > 1;
  if constexpr (kIsTailOfFloats) return (V)_mm512_maskz_loadu_ps((1u << part.count) - 1, source);
#endif
  V x = {};
  std::memcpy(&x, source, part.count * sizeof(T));
  return x;
}

FUSEPASS_INLINE Floats widened(Shorts x, const BFloat16*) {
#if defined(FUSEPASS_AVX512)
  return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32((__m256i)x), 16);
#elif defined(FUSEPASS_AVX2)
  return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32((__m128i)x), 16);
#else
  return (Floats)(__builtin_convertvector(x, Bits) << 16);
#endif
}

FUSEPASS_INLINE Shorts narrowed(Floats x, const BFloat16*) {
  Bits rounded = ((Bits)x + 0x7fffu + (((Bits)x >> 16) & 1u)) >> 16;
  return __builtin_convertvector(x == x ? rounded : Bits{} + 0x7fc0u, Shorts);
}

FUSEPASS_INLINE Floats widened(Shorts x, const Half*) {
#if defined(FUSEPASS_AVX512)
  return _mm512_cvtph_ps((__m256i)x);
#elif defined(FUSEPASS_AVX2)
  return _mm256_cvtph_ps((__m128i)x);
#else
  Floats wide;
  for (int i = 0; i < kCount; ++i) wide[i] = c10::Half(x[i], c10::Half::from_bits());
  return wide;
#endif
}

FUSEPASS_INLINE Shorts narrowed(Floats x, const Half*) {
#if defined(FUSEPASS_AVX512)
  return (Shorts)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(FUSEPASS_AVX2)
  return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
  Shorts narrow;
  for (int i = 0; i < kCount; ++i) narrow[i] = c10::Half(x[i]).x;
  return narrow;
#endif
}

template <typename T>
FUSEPASS_INLINE Floats rounded(Floats x) {
  return widened(narrowed(x, (const T*)nullptr), (const T*)nullptr);
}

template <typename T, typename Part>
FUSEPASS_INLINE Floats load(const T* source, Part part) {
  if constexpr (sizeof(T) == 4) {
    return raw<Floats>(source, part);
  } else if constexpr (sizeof(T) == 2) {
    return widened(raw<Shorts>(source, part), source);
  } else {
    return __builtin_convertvector(__builtin_convertvector(raw<Bytes>(source, part), Ints), Floats);
  }
}

template <typename T>
FUSEPASS_INLINE Floats one(const T* source) {
  return all(load(source, Tail{1})[0]);
}

template <typename T, typename Part>
FUSEPASS_INLINE void store(T* target, Floats x, Part part) {
#if defined(FUSEPASS_AVX512)
  if constexpr (sizeof(T) == 4 && sizeof(Part) > 1) return _mm512_mask_storeu_ps(target, (1u << part.count) - 1, x);
#endif
  if constexpr (sizeof(T) == 4) {
    std::memcpy(target, &x, part.count * sizeof(T));
  } else {
    Shorts narrow = narrowed(x, target);
    std::memcpy(target, &narrow, part.count * sizeof(T));
  }
}

// The address may be past the end of the array, so it is computed as an integer.
template <int kWrites, typename T>
FUSEPASS_INLINE void prefetch(const T* base, int64_t ahead) {
  auto address = reinterpret_cast<uintptr_t>(base) + ahead * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), kWrites, 2 + kWrites);
}

template <typename Body>
FUSEPASS_INLINE void each(int64_t begin, int64_t end, Body body) {
  for (; begin + kCount <= end; begin += kCount) body(begin, Whole{});
  if (begin < end) body(begin, Tail{int(end - begin)});
}

template <typename Combine>
FUSEPASS_INLINE Floats across(Floats x, Combine combine) {
  _Pragma("GCC unroll 4") for (int half = kCount / 2; half > 0; half /= 2) {
    Floats other;
    _Pragma("GCC unroll 16") for (int i = 0; i < kCount; ++i) other[i] = x[i ^ half];
    x = combine(x, other);
  }
  return x;
}

FUSEPASS_INLINE Floats larger(Floats known, Floats maybe_nan) { return at_least(known, maybe_nan); }
FUSEPASS_INLINE Floats total(Floats x) { return across(x, [](Floats a, Floats b) { return a + b; }); }
FUSEPASS_INLINE Floats largest(Floats x) { return across(x, [](Floats a, Floats b) { return larger(a, b); }); }

// The running maximum after a block. Four are kept, so that no comparison waits for the last.
FUSEPASS_INLINE Floats top_of(const Floats* block, int64_t elements, Floats top) {
  Floats tops[4] = {top, top, top, top};
  int64_t i = 0, count = (elements + kCount - 1) / kCount;
  for (; i + 4 <= count; i += 4) {
    _Pragma("GCC unroll 4") for (int k = 0; k < 4; ++k) tops[k] = larger(tops[k], block[i + k]);
  }
  for (; i < count; ++i) tops[0] = larger(tops[0], block[i]);
  return at_most(largest(larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]))), all(kLargest));
}

FUSEPASS_INLINE Floats tanh(Floats x) {
  Floats grown = expm1(at_most(abs(x), all(10.0f)) * 2);
  return (Floats)((Bits)(grown / (grown + 2)) | ((Bits)x & 0x80000000u));
}

#define FUSEPASS_BY_LANE(name)                                         \
  inline Floats name##_by_lane(Floats x) {                             \
    for (int i = 0; i < kCount; ++i) x[i] = __builtin_##name##f(x[i]); \
    return x;                                                          \
  }
FUSEPASS_BY_LANE(erf) FUSEPASS_BY_LANE(sin) FUSEPASS_BY_LANE(cos) FUSEPASS_BY_LANE(sqrt)

// Adding 2^23 rounds a smaller number to a whole one, and a larger one is whole already.
FUSEPASS_INLINE Floats floor(Floats x) {
  Floats sign = (Floats)((Bits)x & 0x80000000u);
  Floats nearest = (Floats)((Bits)((abs(x) + 0x1p23f) - 0x1p23f) | (Bits)sign);
  return abs(x) < 0x1p23f ? (nearest > x ? nearest - 1 : nearest) : x;
}

inline Floats pow(Floats x, Floats exponent) {
  for (int i = 0; i < kCount; ++i) x[i] = __builtin_powf(x[i], exponent[i]);
  return x;
}

FUSEPASS_INLINE Floats sqrt(Floats x) {
#if defined(FUSEPASS_AVX512)
  return _mm512_sqrt_ps(x);
#elif defined(FUSEPASS_AVX2)
  return _mm256_sqrt_ps(x);
#else
  return sqrt_by_lane(x);
#endif
}

// Row r of a tensor starts at r / inner * outer + r % inner * step.
struct Layout {
  int64_t address, inner, outer, step;

  template <typename T>
  T* row(int64_t r) const {
    return reinterpret_cast<T*>(address) + (r < inner ? r * step : r / inner * outer + r % inner * step);
  }
};

struct Arguments {
  int64_t rows, n, threads;
  Layout tensors[];

  int workers() const { return rows * n < 2 * kShortestPart ? 1 : threads; }
  // With too few rows to keep every thread busy, the threads share each row.
  int64_t parts() const {
    return rows >= 4 * workers() || rows % workers() == 0 ? 1 : fewer(n < kShortestPart ? 1 : n / kShortestPart, workers());
  }
  int64_t rows_a_task() const { return n < kShortestPart ? kShortestPart / n : 1; }
  int64_t start(int64_t part) const { return fewer(n, (n + kBlock - 1) / kBlock * part / parts() * kBlock); }
};

// One pass over a row: `block` advances a state, and `merge` adds a later part's state to it.
template <typename State, typename Block, typename Merge>
FUSEPASS_INLINE State pass(const Arguments& a, State first, Block block, Merge merge) {
  auto run = [&](int64_t begin, int64_t end) {
    State state = first;
    for (; begin < end; begin += kBlock) block(state, begin, fewer(end, begin + kBlock));
    return state;
  };
  const int64_t parts = a.parts();
  if (parts == 1) return run(0, a.n);
  State merged = first;
#pragma omp parallel for ordered schedule(static, 1) num_threads(parts)
  for (int64_t part = 0; part < parts; ++part) {
    State state = run(a.start(part), a.start(part + 1));
#pragma omp ordered
    merge(merged, state);
  }
  return merged;
}

}  // namespace fusepass::lanes
