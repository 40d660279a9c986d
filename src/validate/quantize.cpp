#include "validate/quantize.hpp"

#include <cinttypes>
#include <optional>

#include "validate/product.hpp"
#include "validate/scale_checks.hpp"

#include "validate/sized_structs.hpp"

namespace raggedmm::quantized {
namespace {

constexpr ScaleNames kNames = {"scales", "scale", "global_scale", "zero_point"};
constexpr int kSwizzledAlignment = 16;  // what TMA asks of those who read the result

Extents extents_of(const Argument& tensor) {
  const Extents extents{tensor->rank == 3 ? tensor.extent(0) : 1, tensor.extent(-2), tensor.extent(-1)};
  RAGGEDMM_REQUIRE(int64_t{extents.groups} * extents.rows <= kMaxExtent,
                   "%s has shape %s, expected at most %" PRId64 " rows in all", tensor.name().data(),
                   tensor.shape_text().data(), kMaxExtent);
  return extents;
}

void require_shape_like(const Argument& tensor, const Argument& like, int32_t columns) {
  tensor.require_device_of(like);
  if (like->rank == 3) {
    tensor.require_shape({like.extent(0), like.extent(1), columns});
  } else {
    tensor.require_shape({like.extent(0), columns});
  }
}

// What quantizing and dequantizing share.
struct Conversion {
  Argument values;
  Stack codes;
  Extents extents;
  StackScales scales;

  explicit Conversion(const raggedmm_quantize_args& args)
      : values("values", args.values, 2, 3), codes("data", args.data, 0), extents(extents_of(values)) {
    require_operand(values);
    const Format format = checked_format("scales", read_struct("scales", args.scales).format);
    RAGGEDMM_REQUIRE(has_fp32_scales(format) || extents.columns % block_columns(format) == 0,
                     "values has shape %s, expected a last dimension that is a multiple of %d for %s",
                     values.shape_text().data(), block_columns(format), name_of(format));
    require_shape_like(codes.first(), values, code_bytes(format, extents.columns));
    scales = StackScales(kNames, args.scales, codes, false);
    scales.require_global_scale_for(extents.groups);
  }

