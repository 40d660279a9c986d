#include "validate/casts.hpp"

#include "core/failure.hpp"
#include "validate/product.hpp"
#include "validate/scale_checks.hpp"

namespace raggedmm {
namespace {

void require_values(const Argument& values) {
  values.require_dtype({DType::kBFloat16, DType::kFloat32});
  require_on_a_device(values);
}

Matrix codes_of(const Argument& codes, std::initializer_list<int64_t> shape, const Argument& values,
                Outputs& outputs) {
  codes.require_dtype({DType::kE4M3});
  codes.require_shape(shape);
  codes.require_device_of(values);
  RAGGEDMM_REQUIRE(codes.extent(-1) <= 1 || codes.stride(-1) == 1 || codes.begin() == codes.end(),
                   "%s has strides %s, expected dense rows", codes.name().data(),
                   codes.strides_text().data());
  outputs.add(codes);
  return matrix_of(codes);
}

// For values of these extents.
Matrix scales_of(const Argument& scale, Format format, const Extents& extents, const Argument& values,
                 Outputs& outputs) {
  if (has_byte_scales(format)) {
    scale.require_dtype({DType::kE8M0, DType::kUInt8});
    RAGGEDMM_REQUIRE(extents.columns % block_columns(format) == 0,
                     "weights has shape %s, expected sides that are multiples of 32 for mxfp8",
                     values.shape_text().data());
  } else {
    scale.require_dtype({DType::kFloat32});
  }
  scale.require_shape({extents.groups, blocks_in(extents.rows, block_rows(format)),
                       blocks_in(extents.columns, block_columns(format))});
  scale.require_device_of(values);
  outputs.add(scale);
  return matrix_of(scale);
}

Rounding rounding_of(int64_t power_of_two_scales, Format format) {
  RAGGEDMM_REQUIRE(power_of_two_scales == 0 || has_fp32_scales(format),
                   "power_of_two_scales is set for %s, expected that for fp8_1x128 or fp8_128x128",
                   name_of(format));
  return fp8_rounding(power_of_two_scales != 0);
}

}  // namespace

CastStep cast_step(const raggedmm_cast_args& args, CallMemory& memory) {
  const Stack weights("weights", args.weights, args.weights_count, 3);
  const Argument& first = weights.first();
  require_values(first);
  weights.require_alike();
  const bool turns = first.is_column_major();
  const auto [groups, rows, columns] = Extents{weights.groups(), first.extent(-2), first.extent(-1)};
  const Format format = args.format == 0 ? Format::kFp8Block128x128 : checked_format("format", args.format);
  RAGGEDMM_REQUIRE(has_square_blocks(format) || format == Format::kMxFp8,
                   "format is %s, expected fp8_128x128 or mxfp8", name_of(format));
  CastStep step{.extents = {groups, rows, columns},
                .values = weights.matrix(memory.arena, turns),
                .dtype = first.dtype(),
                .rounding = rounding_of(args.power_of_two_scales, format),
                .transposed = {.scales = {.format = format}},
                .straight = {.scales = {.format = format}}};

  Outputs outputs(memory);
  const Matrix scales = scales_of({"scale", args.scale, 3, 3}, format, step.extents, first, outputs);
  if (step.is_mx()) {
    step.straight.scales.blocks = scales;
  } else {
    step.transposed.scales.blocks = scales.transposed();
  }
  if (step.is_mx() && args.transposed != nullptr) {
    step.transposed.scales.blocks = scales_of({"transposed_scale", args.transposed_scale, 3, 3}, format,
                                              {groups, columns, rows}, first, outputs);
  } else {
    RAGGEDMM_REQUIRE(args.transposed_scale == nullptr,
                     "transposed_scale is given, expected one only beside mxfp8's transposed");
  }
  if (args.data != nullptr)
    step.straight.codes = codes_of({"data", args.data, 3, 3}, {groups, rows, columns}, first, outputs);
  if (args.transposed != nullptr)
    step.transposed.codes =
        codes_of({"transposed", args.transposed, 3, 3}, {groups, columns, rows}, first, outputs);
  outputs.require_apart_from_each_other();
  weights.for_each([&](const Argument& each) { outputs.require_apart_from(each); });
  if (turns) step.turn();
  return step;
}

ColumnsRequest validate(const raggedmm_columns_args& args, CallMemory& memory) {
  const Argument values("values", args.values, 2, 2);
  require_values(values);
  const Argument padded_offs("padded_offs", args.padded_offs, 1, 1);
  const int32_t groups = padded_offs.extent(0);
  require_group_count(groups);
  padded_offs.require_dtype({DType::kInt32});
  padded_offs.require_dense_vector(groups);
  padded_offs.require_device_of(values);
  const Format format = format_of("scales", args.scales);
  RAGGEDMM_REQUIRE(has_weight_gradient(format), "the format is %s, expected fp8_1x128, fp8_128x128 or mxfp8",
                   name_of(format));

  Request sized{.problem = {.shape = {Split::kRows, groups, values.extent(0)}}, .on_gpu = values.is_on_gpu()};
  const Argument sizes = read_sizes(args.offs, args.counts, values, sized);
  const int64_t blocks = RowBlocks::most(values.extent(0), groups);
  const Stack data("data", args.data, 0);
  Outputs outputs(memory);
  const Matrix codes = codes_of(data.first(), {values.extent(1), blocks * kFp8Block}, values, outputs);
  const StackScales scales({"scales", "scale", "global_scale", "zero_point"}, args.scales, data, false);
  outputs.add(scales.scale(0));
  outputs.add(padded_offs);
  outputs.require_apart_from_each_other();
  outputs.require_apart_from(values);
  outputs.require_apart_from(sizes);
  return {{.extents = {1, values.extent(0), values.extent(1)},
           .values = matrix_of(values),
           .dtype = values.dtype(),
           .rounding = rounding_of(args.power_of_two_scales, format),
           .blocks = {.count = static_cast<int32_t>(blocks)},
           .transposed = {codes, scales.scales(memory.arena)}},
          sized,
          static_cast<int32_t*>(padded_offs.data())};
}

}  // namespace raggedmm
