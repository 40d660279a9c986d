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

class GradientCaster {
 public:
  RAGGEDMM_DEVICE GradientCaster(const GradientCastStep& step, const Corner& corner, const RowBlock& block)
      : step_(step), corner_(corner), block_(block), feature_(corner.first_column + Square::own_column()) {}

  RAGGEDMM_DEVICE void run() const {
    fetch(2, step_.step.grad, feature_);
#pragma unroll 1
    for (int half = 0; half < halves(); ++half)
      step_.pre.scales.format == Format::kNone ? fetch(half, step_.pre.codes, column_of(half)) : expand(half);
    float weight = weight_of(0);
    isa::wait_for_thread_copies();
    // A warp has two rows. If neither exists, its zeros stay.
#pragma unroll 1
    for (int pass = 0; Square::own_row(pass) / 2 * 2 < block_.rows; ++pass) {
      const float next = weight_of(pass + 1);
      differentiate(pass, weight);
      weight = next;
    }
    isa::sync_block();
#pragma unroll 1
    for (int index = 0; index < kGradientSquares; ++index) {
      const QuantizedMatrix& to = index < 2 ? step_.grad_columns[index] : step_.activation_columns;
      if (to.codes.data != nullptr)
        square(index).write_columns(to, corner_, kFp8Block, step_.rounding, shared().maxima);
    }
  }

 private:
  using Shared = CastShared<kGradientSquares>;
  static_assert(sizeof(Shared) == cast_shared_bytes(kGradientSquares));

  static RAGGEDMM_DEVICE Shared& shared() { return isa::shared_storage<Shared>(); }
  static RAGGEDMM_DEVICE Square square(int index) { return Square(shared().squares[index]); }

  [[nodiscard]] RAGGEDMM_DEVICE int halves() const { return step_.step.activation.formula.is_gated ? 2 : 1; }
  [[nodiscard]] RAGGEDMM_DEVICE int32_t column_of(int half) const {
    return step_.first_columns[half] + feature_ * step_.column_step;
  }
  [[nodiscard]] RAGGEDMM_DEVICE uint32_t row_of(int pass) const {
    return block_.first_row + Square::own_row(pass);
  }
  [[nodiscard]] RAGGEDMM_DEVICE bool is_inside(int pass) const {
    return Square::own_row(pass) < block_.rows && feature_ < corner_.columns;
  }
  [[nodiscard]] RAGGEDMM_DEVICE float weight_of(int pass) const {
    return step_.step.row_weights != nullptr && is_inside(pass) ? step_.step.row_weights[row_of(pass)] : 1;
  }

  // Rows are under 2^32 bytes apart.
  template <class Element>
  [[nodiscard]] RAGGEDMM_DEVICE Element* at(const Matrix& matrix, int pass, uint32_t column) const {
    return static_cast<Element*>(matrix.data) +
           (uint64_t{row_of(pass)} * static_cast<uint32_t>(matrix.row_stride) + column);
  }

  RAGGEDMM_DEVICE void fetch(int index, const Matrix& from, int32_t column) const {
#pragma unroll
    for (int pass = 0; pass < Square::kPasses; ++pass)
      square(index).fetch(pass, at<uint16_t>(from, pass, column),
                          from.data != nullptr && is_inside(pass) ? kOctet : 0);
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

  RAGGEDMM_DEVICE void differentiate(int pass, float weight) const {
    const ActivationStep& step = step_.step;
    const bool is_interleaved = step_.column_step == 2;
    Pair pre{square(0).own(pass), square(1).own(pass)};
    if (is_interleaved) pre = pre.separated();
    const Octet grad = square(2).own(pass);
    device::OctetGradient<kDType> result;
    with_formula(step.activation.formula, [&](auto formula) {
      result = device::differentiate_octet<decltype(formula)::value>(step.activation, pre, grad, weight);
    });
    write_rows(pass, result.grad_pre);
    if (!is_inside(pass)) return;
    square(0).own(pass) = result.grad_pre.gate;
    square(1).own(pass) = result.grad_pre.up;
    square(2).own(pass) = result.activations;

    const auto store = [&](const Matrix& to, int32_t column, const Octet& values) {
      *reinterpret_cast<Octet*>(at<uint16_t>(to, pass, column)) = values;
    };
    if (step.partial_sums != nullptr && feature_ % kFeaturesInPartialSum == 0)
      step.partial_sum_of(row_of(pass), feature_) = result.partial_sum;
    if (step.activations.data != nullptr) store(step.activations, feature_, result.activations);
    if (step_.grad_pre.data == nullptr) return;
    const Pair stored = is_interleaved ? result.grad_pre.interleaved() : result.grad_pre;
    store(step_.grad_pre, column_of(0), stored.gate);
    if (halves() == 2) store(step_.grad_pre, column_of(1), stored.up);
  }

  // The two halves' maxima cross the lanes in one word.
  RAGGEDMM_DEVICE void write_rows(int pass, const Pair& grad_pre) const {
    if (step_.grad_rows[0].codes.data == nullptr) return;
    const uint32_t of_gate = largest_of_pairs(grad_pre.gate.words);
    const uint32_t of_up = largest_of_pairs(grad_pre.up.words);
    device::Packed<kDType, 2> largest{
        isa::larger_of_pairs<kDType>(isa::low_halves(of_gate, of_up), isa::high_halves(of_gate, of_up))};
    uint32_t& word = largest.words[0];
#pragma unroll
    for (int distance = Square::kLanesInRow / 2; distance > 0; distance /= 2)
      word = isa::larger_of_pairs<kDType>(word, bits_of(isa::shuffle_xor(float_of(word), distance)));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QuantizedMatrix& to = step_.grad_rows[half];
      if (half == halves() || !is_inside(pass)) break;
      const Fp8Scale scale(std::fabs(largest[half]), step_.rounding);
      const Octet& values = half == 0 ? grad_pre.gate : grad_pre.up;
      *reinterpret_cast<Codes<2>*>(at<uint8_t>(to.codes, pass, feature_)) = {
          scale, [&](int i) { return values[i]; }};
      if (Square::own_column() == 0)
        *at<uint32_t>(to.scales.blocks, pass, feature_ / kFp8Block) = scale.bits();
    }
  }

  const GradientCastStep& step_;
  Corner corner_;
  RowBlock block_;
  int32_t feature_;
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
