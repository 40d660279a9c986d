// What an unloader adds to a piece of a 16-bit output that accumulates: the bias, and then the old values, as
// TMA's own addition would round twice. The loader has asked L2 for them.
#pragma once

#include <cstdint>

#include "kernels/gemm/pipeline/epilogue.cuh"
#include "kernels/gemm/sm100/config.cuh"

namespace raggedmm::sm100 {

template <class Config>
class OldValues {
 public:
  RAGGEDMM_DEVICE OldValues(const Problem& problem, const Tile& tile, const Strip& piece,
                            const Bias<Config>& bias)
      : bias_(bias) {
    const Matrix out = problem.out.of(tile.group);
    const auto* corner =
        static_cast<const uint16_t*>(out.data) + out.offset(piece.slab, piece.row, piece.column);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto row = static_cast<int32_t>(row_of_sum(i));
      const auto column = static_cast<int32_t>(column_of_sum(i, Config::thread_in_strip()));
      const bool exists = row < piece.rows && piece.column + column < tile.columns;
      bits_[i] = exists ? corner[row * out.row_stride + column] : 0;
    }
  }

  [[nodiscard]] static RAGGEDMM_DEVICE bool applies() { return true; }
  [[nodiscard]] RAGGEDMM_DEVICE float applied(float sum, int index) const {
    return bias_.applied(sum, index) + isa::widen<Config::kDType>(bits_[index]);
  }

 private:
  static constexpr int kCount = Config::kPendingRows / 2;

  const Bias<Config>& bias_;
  uint32_t bits_[kCount];
};

}  // namespace raggedmm::sm100
