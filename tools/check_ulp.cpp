// Prints "name worst-ULP input" for each function, over every stride-th float32 and the special
// values, against libm in double. A wrong NaN, infinity or sign of zero counts as infinite error.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>

#include "lanes.h"
#include "coefficients.h"
#include "maths.h"

using namespace fusepass::lanes;

static double ulps(float got, double want) {
  if (std::isnan(want) || std::isnan(got)) return std::isnan(want) && std::isnan(got) ? 0 : kInf;
  if (std::isinf(got) || std::isinf(float(want))) return got == float(want) ? 0 : kInf;
  if (std::signbit(got) != std::signbit(want) || (want == 0 && got != 0)) return kInf;
  int power = want == 0 ? -126 : std::ilogb(want);
  return std::ldexp(std::fabs(got - want), 23 - (power < -126 ? -126 : power));
}

template <Floats (*ours)(Floats)>
static void check(const char* name, double (*exact)(double), uint64_t stride) {
  double worst = 0;
  float worst_input = 0;
  auto compare = [&](Floats x) {
    Floats got = ours(x);
    for (int i = 0; i < kCount; ++i) {
      double error = ulps(got[i], exact(x[i]));
      if (error > worst) worst = error, worst_input = x[i];
    }
  };
  for (uint64_t start = 0; start < (1ull << 32); start += stride * kCount) {
    Bits bits;
    for (int i = 0; i < kCount; ++i) bits[i] = uint32_t(start + i * stride);
    compare((Floats)bits);
  }
  // An unusual lane sends its ordinary neighbours down the slow branch too.
  for (float special : {0.0f, 1.0f, kInf, kNaN, 1e-45f, 1e-38f, 3.4028235e38f, 88.72f, 103.9f}) {
    for (float sign : {1.0f, -1.0f}) {
      Floats x;
      for (int i = 0; i < kCount; ++i) x[i] = 0.37f * i;
      x[0] = sign * special;
      compare(x);
    }
  }
  std::printf("%s %.3f %a\n", name, worst, worst_input);
}

int main(int, char** argv) {
  uint64_t stride = std::strtoull(argv[1], nullptr, 10);
  check<log>("log", std::log, stride);
  check<exp>("exp", std::exp, stride);
  check<log2>("log2", std::log2, stride);
  check<log10>("log10", std::log10, stride);
  check<log1p>("log1p", std::log1p, stride);
  check<expm1>("expm1", std::expm1, stride);
  check<sigmoid>("sigmoid", [](double x) { return 1 / (1 + std::exp(-x)); }, stride);
}