  [[nodiscard]] QuantizedMatrix matrix(Arena& arena) const {
    return {matrix_of(codes.first()), scales.scales(arena)};
  }
};

void require_bytes(const Argument& tensor) {
  tensor.require_dtype({DType::kUInt8, DType::kE8M0, DType::kE4M3});
  require_on_a_device(tensor);
}

void require_swizzled_size(double bytes) {
  RAGGEDMM_REQUIRE(bytes <= kMaxExtent, "the swizzled scales take %.0f bytes, expected at most %" PRId64,
                   bytes, kMaxExtent);
}

uint8_t* swizzled_bytes_of(const Argument& out, double bytes) {
  require_swizzled_size(bytes);
  require_bytes(out);
  out.require_dense_vector(static_cast<int64_t>(bytes));
  RAGGEDMM_REQUIRE(out.begin() % kSwizzledAlignment == 0, "%s has address %p, expected a multiple of %d",
                   out.name().data(), out->data, kSwizzledAlignment);
  return static_cast<uint8_t*>(out->data);
}

// Checks each tensor, calls visit(tensor), and returns the step without its outputs, and their bytes.
template <class Visitor>
std::pair<TransformStep, double> read_list(const raggedmm_transform_args& args, const Visitor& visit) {
  RAGGEDMM_REQUIRE(args.transform >= RAGGEDMM_MXFP8_ROWWISE && args.transform <= RAGGEDMM_NVFP4_SCALES,
                   "transform is %" PRId64 ", expected a raggedmm_transform", args.transform);
  const TensorList list("tensors", args.tensors, args.count);
  const TransformStep step{list.unchecked(), args.transform == RAGGEDMM_MXFP8_COLUMNWISE};
  double bytes = 0;
  for (int32_t i = 0; i < list.size(); ++i) {
    const Argument each = list[i];
    each.require_dtype(
        {DType::kUInt8, args.transform == RAGGEDMM_NVFP4_SCALES ? DType::kE4M3 : DType::kE8M0});
    visit(each);
    bytes += 1.0 * step.matrix(i).row_blocks() * static_cast<double>(step.matrix(i).row_block_bytes());
  }
  require_swizzled_size(bytes);
  return {step, bytes};
}

}  // namespace

QuantizeStep quantize_step(const raggedmm_quantize_args& args, CallMemory& memory) {
  const Conversion conversion(args);
  const Argument& values = conversion.values;
  const Argument& data = conversion.codes.first();
  QuantizeStep step{
      .extents = conversion.extents,
      .values = matrix_of(values),
      .dtype = values.dtype(),
      .result = conversion.matrix(memory.arena),
      .rounding = args.floors_scales != 0 ? Rounding::kFloor : fp8_rounding(args.power_of_two_scales != 0),
      .is_global_scale_given = args.has_global_scale != 0};
  const Format format = step.format();
  RAGGEDMM_REQUIRE(!step.result.scales.is_prepared,
                   "scales->is_prepared is set, expected raggedmm_prepare to follow");
  RAGGEDMM_REQUIRE(args.power_of_two_scales == 0 || (has_fp32_scales(format) && !has_one_scale(format)),
                   "scales are to be powers of two for %s, expected fp8_1x128, fp8_128x128 or fp8_row",
                   name_of(format));
  RAGGEDMM_REQUIRE(args.floors_scales == 0 || scale_dtype(format) == DType::kE8M0,
                   "scales are to be rounded down for %s, expected mxfp8 or mxfp4", name_of(format));
  RAGGEDMM_REQUIRE(!step.is_global_scale_given || has_global_scale(format),
                   "a global scale is given for %s, expected nvfp4", name_of(format));
  RAGGEDMM_REQUIRE(data.extent(-1) <= 1 || data.stride(-1) == 1 || step.extents.is_empty(),
                   "data has strides %s, expected dense rows", data.strides_text().data());

  Outputs outputs(memory);
  outputs.add(data);
  outputs.add(conversion.scales.scale(0));
  if (conversion.scales.has_zero_points()) outputs.add(conversion.scales.zero_point(0));
  std::optional<Argument> global;
  if (has_global_scale(format)) global = conversion.scales.global_scale(0);
  if (global && !step.is_global_scale_given) {
    if (step.extents.groups != 1) global->require_shape({step.extents.groups});
    outputs.add(*global);
  }
  outputs.require_apart_from_each_other();
  outputs.require_apart_from(values);
  if (global && step.is_global_scale_given) outputs.require_apart_from(*global);
  for (int32_t group = 0;
       global && !values.is_on_gpu() && global->has_memory() && group < step.extents.groups; ++group) {
    RAGGEDMM_REQUIRE(!step.has_bad_global_scale(group),
                     "global_scale holds %g, expected a positive number that is finite",
                     step.result.scales.of_group(group));
  }
  if (args.counts != nullptr) {
    Request sized{.problem = {.shape = {Split::kSlabs, step.extents.groups, step.extents.rows}},
                  .on_gpu = values.is_on_gpu()};
    const Argument counts = read_sizes(nullptr, args.counts, values, sized);
    counts.require_device_of(values);
    outputs.require_apart_from(counts);
    step.counts = sized.problem.sizes;
  }
  return step;
}

DequantizeStep dequantize_step(const raggedmm_quantize_args& args, CallMemory& memory) {
  const Conversion conversion(args);
  const Argument& values = conversion.values;
  RAGGEDMM_REQUIRE(args.counts == nullptr, "counts is given, expected none for dequantizing");
  values.require_distinct_elements();
  values.require_apart_from(conversion.codes.first());
  conversion.scales.for_each([&](const Argument& each) { values.require_apart_from(each); });
  return {conversion.extents, conversion.matrix(memory.arena), matrix_of(values), values.dtype()};
}

PrepareStep prepare_step(const raggedmm_tensor* data, const raggedmm_tensor* out, bool are_integers) {
  const Argument stored("data", data, 2, 3);
  const Argument prepared("out", out, 2, 3);
  stored.require_dtype({DType::kUInt8});
  require_on_a_device(stored);
  RAGGEDMM_REQUIRE(stored.extent(-1) % kPreparedRunBytes == 0,
                   "data has shape %s, expected a last dimension that is a multiple of %d",
                   stored.shape_text().data(), kPreparedRunBytes);
  prepared.require_dtype({DType::kUInt8});
  require_shape_like(prepared, stored, stored.extent(-1));
  prepared.require_distinct_elements();
  prepared.require_apart_from(stored);
  return {extents_of(stored), matrix_of(stored), matrix_of(prepared), are_integers};
}

SwizzleStep swizzle_step(const raggedmm_tensor* scale, const raggedmm_tensor* offs,
                         const raggedmm_tensor* out) {
  const Argument source("scale", scale, 2, offs == nullptr ? 3 : 2);
  const Argument result("out", out, 1, 1);
  require_bytes(source);
  result.require_device_of(source);
  result.require_apart_from(source);
  const Matrix matrix = matrix_of(source);
  const Extents extents = extents_of(source);
  SwizzleStep step{{static_cast<const uint8_t*>(matrix.data), matrix.row_stride, matrix.column_stride,
                    extents.rows, extents.columns},
                   extents.groups,
                   matrix.group_stride};
  if (offs != nullptr) {
    const Argument ends("offs", offs, 1, 1);
    ends.require_device_of(source);
    result.require_apart_from(ends);
    step.groups = ends.extent(0);
    require_group_count(step.groups);
    Request sized{.problem = {.shape = {Split::kRows, step.groups, extents.rows}},
                  .on_gpu = source.is_on_gpu()};
    read_sizes(offs, nullptr, source, sized);
    step.offsets = sized.problem.sizes;
  }
  step.out = swizzled_bytes_of(
      result, static_cast<double>(step.row_blocks()) * static_cast<double>(step.source.row_block_bytes()));
  return step;
}

size_t transformed_bytes(const raggedmm_transform_args& args) {
  return static_cast<size_t>(read_list(args, [](const Argument& /*each*/) {}).second);
}

TransformStep transform_step(const raggedmm_transform_args& args) {
  const Argument buffer("buffer", args.buffer, 1, 1);
  const Argument pointers("pointers", args.pointers, 1, 1);
  auto [step, bytes] = read_list(args, [&](const Argument& each) {
    each.require_device_of(buffer);
    buffer.require_apart_from(each);
    pointers.require_apart_from(each);
  });
  pointers.require_dtype({DType::kInt64});
  pointers.require_device_of(buffer);
  pointers.require_apart_from(buffer);
  pointers.require_dense_vector(args.count);
  step.buffer = swizzled_bytes_of(buffer, bytes);
  step.pointers = static_cast<uint8_t**>(pointers->data);
  return step;
}

}  // namespace raggedmm::quantized
