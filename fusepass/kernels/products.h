// The matrix product of a head: C = A B, plus a bias or what C held. It follows rows.h, and a line
// that defines Element as the type of A and B.
//
// A block of B is laid out in L2, and each tile of C is summed in registers from that block and
// from a few rows of A. Every term is multiplied, so NaN and inf spread as in any matmul. The order
// of an element's terms depends only on the shape of B, and so not on the rows or the threads.

#include <utility>

namespace fusepass::lanes {

constexpr int kTileRows = 6, kTileVectors = kCount == 16 ? 4 : 2;
constexpr int64_t kPanel = kTileVectors * kCount;  // the columns of a tile
constexpr int64_t kSpareRows = kCount < 8 ? 8 : kCount;  // a tile's rows, in whole vectors
constexpr int64_t kSmallBlock = 16 << 10, kLargeBlock = 128 << 10;  // in words
constexpr int64_t kLongestSide = 768;  // of a block, along the shorter side of B
constexpr int64_t kLine = 64 / sizeof(Element);

// A word is the 32 bits that one lane multiplies at once: a float, or two bfloat16 along the depth.
template <typename T> constexpr int kTermsOf = 1;
#if defined(FUSEPASS_AVX512) && defined(__AVX512BF16__)
template <> constexpr int kTermsOf<BFloat16> = 2;
#endif
constexpr int kTerms = kTermsOf<Element>;

FUSEPASS_INLINE Floats add_terms(Floats a, Floats b, Floats sum) {
#if defined(FUSEPASS_AVX512) && defined(__AVX512BF16__)
  if constexpr (kTerms == 2) return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
  return fma(a, b, sum);
}

#if defined(FUSEPASS_AVX512)
// A narrow matrix is mostly edges, where a mask is much faster than a copy of so many bytes.
FUSEPASS_INLINE __mmask32 mask_of(Tail part) { return (1u << part.count) - 1; }
FUSEPASS_INLINE Floats load(const float* x, Tail part) { return _mm512_maskz_loadu_ps(mask_of(part), x); }
FUSEPASS_INLINE Floats load(const BFloat16* x, Tail part) {
  return widened((Shorts)_mm256_maskz_loadu_epi16(mask_of(part), x), x);
}
FUSEPASS_INLINE void store(float* x, Floats y, Tail part) { _mm512_mask_storeu_ps(x, mask_of(part), y); }
FUSEPASS_INLINE Floats pairs_of(const Element* x, Tail part) { return (Floats)_mm512_maskz_loadu_epi16(mask_of(part), x); }
#else
Floats pairs_of(const Element* x, Tail part);  // Only AVX-512 multiplies pairs.
#endif

constexpr int64_t pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }
// The size of as few equal pieces as fit, rounded up to whole units.
constexpr int64_t evened(int64_t size, int64_t most, int64_t unit) {
  return pieces(pieces(size, pieces(size, most)), unit) * unit;
}

// One of the two steps is 1.
struct Matrix {
  const Element* first;
  int64_t row_step, column_step;

  Matrix from(int64_t row, int64_t column) const {
    return {first + row * row_step + column * column_step, row_step, column_step};
  }
};

struct Product {
  int64_t rows, columns, depth;
  Matrix a, b;
  char* c;
  int64_t c_step, c_is_float, adds;
  const Element* bias;
  // With several layers, each takes a part of the depth and has a C of its own, below the last.
  int64_t layers, threads;
  float* scratch;

  // A narrow B needs only a small block to make good use of each strip of A and tile of C.
  int64_t block_words() const {
    const int64_t wanted = fewer(depth, columns) * 256;
    if (wanted > kLargeBlock || depth * columns <= kLargeBlock * kTerms) return kLargeBlock;
    return wanted < kSmallBlock ? kSmallBlock : wanted;
  }
  // A C of halves must be rounded only once, so its depth is not cut.
  int64_t block_depth() const {
    const int64_t words = pieces(depth, kTerms), width = evened(columns, kLongestSide, kPanel);
    const int64_t most = depth > columns ? block_words() / width : kLongestSide;
    return kTerms * (c_is_float ? evened(words, most, kCount) : pieces(words, kCount) * kCount);
  }
  int64_t block_columns() const {
    const int64_t fitting = block_words() * kTerms / block_depth();  // none, if the depth is not cut
    return evened(columns, (fitting ? pieces(fitting, kPanel) : 1) * kPanel, kPanel);
  }
  int64_t scratch_words() const { return block_depth() / kTerms * (block_columns() + kSpareRows); }
};

