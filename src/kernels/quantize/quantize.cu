// From values to codes and scales.
#include "core/device_errors.hpp"
#include "kernels/device/encode.cuh"
#include "kernels/device/grid.cuh"
#include "kernels/device/packed.cuh"
#include "kernels/device/scan.cuh"
#include "kernels/isa/memory.cuh"
#include "kernels/quantize/block_maximum.cuh"
#include "kernels/quantize/kernels.hpp"

namespace raggedmm::quantized {
namespace {

struct Place {
  int32_t group, row, column;
};

// kPiece neighbours in a row. Those that lie past an edge, or past the group's count, are zero.
template <DType kDType>
class Piece {
 public:
  Piece() = default;
  RAGGEDMM_DEVICE Piece(const QuantizeStep& step, const Place& place) {
    const int32_t columns = step.is_counted(place.group, place.row) ? step.extents.columns : 0;
    const int64_t row_offset = step.values.offset(place.group, place.row, 0);
    const Vector* first = &Vector::at(step.values, row_offset + place.column);
    if (step.values.column_stride == 1 && place.column + kPiece <= columns &&
        reinterpret_cast<uintptr_t>(first) % sizeof(Vector) == 0) {
#pragma unroll
      for (int i = 0; i < kPiece / kInVector; ++i) vectors_[i] = first[i];
      return;
    }
#pragma unroll
    for (int i = 0; i < kPiece / kInVector; ++i)
      vectors_[i] = place.column >= columns
                        ? Vector{}
                        : Vector::load(step.values, row_offset, place.column + i * kInVector, columns);
  }

  RAGGEDMM_DEVICE float operator[](int index) const { return vectors_[index / kInVector][index % kInVector]; }

  [[nodiscard]] RAGGEDMM_DEVICE float largest() const {
    if constexpr (kDType == DType::kFloat32) {
      float found = 0;
#pragma unroll
      for (int i = 0; i < kPiece; ++i) found = isa::max_or_nan(found, std::fabs((*this)[i]));
      return found;
    } else {
      device::Packed<kDType, 2> found{vectors_[0].words[0]};
#pragma unroll
      for (int i = 1; i < kPiece / 2; ++i)
        found.words[0] = isa::larger_of_pairs<kDType>(found.words[0], vectors_[i / 4].words[i % 4]);
      return isa::max_or_nan(std::fabs(found[0]), std::fabs(found[1]));
    }
  }

  [[nodiscard]] RAGGEDMM_DEVICE float largest_finite() const {
    float found = largest();
    if (is_finite(found)) return found;
    found = 0;
#pragma unroll
    for (int i = 0; i < kPiece; ++i)
      found = std::fmax(found, is_finite(std::fabs((*this)[i])) ? std::fabs((*this)[i]) : 0);
    return found;
  }

 private:
  static constexpr int kInVector = 16 / size_of(kDType);
  using Vector = device::Packed<kDType, kInVector>;

