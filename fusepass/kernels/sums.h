namespace fusepass {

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