// A vector of words along the depth, of which `left` elements remain. The rest are 0.
FUSEPASS_INLINE Floats words_along(const Element* x, int64_t left) {
  if constexpr (kTerms == 2) {
    return left >= 2 * kCount ? load((const float*)x, Whole{}) : pairs_of(x, Tail{int(left)});
  } else {
    return left >= kCount ? load(x, Whole{}) : load(x, Tail{int(left)});
  }
}

// A vector of words across the depth, at a depth with `left` elements to go.
template <typename Part>
FUSEPASS_INLINE Floats words_across(const Element* x, int64_t step, int64_t left, Part part) {
  if constexpr (kTerms == 1) return load(x, part);
  const Bits second = left > 1 ? (Bits)load(x + step, part) : Bits{};
  return (Floats)((Bits)load(x, part) >> 16 | second);
}

template <int kHalf, int... kLane>
FUSEPASS_INLINE Floats interleaved(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kHalf * kCount / 2 + kLane / 2 + kLane % 2 * kCount)...);
#else
  return __builtin_shuffle(a, b, Ints{(kHalf * kCount / 2 + kLane / 2 + kLane % 2 * kCount)...});
#endif
}

FUSEPASS_INLINE void transpose(Floats (&x)[kCount]) {
  constexpr auto lanes = std::make_integer_sequence<int, kCount>{};
  _Pragma("GCC unroll 4") for (int round = 1; round < kCount; round *= 2) {
    Floats y[kCount];
    _Pragma("GCC unroll 8") for (int i = 0; i < kCount / 2; ++i) {
      y[2 * i] = interleaved<0>(x[i], x[i + kCount / 2], lanes);
      y[2 * i + 1] = interleaved<1>(x[i], x[i + kCount / 2], lanes);
    }
    _Pragma("GCC unroll 16") for (int i = 0; i < kCount; ++i) x[i] = y[i];
  }
}

// Lays out a block of B as panels, each with `height` rows of kPanel words.
static void lay_out(float* block, int64_t height, Matrix b, int64_t depth, int64_t columns) {
  auto place = [&](int64_t k, uint64_t j) { return block + (j / kPanel * height + k / kTerms) * kPanel + j % kPanel; };
  if (b.column_step == 1) {
    for (int64_t k = 0; k < depth; k += kTerms) {
      each(0, columns, [&](int64_t j, auto part) __attribute__((always_inline)) {
        store(place(k, j), words_across(b.first + k * b.row_step + j, b.row_step, depth - k, part), Whole{});
      });
    }
    return;
  }
  for (int64_t j = 0; j < columns; j += kCount) {
    for (int64_t k = 0; k < depth; k += kCount * kTerms) {
      Floats x[kCount];
      _Pragma("GCC unroll 16") for (int i = 0; i < kCount; ++i) {
        x[i] = words_along(b.first + fewer(j + i, columns - 1) * b.column_step + k, depth - k);
      }
      transpose(x);
      _Pragma("GCC unroll 16") for (int i = 0; i < kCount; ++i) store(place(k, j) + i * kPanel, x[i], Whole{});
    }
  }
}

// The rows of A that a tile reads, as words. A tile at the edge repeats its last row.
struct Strip {
  const float* rows[kTileRows];
  int64_t step, words;
};