  Vector vectors_[kPiece / kInVector];
};

// The values that the dequantizing kernel would give, but for a global scale.
template <Format kFormat>
RAGGEDMM_DEVICE void write_expanded(const Matrix& expanded, const Place& place, const uint32_t* words,
                                    const BlockScale<kFormat>& scale) {
  using Octet = device::Packed<DType::kBFloat16, kOctet>;
  constexpr int kInWord = device::kCodesInWord<kFormat>;
  const float factor = from_byte_scale(kFormat, scale.bits());
#pragma unroll
  for (int first = 0; first < kPiece; first += kOctet) {
    Octet::at(expanded, expanded.offset(place.group, place.row, place.column + first)) =
        Octet::of([&](int i) {
          const uint32_t code = words[(first + i) / kInWord] >> i % kInWord * (32 / kInWord);
          return (has_nibbles(kFormat) ? from_e2m1(code) : from_e4m3(code)) * factor;
        });
  }
}

template <Format kFormat, DType kDType>
RAGGEDMM_DEVICE void write(const QuantizeStep& step, const Place& place, const Piece<kDType>& piece,
                           const BlockScale<kFormat>& scale, bool writes_scale) {
  constexpr int kBytes = code_bytes(kFormat, kPiece);
  struct alignas(kBytes) Codes {
    uint32_t words[kBytes / 4];
  } codes;
#pragma unroll
  for (int word = 0; word < kBytes / 4; ++word)
    codes.words[word] =
        device::encode_word(scale, [&](int i) { return piece[word * device::kCodesInWord<kFormat> + i]; });

  const int32_t bytes_left = code_bytes(kFormat, step.extents.columns - place.column);
  step.for_each_place(place.row, [&](int32_t row) {
    if (writes_scale) step.store_scale(place.group, row, place.column, scale);
    if constexpr (has_byte_scales(kFormat) && kDType == DType::kBFloat16) {
      if (step.expanded.data != nullptr)
        write_expanded(step.expanded, {place.group, row, place.column}, codes.words, scale);
    }
    const Matrix& all = step.result.codes;
    uint8_t* to =
        static_cast<uint8_t*>(all.data) + all.offset(place.group, row, 0) + code_bytes(kFormat, place.column);
    device::store_codes(to, codes, bytes_left);
  });
}

RAGGEDMM_DEVICE void begin(const QuantizeStep& step) {
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  if ((step.counts.data == nullptr && !step.is_global_scale_given) || isa::block_index() > 0) return;
  for (int32_t group = isa::thread_index(); group < step.extents.groups; group += isa::block_size()) {
    if (step.counts.data != nullptr && (step.counts[group] < 0 || step.counts[group] > step.extents.rows))
      isa::atomic_or(step.error_word, kBadCounts);
    if (step.has_bad_global_scale(group)) isa::atomic_or(step.error_word, kBadGlobalScale);
  }
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads, size_of(kDType) == 2 ? 4 : 3)
    partial_maxima(const __grid_constant__ isa::KernelParameter<QuantizeStep> step) {
  begin(step);
  const int32_t blocks = step.partial_maxima_in_group();
  const int32_t group = isa::block_index() / blocks;
  float largest = 0;
  for (int64_t row = isa::block_index() % blocks * kWarps + isa::thread_index() / isa::kWarpSize;
       row < step.extents.rows; row += int64_t{blocks} * kWarps) {
    if (!step.bears_on_tensor_scale(group, static_cast<int32_t>(row))) continue;
    for (int32_t first = 0; first < step.extents.columns; first += kStretch) {
      Piece<kDType> pieces[kPiecesInFlight];
#pragma unroll
      for (int i = 0; i < kPiecesInFlight; ++i)
        pieces[i] = {
            step,
            {group, static_cast<int32_t>(row), first + (i * isa::kWarpSize + isa::lane_index()) * kPiece}};
#pragma unroll
      for (const Piece<kDType>& piece : pieces) largest = std::fmax(largest, piece.largest_finite());
    }
  }
  largest = largest_over_block(largest);
  if (isa::thread_index() == 0) step.partial_maxima[isa::block_index()] = largest;
}

__global__ void __launch_bounds__(kThreads)
    tensor_scale(const __grid_constant__ isa::KernelParameter<QuantizeStep> step) {
  begin(step);
  const int32_t count = step.partial_maxima_in_group();
  for (int32_t group = isa::block_index(); group < step.extents.groups; group += isa::block_count()) {
    float largest = 0;
    for (int32_t i = isa::thread_index(); i < count; i += kThreads)
      largest = std::fmax(largest, step.partial_maxima[group * count + i]);
    const TensorScale found = tensor_scale_of(step.format(), largest_over_block(largest));
    if (isa::thread_index() > 0) continue;
    step.tensor_scales[group] = found;
    step.store_tensor_scale(group, found.scale);
  }
}

template <DType kDType>
RAGGEDMM_DEVICE TensorScale scale_of_small_tensor(const QuantizeStep& step) {
  const int32_t in_row = ceil_div(step.extents.columns, kPiece);
  float largest = 0;
  for (int32_t piece = isa::thread_index(); piece < step.extents.rows * in_row; piece += kThreads) {
    const Place place{0, piece / in_row, piece % in_row * kPiece};
    if (step.bears_on_tensor_scale(0, place.row))
      largest = std::fmax(largest, Piece<kDType>(step, place).largest_finite());
  }
  const TensorScale found = tensor_scale_of(step.format(), largest_over_block(largest));
  if (isa::block_index() == 0 && isa::thread_index() == 0) step.store_tensor_scale(0, found.scale);
  return found;
}

// A scale's elements lie in neighbouring lanes.
template <DType kDType, Format kFormat>
__global__ void __launch_bounds__(kThreads, size_of(kDType) == 2 ? 3 : 2)
    small_blocks(const __grid_constant__ isa::KernelParameter<QuantizeStep> step) {
  constexpr int kLanes = std::max(block_columns(kFormat) / kPiece, 1);
  begin(step);
  const Extents& extents = step.extents;
  TensorScale tensor;
  if (has_tensor_scale(kFormat) && !step.is_global_scale_given && step.tensor_scales == nullptr)
    tensor = scale_of_small_tensor<kDType>(step);
  device::for_each_item(
      step.written_rows(), ceil_div(extents.columns, kStretch), [&](int32_t index, int32_t stretch) {
        const auto group = static_cast<int32_t>(static_cast<uint32_t>(index) / extents.rows);
        const auto place = [&](int i) {
          return Place{group, index - group * extents.rows,
                       stretch * kStretch + (i * isa::kWarpSize + isa::lane_index()) * kPiece};
        };
        Piece<kDType> pieces[kPiecesInFlight];
#pragma unroll
        for (int i = 0; i < kPiecesInFlight; ++i) pieces[i] = {step, place(i)};
        if constexpr (has_tensor_scale(kFormat)) {
          if (step.is_global_scale_given) tensor = step.given_tensor_scale(group);
          if (step.tensor_scales != nullptr) tensor = step.tensor_scales[group];
        }
#pragma unroll
        for (int i = 0; i < kPiecesInFlight; ++i) {
          const BlockScale<kFormat> scale(device::largest_over_lanes<kLanes>(pieces[i].largest()),
                                          step.rounding, tensor);
          if (place(i).column < extents.columns)
            write(step, place(i), pieces[i], scale, isa::lane_index() % kLanes == 0);
        }
      });
}

// The pieces that share a scale: a square, or a row.
template <Format kFormat>
class LargeBlock {
 public:
  RAGGEDMM_DEVICE LargeBlock(const Extents& extents, int64_t index) : extents_(extents) {
    const uint32_t bands = blocks_in(extents.rows, block_rows(kFormat));
    const uint32_t blocks_in_band = blocks_in(extents.columns, block_columns(kFormat));
    const auto band = static_cast<uint32_t>(kIsSquare ? index / blocks_in_band : index);
    corner_ = {static_cast<int32_t>(band / bands), static_cast<int32_t>(band % bands * block_rows(kFormat)),
               static_cast<int32_t>((index - int64_t{band} * blocks_in_band) * kFp8Block)};
  }

