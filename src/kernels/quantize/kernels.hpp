// The kernels for the steps on quantized tensors. Each takes its step as its one argument.
#pragma once

#include <cstdint>

#include "core/casts.hpp"
#include "core/swizzle.hpp"

namespace raggedmm::quantized {

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / 32;
inline constexpr int kSharedBytes = sizeof(float) * kWarps;
inline constexpr int kPiece = 16;  // the elements that a thread converts at once
// A warp takes a stretch of a row at a time.
inline constexpr int kPiecesInFlight = 2;
inline constexpr int kStretch = 32 * kPiece * kPiecesInFlight;

// Whether a scale's elements are too many for a warp. Each then gets a whole block of threads.
constexpr bool has_large_blocks(Format format) {
  return has_square_blocks(format) || (block_columns(format) == 0 && !has_one_scale(format));
}

const void* partial_maxima_kernel(DType dtype);  // a block for each
const void* tensor_scale_kernel();
const void* quantize_kernel(DType dtype, Format format);
const void* integers_kernel(DType dtype);
const void* dequantize_kernel(DType dtype);
const void* prepare_kernel();

const void* block_rows_kernel();  // one block

// A block of these two takes a square at a time, which it holds in shared memory as BF16.
inline constexpr int kSquareBytes = kFp8Block * kFp8Block * size_of(DType::kBFloat16);
inline constexpr int kGradientSquares = 3;
constexpr int cast_shared_bytes(int squares) { return squares * kSquareBytes + kSharedBytes; }
const void* cast_kernel(bool is_mx);
const void* gradient_cast_kernel();

// A block of these two writes one row block, a thread for each line.
const void* swizzle_kernel();

// A launch costs more the larger its arguments are, so there are two sizes.
inline constexpr int kShortList = 96;
inline constexpr int kLongList = 800;

template <int kCapacity>
struct TransformParams {
  struct Entry {
    ScaleMatrix matrix;
    int32_t first_block;  // of the grid; an empty matrix has one too, to write its pointer
    int32_t first_byte;
  };

  uint8_t* buffer;
  uint8_t** pointers;
  int32_t count;
  Entry entries[kCapacity];
};

template <int kCapacity>
const void* transform_kernel();

}  // namespace raggedmm::quantized
