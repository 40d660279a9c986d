// The activation's gradient, quantized in both directions. Three squares come in, and each thread puts its
// results in the place of its own octets:
//
//   | Square | Comes with                  | Then holds          |
//   |--------|-----------------------------|---------------------|
//   | 0, 1   | gate and up                 | their gradients     |
//   | 2      | the activations' gradient   | the activations     |
#include "kernels/device/activation.cuh"
#include "kernels/quantize/square.cuh"

namespace raggedmm::quantized {
namespace {

constexpr DType kDType = DType::kBFloat16;
using Pair = device::GateUpOctets<kDType>;
using Gradient = device::OctetGradient<kDType>;

class GradientCaster {
 public:
  RAGGEDMM_DEVICE GradientCaster(const GradientCastStep& step, const Corner& corner, const RowBlock& block)
      : step_(step),
        corner_(corner),
        block_(block),
        feature_(corner.first_column + Square::own_column()),
        rows_(feature_ < corner.columns ? block.rows : 0) {}

  RAGGEDMM_DEVICE void run() const {
    fetch(2, step_.step.grad, feature_);
#pragma unroll 1
    for (int half = 0; half < halves(); ++half)
      step_.pre.scales.format == Format::kNone ? fetch(half, step_.pre.codes, column_of(half)) : expand(half);
    with_formula(step_.step.activation.formula,
                 [&](auto formula) { differentiate<decltype(formula)::value>(); });
    isa::sync_block();
#pragma unroll 1
    for (int half = 0; half < halves() && step_.grad_rows[0].codes.data != nullptr; ++half) {
      const Lines to = Lines::of(step_.grad_rows[half], 0, block_.first_row, corner_.first_column / kFp8Block,
                                 block_.rows, corner_.columns_left());
      square(half).quantize<Along::kRows>(to, step_.rounding, shared().maxima);
    }
#pragma unroll 1
    for (int index = 0; index < kGradientSquares; ++index) {
      const QuantizedMatrix& to = index < 2 ? step_.grad_columns[index] : step_.activation_columns;
      if (to.codes.data == nullptr) continue;
      square(index).quantize<Along::kColumns>(Lines::of(to, 0, corner_.first_column, corner_.block,
                                                        corner_.columns_left(), kFp8Block, block_.rows),
                                              step_.rounding, shared().maxima);
    }
  }

 private:
  using Shared = CastShared<kGradientSquares>;
  static_assert(sizeof(Shared) == cast_shared_bytes(kGradientSquares));

  static RAGGEDMM_DEVICE Shared& shared() { return isa::shared_storage<Shared>(); }
  static RAGGEDMM_DEVICE Square square(int index) { return Square(shared().squares[index]); }

  [[nodiscard]] RAGGEDMM_DEVICE int halves() const { return step_.step.activation.formula.is_gated ? 2 : 1; }
  [[nodiscard]] RAGGEDMM_DEVICE bool is_interleaved() const { return step_.column_step == 2; }
  [[nodiscard]] RAGGEDMM_DEVICE int32_t column_of(int half) const {
    return step_.first_columns[half] + feature_ * step_.column_step;
  }
  [[nodiscard]] RAGGEDMM_DEVICE uint32_t row_of(int pass) const {
    return block_.first_row + Square::own_row(pass);
  }
  [[nodiscard]] RAGGEDMM_DEVICE bool is_inside(int pass) const { return Square::own_row(pass) < rows_; }
  [[nodiscard]] RAGGEDMM_DEVICE float weight_of(int pass) const {
    const bool exists = step_.step.row_weights != nullptr && Square::own_row(pass) < block_.rows;
    return exists ? step_.step.row_weights[row_of(pass)] : 1;
  }

  // Rows are under 2^32 bytes apart.
  template <class Element>
  [[nodiscard]] RAGGEDMM_DEVICE Element* at(const Matrix& matrix, int pass, uint32_t column) const {
    return static_cast<Element*>(matrix.data) +
           (uint64_t{row_of(pass)} * static_cast<uint32_t>(matrix.row_stride) + column);
  }

  RAGGEDMM_DEVICE void fetch(int index, const Matrix& from, int32_t column) const {
    square(index).fetch(static_cast<const uint16_t*>(from.data) + column, from.row_stride,
                        from.data != nullptr ? rows_ : 0, [&](int pass) { return row_of(pass); });
  }