// Floats are read where they are. Halves are first made words in `spare`. A has `left` rows to go.
FUSEPASS_INLINE Strip strip_of(Matrix a, int64_t rows, int64_t left, int64_t depth, float* spare) {
  const float* first = (const float*)a.first;
  int64_t row_step = a.row_step, step = a.column_step;
  if constexpr (sizeof(Element) == 2) {
    first = spare;
    if (a.column_step == 1) {
      row_step = pieces(depth, kCount * kTerms) * kCount;
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t k = 0; k < depth; k += kCount * kTerms) {
          store(spare + i * row_step + k / kTerms, words_along(a.from(i, k).first, depth - k), Whole{});
        }
      }
    } else {
      step = kSpareRows;
      each(0, fewer(left, step), [&](int64_t i, auto part) __attribute__((always_inline)) {
        for (int64_t k = 0; k < depth; k += kTerms) {
          store(spare + k / kTerms * step + i, words_across(a.from(i, k).first, a.column_step, depth - k, part), Whole{});
        }
      });
    }
  }
  Strip strip{{}, step, pieces(depth, kTerms)};
  for (int i = 0; i < kTileRows; ++i) strip.rows[i] = first + fewer(i, rows - 1) * row_step;
  return strip;
}

// Walks over the cache lines of what will be read next, so that tiles can ask for them while they
// multiply. The runs of a matrix are too short, or too many, for the hardware's prefetcher.
struct Ahead {
  const Element* run = nullptr;
  int64_t runs = 0, length = 0, step = 0, at = 0;

  Ahead() = default;
  Ahead(Matrix x, int64_t rows, int64_t columns) : run(x.first) {
    const bool by_rows = x.column_step == 1;
    runs = by_rows ? rows : columns, length = by_rows ? columns : rows;
    step = by_rows ? x.row_step : x.column_step;
  }
  FUSEPASS_INLINE void fetch() {
    if (runs <= 0) return;
    prefetch<0>(run, at);
    if ((at += kLine) >= length) at = 0, run += step, --runs;
  }
};

template <typename T>
struct Target {
  T* first;
  int64_t step, rows, columns;
  bool adds;
  const Element* bias;

  template <typename Part>
  FUSEPASS_INLINE void put(int64_t i, int64_t j, Floats sum, Part part) const {
    if (bias) sum += load(bias + j, part);
    if (adds) sum += load(first + i * step + j, part);
    store(first + i * step + j, sum, part);
  }
};

template <int kVectors, typename T>
__attribute__((noinline)) void tile(const Strip& a, const float* b, const Target<T> c, Ahead& next_a, Ahead& next_b) {
  Floats sums[kTileRows][kVectors] = {};
  const int64_t words = a.words, step = a.step;
  int64_t at = 0;
  auto advance = [&]() __attribute__((always_inline)) {
    _Pragma("GCC unroll 8") for (int i = 0; i < kTileRows; ++i) {
      const Floats x = (Floats)(Bits{} + raw<uint32_t>(a.rows[i] + at, Tail{1}));
      _Pragma("GCC unroll 4") for (int v = 0; v < kVectors; ++v) {
        sums[i][v] = add_terms(x, load(b + v * kCount, Whole{}), sums[i][v]);
      }
    }
    at += step, b += kPanel;
  };
  int64_t k = 0;
  for (; k + 4 <= words; k += 4) {
    if (k < 4 * kTileRows) {
      _Pragma("GCC unroll 4") for (int v = 0; v < kVectors; ++v) prefetch<1>(c.first, k / 4 * c.step + v * kCount);
    }
    next_a.fetch(), next_b.fetch();
    _Pragma("GCC unroll 1") for (int i = 0; i < 4; ++i) advance();
  }
  for (; k < words; ++k) advance();
  if (c.rows == kTileRows && c.columns == kVectors * kCount) {
    _Pragma("GCC unroll 8") for (int i = 0; i < kTileRows; ++i) {
      _Pragma("GCC unroll 4") for (int v = 0; v < kVectors; ++v) c.put(i, v * kCount, sums[i][v], Whole{});
    }
    return;
  }
  Floats edge[kTileRows][kVectors];  // Indexing `sums` by a variable would take it out of the registers.
  _Pragma("GCC unroll 8") for (int i = 0; i < kTileRows; ++i) {
    _Pragma("GCC unroll 4") for (int v = 0; v < kVectors; ++v) edge[i][v] = sums[i][v];
  }
  for (int64_t i = 0; i < c.rows; ++i) {
    each(0, c.columns, [&](int64_t j, auto part) { c.put(i, j, edge[i][j / kCount], part); });
  }
}