  // A row of no columns still has a scale.
  [[nodiscard]] RAGGEDMM_DEVICE int32_t pieces() const {
    return kIsSquare ? std::min(extents_.rows - corner_.row, int{kFp8Block}) * kPiecesInLine
                     : std::max(ceil_div(extents_.columns, kPiece), 1);
  }

  [[nodiscard]] RAGGEDMM_DEVICE Place place(uint32_t piece) const {
    return {corner_.group, corner_.row + static_cast<int32_t>(kIsSquare ? piece / kPiecesInLine : 0),
            corner_.column + static_cast<int32_t>(kIsSquare ? piece % kPiecesInLine : piece) * kPiece};
  }

 private:
  static constexpr bool kIsSquare = has_square_blocks(kFormat);
  static constexpr int kPiecesInLine = kFp8Block / kPiece;

  const Extents& extents_;
  Place corner_;
};

// Without an instruction that rounds to FP8, four would spill.
constexpr int blocks_on_sm(DType dtype) {
  if (size_of(dtype) > 2) return 2;
  return isa::kArchitecture < 89 ? 3 : 4;
}

// A scale's elements fill a block of threads. Each keeps its first pieces, and reads any others twice.
template <DType kDType, Format kFormat>
__global__ void __launch_bounds__(kThreads, blocks_on_sm(kDType))
    large_blocks(const __grid_constant__ isa::KernelParameter<QuantizeStep> step) {
  constexpr int kKept = 8 / size_of(kDType);
  constexpr bool kKeepsAll = has_square_blocks(kFormat) && kKept * kThreads * kPiece == kFp8Block * kFp8Block;
  begin(step);
  const Extents& extents = step.extents;
  const int64_t blocks =
      int64_t{extents.groups} *
      blocks_in(step.leaves_blanks ? step.written_rows() : extents.rows, block_rows(kFormat)) *
      blocks_in(extents.columns, block_columns(kFormat));
  for (int64_t index = isa::block_index(); index < blocks; index += isa::block_count()) {
    const LargeBlock<kFormat> block(extents, index);
    const int32_t pieces = block.pieces();
    const auto own = [](int turn) { return turn * isa::block_size() + isa::thread_index(); };

    Piece<kDType> kept[kKept] = {};
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if (own(i) < pieces) kept[i] = {step, block.place(own(i))};
    }
    for (int i = kKept; !kKeepsAll && own(i) < pieces; ++i)
      largest = isa::max_or_nan(largest, Piece<kDType>(step, block.place(own(i))).largest());
#pragma unroll
    for (const Piece<kDType>& piece : kept) largest = isa::max_or_nan(largest, piece.largest());

    const BlockScale<kFormat> scale(largest_over_block(largest), step.rounding);
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if (own(i) < pieces) write(step, block.place(own(i)), kept[i], scale, own(i) == 0);
    }
    for (int i = kKept; !kKeepsAll && own(i) < pieces; ++i)
      write(step, block.place(own(i)), Piece<kDType>(step, block.place(own(i))), scale, false);
  }
}