  // To the values that a DequantizeStep gives.
  RAGGEDMM_DEVICE void expand(int half) const {
    using Eight = device::Packed<DType::kFloat32, 2>;
    Eight codes[Square::kPasses] = {};
    float scales[Square::kPasses] = {};
#pragma unroll
    for (int pass = 0; pass < Square::kPasses; ++pass) {
      if (!is_inside(pass)) continue;
      codes[pass] = *reinterpret_cast<const Eight*>(at<uint8_t>(step_.pre.codes, pass, column_of(half)));
      scales[pass] = *at<float>(step_.pre.scales.blocks, pass, column_of(half) / kFp8Block);
    }
#pragma unroll
    for (int pass = 0; pass < Square::kPasses; ++pass) {
      square(half).own(pass) = Octet::of([&](int i) {
        const isa::FloatPair two = isa::e4m3_values(codes[pass].words[i / 4], i / 2 % 2);
        return (i % 2 == 0 ? two.low : two.high) * scales[pass];
      });
    }
  }

  template <Formula kFormula>
  RAGGEDMM_DEVICE void differentiate() const {
    const ActivationStep& step = step_.step;
    const bool stores_values = step.activations.data != nullptr || step_.grad_pre.data != nullptr;
    const bool stores_sums = step.partial_sums != nullptr && feature_ % kFeaturesInPartialSum == 0;
    const int first_lane = isa::lane_index() & ~int{Square::kLanesInRow - 1};
    const float weights = weight_of(isa::lane_index() % Square::kPasses);
    isa::wait_for_thread_copies();
    // A warp has two rows. If neither exists, its zeros stay.
#pragma unroll 1
    for (int pass = 0; (Square::own_row(pass) & ~1) < block_.rows; ++pass) {
      const float weight = isa::shuffle(weights, first_lane + pass);
      Pair pre{square(0).own(pass), square(1).own(pass)};
      if (is_interleaved()) pre = pre.separated();
      const Gradient result =
          device::differentiate_octet<kFormula>(step.activation, pre, Octet(square(2).own(pass)), weight);
      if (!is_inside(pass)) continue;
      square(0).own(pass) = result.grad_pre.gate;
      square(1).own(pass) = result.grad_pre.up;
      square(2).own(pass) = result.activations;
      if (stores_sums) step.partial_sum_of(row_of(pass), feature_) = result.partial_sum;
      if (stores_values) store_values(pass, result);
    }
  }

  RAGGEDMM_DEVICE void store_values(int pass, const Gradient& result) const {
    const auto store = [&](const Matrix& to, int32_t column, const Octet& values) {
      if (to.data != nullptr) *reinterpret_cast<Octet*>(at<uint16_t>(to, pass, column)) = values;
    };
    store(step_.step.activations, feature_, result.activations);
    const Pair stored = is_interleaved() ? result.grad_pre.interleaved() : result.grad_pre;
    store(step_.grad_pre, column_of(0), stored.gate);
    if (halves() == 2) store(step_.grad_pre, column_of(1), stored.up);
  }

  const GradientCastStep& step_;
  Corner corner_;
  RowBlock block_;
  int32_t feature_;
  int32_t rows_;  // that have this thread's features
};

__global__ void __launch_bounds__(kThreads, 2)
    gradient_cast(const __grid_constant__ isa::KernelParameter<GradientCastStep> step) {
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  const int32_t features = step.step.features;
  const auto across = ceil_div<uint32_t>(features, kFp8Block);
  for (uint32_t index = isa::block_index(); index / across < static_cast<uint32_t>(step.blocks.count);
       index += isa::block_count()) {
    const Corner corner{0, static_cast<int32_t>(index / across),
                        static_cast<int32_t>(index % across * kFp8Block), features};
    const RowBlock block = step.blocks.table[corner.block];
    if (block.rows == 0) return;
    GradientCaster(step, corner, block).run();
    isa::sync_block();
  }
}

}  // namespace

const void* gradient_cast_kernel() { return reinterpret_cast<const void*>(&gradient_cast); }

}  // namespace raggedmm::quantized