template <int kVectors = kTileVectors, typename T>
FUSEPASS_INLINE void narrowest_tile(const Strip& a, const float* b, const Target<T>& c, Ahead& next_a, Ahead& next_b) {
  if constexpr (kVectors > 1) {
    if (c.columns <= (kVectors - 1) * kCount) return narrowest_tile<kVectors - 1>(a, b, c, next_a, next_b);
  }
  tile<kVectors>(a, b, c, next_a, next_b);
}

struct Range {
  int64_t begin, end;

  // Part i of so many, which starts at a whole unit.
  Range part(int64_t i, int64_t parts, int64_t unit) const {
    const int64_t units = pieces(end, unit);
    return {fewer(end, units * i / parts * unit), fewer(end, units * (i + 1) / parts * unit)};
  }
};

template <typename T>
void multiply(const Product& p, T* c, Range rows, Range columns, Range depth, float* block) {
  const int64_t most_depth = p.block_depth(), most_columns = p.block_columns(), height = most_depth / kTerms;
  float* const spare = block + height * most_columns;
  for (int64_t j = columns.begin; j < columns.end; j += most_columns) {
    const int64_t width = fewer(most_columns, columns.end - j);
    for (int64_t k = depth.begin; k < depth.end; k += most_depth) {
      const int64_t terms = fewer(most_depth, depth.end - k);
      const bool is_first = k == depth.begin, is_last = k + terms == depth.end;
      lay_out(block, height, p.b.from(k, j), terms, width);
      const int64_t next_k = is_last ? depth.begin : k + terms, next_j = is_last ? j + width : j;
      Ahead next_a, next_b;
      if (next_j < columns.end) {
        next_b = Ahead(p.b.from(next_k, next_j), fewer(most_depth, depth.end - next_k), fewer(most_columns, columns.end - next_j));
      }
      for (int64_t i = rows.begin; i < rows.end; i += kTileRows) {
        const int64_t count = fewer(kTileRows, rows.end - i);
        const Strip strip = strip_of(p.a.from(i, k), count, rows.end - i, terms, spare);
        if (p.a.column_step == 1) {
          next_a = Ahead(p.a.from(i + count, k), fewer(kTileRows, rows.end - i - count), terms);
        } else if (i % kLine < kTileRows && i + 2 * kLine < rows.end) {  // A line serves several strips.
          next_a = Ahead(p.a.from(i - i % kLine + 2 * kLine, k), kLine, terms);
        }
        for (int64_t own = 0; own < width; own += kPanel) {
          const Element* bias = p.bias && k == 0 ? p.bias + j + own : nullptr;
          const Target<T> target{c + i * p.c_step + j + own, p.c_step, count, fewer(kPanel, width - own), p.adds || !is_first, bias};
          narrowest_tile(strip, block + own * height, target, next_a, next_b);
        }
      }
    }
  }
}

// How many floats of scratch each thread needs.
extern "C" int64_t product_scratch(const Product& p) { return p.scratch_words(); }

extern "C" void product(const Product& p) {
  const int64_t parts = p.threads / p.layers, tasks = parts * p.layers;
#pragma omp parallel for schedule(static, 1) num_threads(p.threads) if (tasks > 1)
  for (int64_t task = 0; task < tasks; ++task) {
    const int64_t layer = task / parts, offset = layer * p.rows * p.c_step;
    Range rows{0, p.rows}, columns{0, p.columns};
    if (p.rows > p.columns) {
      rows = rows.part(task % parts, parts, kTileRows);
    } else {
      columns = columns.part(task % parts, parts, kPanel);
    }
    const Range depth = Range{0, p.depth}.part(layer, p.layers, 1);
    float* const block = p.scratch + task * p.scratch_words();
    if (p.c_is_float) {
      multiply(p, (float*)p.c + offset, rows, columns, depth, block);
    } else {
      multiply(p, (Element*)p.c + offset, rows, columns, depth, block);
    }
  }
}

}  // namespace fusepass::lanes
