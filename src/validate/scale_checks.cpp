#include "validate/scale_checks.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cinttypes>
#include <string>
#include <utility>

#include "core/failure.hpp"
#include "validate/sized_structs.hpp"

namespace raggedmm {
namespace {

void require_codes(const Argument& codes, Format format, bool is_prepared, int64_t columns) {
  codes.require_dtype({has_nibbles(format) ? DType::kUInt8 : DType::kE4M3});
  RAGGEDMM_REQUIRE(!is_prepared || has_nibbles(format),
                   "%s is prepared %s, expected that only of 4-bit formats", codes.name().data(),
                   name_of(format));
  const int byte_block = is_prepared ? 2 * kPreparedRunBytes : block_columns(format);
  const int step = has_fp32_scales(format) ? 1 : byte_block;
  RAGGEDMM_REQUIRE(columns % step == 0 && columns <= kMaxExtent,
                   "%s has a reduction of %" PRId64
                   " elements, expected a multiple of %d under 2^31 for %s%s",
                   codes.name().data(), columns, step, is_prepared ? "prepared " : "", name_of(format));
}

std::string quantized_products_text() {
  std::string text;
  for (const FormatRow& row : kFormats) {
    std::string lead = std::string("; ") + row.name + " by ";
    for (int weights = 0; weights < kFormatCount; ++weights) {
      if (row.weights.has(static_cast<Format>(weights)))
        text += std::exchange(lead, " or ") + kFormats[weights].name;
    }
  }
  return text;
}

}  // namespace

Format checked_format(const char* name, int64_t value) {
  RAGGEDMM_REQUIRE(value > 0 && value < kFormatCount, "%s has format %" PRId64 ", expected a raggedmm_format",
                   name, value);
  return static_cast<Format>(value);
}

Format format_of(const char* name, const raggedmm_scales* scales) {
  return scales == nullptr ? Format::kNone : checked_format(name, read_struct(name, scales).format);
}

StackScales::StackScales(const ScaleNames& names, const raggedmm_scales* scales, const Stack& codes,
                         bool is_mat_b)
    : names_(names),
      format_(format_of(names.scales, scales)),
      count_(codes.is_list() ? codes.groups() : 0),
      rank_(codes.first()->rank) {
  if (format_ == Format::kNone) return;
  given_ = read_struct(names.scales, scales);
  RAGGEDMM_REQUIRE(is_mat_b || !blocks_lie_across(),
                   "%s->blocks_lie_across is set, expected that only for mat_b", names.scales);
  const bool are_transposed = is_mat_b && !blocks_lie_across();
  const Argument& first = codes.first();
  const int64_t columns = elements_in(first.extent(are_transposed ? -2 : -1));
  require_codes(first, format_, given_.is_prepared != 0, columns);
  RAGGEDMM_REQUIRE(given_.scale != nullptr, "%s is NULL, expected a tensor", names.scale);
  RAGGEDMM_REQUIRE((given_.global_scale != nullptr) == has_global_scale(format_),
                   "%s is %s for %s, expected one for nvfp4 and no other format", names.global_scale,
                   given_.global_scale != nullptr ? "given" : "missing", name_of(format_));
  RAGGEDMM_REQUIRE(!has_zero_points() || is_integer(format_),
                   "%s is given for %s, expected one for int4 only", names.zero_point, name_of(format_));
  block_columns_ =
      is_integer(format_) ? integer_columns(static_cast<int32_t>(columns)) : block_columns(format_);
  const int32_t rows = first.extent(are_transposed ? -1 : -2);
  for (int32_t i = 0; i < std::max(count_, 1); ++i) {
    require_scale_dtype(scale(i));
    require_fitting(scale(i), first, rows, static_cast<int32_t>(columns));
    if (has_zero_points()) {
      zero_point(i).require_dtype({DType::kUInt8});
      require_fitting(zero_point(i), first, rows, static_cast<int32_t>(columns));
    }
    if (!has_global_scale(format_)) continue;
    global_scale(i).require_dtype({DType::kFloat32});
    global_scale(i).require_device_of(first);
  }
}

// The first scale's shape tells. Zero stands for all.
int StackScales::integer_columns(int32_t columns) const {
  const Argument first = scale(0);
  const int64_t blocks = first->rank == rank_ ? first.extent(-1) : 1;
  if (blocks == 1) return 0;
  int side = block_columns(format_);
  while (side < kFp8Block && blocks * side != columns) side *= 2;
  RAGGEDMM_REQUIRE(
      blocks * side == columns,
      "%s has shape %s, expected a last dimension of 1, or of the reduction of %d over 32, 64 or 128",
      first.name().data(), first.shape_text().data(), columns);
  return side;
}

void StackScales::require_scale_dtype(const Argument& each) const {
  if (is_integer(format_)) {
    each.require_dtype({DType::kBFloat16, DType::kFloat16, DType::kFloat32});
    each.require_dtype({scale(0).dtype()});
  } else if (scale_dtype(format_) == DType::kE8M0) {
    each.require_dtype({DType::kE8M0, DType::kUInt8});
  } else {
    each.require_dtype({scale_dtype(format_)});
  }
}

void StackScales::require_fitting(const Argument& scale, const Argument& codes, int32_t rows,
                                  int32_t columns) const {
  scale.require_device_of(codes);
  const std::array all = {codes.extent(0), blocks_in(rows, block_rows(format_)),
                          blocks_in(columns, block_columns_)};
  const auto expected = std::span(all).last(rank_);
  for (int i = 0; i < rank_; ++i) {
    if (expected[i] == (i < scale->rank ? scale.extent(i) : 1)) continue;
    const std::string groups = rank_ == 3 ? std::to_string(all[0]) + ", " : "";
    fail(RAGGEDMM_INVALID_ARGUMENT,
         "%s has shape %s, expected [%s%d, %d] for %s with %d rows and a reduction of %d",
         scale.name().data(), scale.shape_text().data(), groups.c_str(), all[1], all[2], name_of(format_),
         rows, columns);
  }
}

void StackScales::require_global_scale_for(int32_t groups) const {
  for (int32_t i = 0; has_global_scale(format_) && i < std::max(count_, 1); ++i) {
    const Argument global = global_scale(i);
    const int32_t own = count_ > 0 ? 1 : groups;
    RAGGEDMM_REQUIRE(global->rank == 0 || global.extent(0) == 1 || global.extent(0) == own,
                     "%s has shape %s, expected a scalar or [%d]", global.name().data(),
                     global.shape_text().data(), own);
  }
}

Argument StackScales::scale(int32_t index) const {
  return {names_.scale, &given_.scale[index], 0, rank_, count_ > 0 ? index : -1};
}

Argument StackScales::global_scale(int32_t index) const {
  return {names_.global_scale, &given_.global_scale[index], 0, 1, count_ > 0 ? index : -1};
}

Argument StackScales::zero_point(int32_t index) const {
  return {names_.zero_point, &given_.zero_point[index], 0, rank_, count_ > 0 ? index : -1};
}

Matrix StackScales::blocks_of(const raggedmm_tensor& scale) const {
  const auto stride = [&](int i) {
    return i >= 0 && i < RAGGEDMM_MAX_RANK && i < scale.rank && scale.shape[i] > 1 ? stride_of(scale, i) : 0;
  };
  return {address_of(scale), stride(rank_ - 3), stride(rank_ - 2), stride(rank_ - 1)};
}

Matrix StackScales::matrix_of_blocks(const raggedmm_tensor* tensors, Arena& arena) const {
  if (count_ == 0) return blocks_of(*tensors);
  const auto list = arena.new_array<ListedMatrix>(count_);
  for (int32_t i = 0; i < count_; ++i) {
    const Matrix own = blocks_of(tensors[i]);
    list[i] = {own.data, own.row_stride, own.column_stride};
  }
  return {.list = list.data()};
}

Scales StackScales::scales(Arena& arena, int32_t first_row) const {
  if (format_ == Format::kNone) return {};
  Scales result{format_, given_.is_prepared != 0, first_row, matrix_of_blocks(given_.scale, arena)};
  if (is_integer(format_)) {
    result.dtype = scale(0).dtype();
    result.block_bits = block_columns_ == 0 ? 31 : std::countr_zero<uint32_t>(block_columns_);
    if (has_zero_points()) result.zero_points = matrix_of_blocks(given_.zero_point, arena);
  }
  const raggedmm_tensor* global = given_.global_scale;
  if (global == nullptr) return result;
  if (count_ == 0) {
    result.global = {address_of(*global),
                     global->rank == 1 && global->shape[0] > 1 ? stride_of(*global, 0) : 0};
    return result;
  }
  const auto globals = arena.new_array<ListedMatrix>(count_);
  for (int32_t i = 0; i < count_; ++i) globals[i] = {address_of(global[i]), 0, 0};
  result.global.list = globals.data();
  return result;
}

void require_multipliable(const char* left_name, Format left, DType dtype, const char* right_name,
                          Format right) {
  const bool is_plain = left == Format::kNone;
  const bool takes_dtype = dtype == DType::kBFloat16 || (dtype == DType::kFloat16 && is_integer(right));
  RAGGEDMM_REQUIRE(is_plain ? right == Format::kNone || takes_dtype : can_multiply(left, right),
                   "%s is %s and %s is %s, expected bfloat16 by any format; float16 by int4%s", left_name,
                   is_plain ? name_of(dtype) : name_of(left), right_name,
                   right == Format::kNone ? "not quantized" : name_of(right),
                   quantized_products_text().c_str());
}

}  // namespace raggedmm