RAGGEDMM_DEVICE uint32_t bits_in(DType dtype, float value) {
  if (dtype == DType::kFloat32) return bits_of(value);
  return dtype == DType::kFloat16 ? isa::round_pair<DType::kFloat16>(value, 0)
                                  : isa::round_pair<DType::kBFloat16>(value, 0);
}

// A warp takes a row, and each of its blocks gets a team of lanes. They read it twice.
template <DType kDType>
__global__ void __launch_bounds__(kThreads, 2)
    integers(const __grid_constant__ isa::KernelParameter<QuantizeStep> step) {
  begin(step);
  const Extents& extents = step.extents;
  const Scales& scales = step.result.scales;
  const int32_t width = step.integer_columns();
  const int lanes = width == extents.columns ? isa::kWarpSize : width / kPiece;
  const int32_t in_warp = isa::kWarpSize / lanes * width;
  device::for_each_item(
      extents.all_rows(), ceil_div(extents.columns, in_warp), [&](int32_t index, int32_t item) {
        const Place corner{index / extents.rows, index % extents.rows,
                           item * in_warp + isa::lane_index() / lanes * width};
        const auto for_each_piece = [&](const auto& visit) {
          for (int32_t own = isa::lane_index() % lanes * kPiece; own < width; own += lanes * kPiece)
            visit(corner.column + own, Piece<kDType>(step, {corner.group, corner.row, corner.column + own}));
        };
        Reach reach;
        const auto widen = [&](float below, float above) {
          reach = {isa::max_or_nan(reach.below, below), isa::max_or_nan(reach.above, above)};
        };
        for_each_piece([&](int32_t /*column*/, const Piece<kDType>& piece) {
#pragma unroll
          for (int i = 0; i < kPiece; ++i) widen(-piece[i], piece[i]);
        });
        for (int distance = 1; distance < lanes; distance *= 2)
          widen(isa::shuffle_xor(reach.below, distance), isa::shuffle_xor(reach.above, distance));
        if (corner.column >= extents.columns) return;

        const float exact = reach.scale(scales.has_zero_points());
        const uint32_t bits = bits_in(scales.dtype, exact);
        const IntegerScale scale(from_scale_bits(scales.dtype, bits), reach, scales.has_zero_points());
        if (isa::lane_index() % lanes == 0) {
          const int64_t at = scales.offset(scales.blocks, corner.group, corner.row, corner.column);
          if (scales.dtype == DType::kFloat32) static_cast<uint32_t*>(scales.blocks.data)[at] = bits;
          if (scales.dtype != DType::kFloat32) static_cast<uint16_t*>(scales.blocks.data)[at] = bits;
          step.store_zero_point(corner.group, corner.row, corner.column, scale.zero_point());
        }
        const Matrix& codes = step.result.codes;
        uint8_t* line = static_cast<uint8_t*>(codes.data) + codes.offset(corner.group, corner.row, 0);
        for_each_piece([&](int32_t column, const Piece<kDType>& piece) {
#pragma unroll
          for (int i = 0; i < kPiece; i += 2)
            line[(column + i) / 2] = scale.code_of(piece[i]) | scale.code_of(piece[i + 1]) << 4;
        });
      });
}

template <DType kDType>
auto kernel_of(Format format) {
  return with_format(format, [](auto own) {
    constexpr Format kFormat = decltype(own)::value;
    if constexpr (has_large_blocks(kFormat)) {
      return &large_blocks<kDType, kFormat>;
    } else {
      return &small_blocks<kDType, kFormat>;
    }
  });
}

}  // namespace

const void* partial_maxima_kernel(DType dtype) {
  return device::kernel_for(dtype, [](auto type) { return &partial_maxima<decltype(type)::value>; });
}

const void* tensor_scale_kernel() { return reinterpret_cast<const void*>(&tensor_scale); }

const void* integers_kernel(DType dtype) {
  return device::kernel_for(dtype, [](auto type) { return &integers<decltype(type)::value>; });
}

const void* quantize_kernel(DType dtype, Format format) {
  return device::kernel_for(dtype, [&](auto type) { return kernel_of<decltype(type)::value>(format); });
}

}  // namespace raggedmm::quantized
