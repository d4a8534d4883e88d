// One register of floats, and the few operations on it that differ between instruction sets.
// The rest is written with the vector extensions of GCC and Clang, so AVX-512, AVX2 and the
// portable path evaluate the same polynomials and give the same numbers.
#include <cstdint>
#include <cstring>
#include <limits>

#if defined(CPU_CAPABILITY_AVX512) && !defined(FUSEPASS_PORTABLE)
#define FUSEPASS_AVX512
#define FUSEPASS_LANES 16
#include <immintrin.h>
#elif defined(CPU_CAPABILITY_AVX2) && !defined(FUSEPASS_PORTABLE)
#define FUSEPASS_AVX2
#define FUSEPASS_LANES 8
#include <immintrin.h>
#elif !defined(FUSEPASS_LANES)
#define FUSEPASS_LANES 4
#endif

#define FUSEPASS_INLINE inline __attribute__((always_inline))

namespace fusepass::lanes {

constexpr int kCount = FUSEPASS_LANES;
typedef float Floats __attribute__((vector_size(4 * kCount)));
typedef int32_t Ints __attribute__((vector_size(4 * kCount)));
typedef uint32_t Bits __attribute__((vector_size(4 * kCount)));

FUSEPASS_INLINE Floats all(float x) { return x - Floats{}; }
FUSEPASS_INLINE Floats abs(Floats x) { return (Floats)((Bits)x & 0x7fffffffu); }

// at_least and at_most return x where it is NaN. any() takes the result of a comparison.
#if defined(FUSEPASS_AVX512)
FUSEPASS_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
FUSEPASS_INLINE Floats at_least(Floats x, Floats low) { return _mm512_max_ps(low, x); }
FUSEPASS_INLINE Floats at_most(Floats x, Floats high) { return _mm512_min_ps(high, x); }
FUSEPASS_INLINE bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask) != 0; }
#elif defined(FUSEPASS_AVX2)
FUSEPASS_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
FUSEPASS_INLINE Floats at_least(Floats x, Floats low) { return _mm256_max_ps(low, x); }
FUSEPASS_INLINE Floats at_most(Floats x, Floats high) { return _mm256_min_ps(high, x); }
FUSEPASS_INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask) != 0; }
FUSEPASS_INLINE bool any(Ints mask, Ints except) {
  return !_mm256_testc_ps((__m256)except, (__m256)mask);
}
#else
FUSEPASS_INLINE Floats fma(Floats a, Floats b, Floats c) {
  Floats result;
  for (int i = 0; i < kCount; ++i) result[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return result;
}
FUSEPASS_INLINE Floats at_least(Floats x, Floats low) { return x < low ? low : x; }
FUSEPASS_INLINE Floats at_most(Floats x, Floats high) { return x > high ? high : x; }
FUSEPASS_INLINE bool any(Ints mask) {
  int32_t found = 0;
  for (int i = 0; i < kCount; ++i) found |= mask[i];
  return found != 0;
}
#endif

// unless_nan is NaN where x is, and y elsewhere.
#if defined(FUSEPASS_AVX2)
FUSEPASS_INLINE Floats unless_nan(Floats x, Floats y) { return (Floats)((Ints)y | (x != x)); }
#else
FUSEPASS_INLINE Floats unless_nan(Floats x, Floats y) { return x == x ? y : x; }
FUSEPASS_INLINE bool any(Ints mask, Ints except) { return any(mask & ~except); }
#endif
FUSEPASS_INLINE Floats fma(Floats a, float b, Floats c) { return fma(a, all(b), c); }
FUSEPASS_INLINE Floats fma(Floats a, float b, float c) { return fma(a, all(b), all(c)); }
FUSEPASS_INLINE Floats fma(Floats a, Floats b, float c) { return fma(a, b, all(c)); }

}  // namespace fusepass::lanes
