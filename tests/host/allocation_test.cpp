// A warm C call allocates nothing. This program holds the library's whole host path, with the few functions
// that reach the GPU replaced by the ones below.
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "backends/gpu/cuda.hpp"
#include "backends/gpu/device.hpp"
#include "backends/gpu/gpu.hpp"
#include "backends/gpu/launcher.hpp"
#include "call.hpp"
#include "kernels/moe/kernels.hpp"
#include "kernels/quantize/kernels.hpp"
#include "kernels/write_bytes.hpp"

namespace {
std::atomic<int> allocations = 0;
int launches = 0;
}  // namespace

// Everything that allocates, operator new included, comes through these.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
extern "C" {
void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);
[[gnu::visibility("default")]] void* malloc(size_t bytes) noexcept {
  return ++allocations, __libc_malloc(bytes);
}
[[gnu::visibility("default")]] void* calloc(size_t count, size_t bytes) noexcept {
  return ++allocations, __libc_calloc(count, bytes);
}
[[gnu::visibility("default")]] void* realloc(void* old, size_t bytes) noexcept {
  return ++allocations, __libc_realloc(old, bytes);
}
[[gnu::visibility("default")]] void* aligned_alloc(size_t step, size_t bytes) noexcept {
  return ++allocations, __libc_memalign(step, bytes);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)

namespace raggedmm {

template <int kCapacity>
const void* portable::write_bytes_kernel() {
  return address(kCapacity);
}
template const void* portable::write_bytes_kernel<portable::kTinyCapacity>();
template const void* portable::write_bytes_kernel<portable::kSmallCapacity>();
template const void* portable::write_bytes_kernel<portable::kMediumCapacity>();
template const void* portable::write_bytes_kernel<portable::kLargeCapacity>();

const void* moe::route_kernel() { return nullptr; }
const void* moe::router_kernel() { return nullptr; }
const void* moe::route_gradient_kernel() { return nullptr; }
const void* moe::clear_counts_kernel() { return nullptr; }
const void* moe::gather_codes_kernel() { return nullptr; }
const void* moe::activation_codes_kernel() { return nullptr; }
const void* moe::count_kernel() { return nullptr; }
const void* moe::sort_kernel(DType /*dtype*/) { return nullptr; }
const void* moe::label_kernel(DType /*dtype*/) { return nullptr; }
const void* moe::gather_kernel(DType /*dtype*/) { return nullptr; }
const void* moe::combine_kernel(DType /*dtype*/, bool /*is_short*/) { return nullptr; }
const void* moe::dot_kernel(DType /*dtype*/) { return nullptr; }
const void* moe::activation_kernel(DType /*dtype*/) { return nullptr; }
const void* moe::copy_kernel(DType /*dtype*/) { return nullptr; }

const void* quantized::integers_kernel(DType /*dtype*/) { return nullptr; }
const void* quantized::partial_maxima_kernel(DType /*dtype*/) { return nullptr; }
const void* quantized::tensor_scale_kernel() { return nullptr; }
const void* quantized::quantize_kernel(DType /*dtype*/, Format /*format*/) { return nullptr; }
const void* quantized::dequantize_kernel(DType /*dtype*/) { return nullptr; }
const void* quantized::prepare_kernel() { return nullptr; }
const void* quantized::block_rows_kernel() { return nullptr; }
const void* quantized::cast_kernel(bool /*is_mx*/) { return nullptr; }
const void* quantized::gradient_cast_kernel() { return nullptr; }
const void* quantized::swizzle_kernel() { return nullptr; }
template <int kCapacity>
const void* quantized::transform_kernel() {
  return address(kCapacity);
}
template const void* quantized::transform_kernel<quantized::kShortList>();
template const void* quantized::transform_kernel<quantized::kLongList>();

namespace gpu {

std::optional<plan::Target> target_of(int32_t /*device*/) { return plan::Target{}; }
DeviceGuard::DeviceGuard(int /*device*/) {}
DeviceGuard::~DeviceGuard() { switched_ = previous_ != nullptr; }
TensorMap encode_tensor_map(const TensorMapSpec& spec) { return require_encodable(spec), TensorMap{}; }
void Launcher::launch(const Kernel& /*kernel*/, int /*blocks*/, void* /*params*/) const {
  if (stream_.handle == nullptr) ++launches;  // every call here is on the default stream
}
Device& Device::get(int /*index*/) {
  static Device device;
  return device;
}
uint32_t* Device::error_word(ContextId /*context*/) { return error_word_; }
Kernel Device::kernel(int /*variant*/, ContextId /*context*/) {
  return {.threads = sm_count_};
}  // NOLINT(readability-make-member-function-const)
// NOLINTNEXTLINE(readability-convert-member-functions-to-static)
void Device::allow_shared_memory(Large /*which*/, const Kernel& /*kernel*/, ContextId /*context*/) {}
void Device::check_errors() {}

}  // namespace gpu

namespace {

struct Counts {
  int allocations, launches;
  bool operator==(const Counts&) const = default;
};

template <class Function>
Counts when_warm(const Function& function) {
  function();
  const Counts before{allocations, launches};
  function();
  return {allocations - before.allocations, launches - before.launches};
}

std::vector<Tensor> list_of(uintptr_t first_number, int count, int64_t rows, int64_t columns) {
  std::vector<Tensor> list;
  list.reserve(count);
  for (int i = 0; i < count; ++i) list.push_back(gpu_tensor(first_number + i * 37 % count, {rows, columns}));
  return list;
}

void run(GroupedMmArgs args) {
  args.workspace = address(4096);
  args.workspace_bytes = plan_grouped_mm(args).workspace_bytes;
  grouped_mm(args);
}

TEST(Allocations, AreCounted) {
  EXPECT_GT(when_warm([] { EXPECT_EQ(list_of(1, 100, 8, 8).size(), 100); }).allocations, 0);
}

TEST(Allocations, NoneForSwizzlesEvenInAThreadsFirstCall) {
  std::vector<Tensor> scales = list_of(10, 800, 130, 5);
  for (Tensor& each : scales) each.dtype = RAGGEDMM_UINT8;
  const Tensor pointers = gpu_tensor(1, {800}, RAGGEDMM_INT64);
  const Tensor buffer = gpu_tensor(2, {int64_t{800} * 2048}, RAGGEDMM_UINT8);
  const Tensor offs = gpu_tensor(3, {3}, RAGGEDMM_INT32);
  const Tensor out = gpu_tensor(4, {4096}, RAGGEDMM_UINT8);
  std::thread([&] {
    const Counts before{allocations, launches};
    const TransformArgs args{0, RAGGEDMM_NVFP4_SCALES, 800, scales.data(), &pointers, &buffer};
    const size_t bytes = transformed_bytes(args);
    transform_and_load_data_ptrs_on_device(args);
    swizzle_scales(scales[0], &offs, out);
    EXPECT_EQ((Counts{allocations - before.allocations, launches - before.launches}), (Counts{0, 2}));
    EXPECT_EQ(bytes, buffer.shape[0]);
  }).join();
}

TEST(Allocations, NoneForStackedTensors) {
  const Call decode = Call::forward(8, 16, 256, 256);
  const Call train = Call::weight_gradient(8, 65536, 2048, 2048);
  EXPECT_EQ(when_warm([&] { run(decode.args()); }), (Counts{0, 1}));
  EXPECT_EQ(when_warm([&] { run(train.args()); }), (Counts{0, 2}));
}

TEST(Allocations, NoneForLists) {
  constexpr int kCount = 640;
  const auto lefts = list_of(1000, kCount, 64, 64);
  const auto rights = list_of(2000, kCount, 64, 64);
  const auto outs = list_of(3000, kCount, 64, 64);
  std::vector<int64_t> ends(kCount, 5);
  Call forward = Call::forward(kCount, 100, 64, 64);
  forward.offs = dense_tensor(ends.data(), RAGGEDMM_INT64, {kCount}, RAGGEDMM_BY_VALUE);
  GroupedMmArgs weights = forward.args();
  weights.mat_b = rights.data();
  weights.mat_b_count = kCount;
  EXPECT_EQ(when_warm([&] { run(weights); }), (Counts{0, 2}));

  const Call backward = Call::weight_gradient(kCount, 100, 64, 64);
  GroupedMmArgs gradients = backward.args();
  gradients.out = outs.data();
  gradients.out_count = kCount;
  EXPECT_EQ(when_warm([&] { run(gradients); }), (Counts{0, 2}));

  GroupedMmListArgs problems{.count = kCount,
                             .mats_a = lefts.data(),
                             .mats_b = rights.data(),
                             .outs = outs.data(),
                             .workspace = address(4096)};
  problems.workspace_bytes = plan_grouped_mm_list(problems).workspace_bytes;
  EXPECT_EQ(when_warm([&] { grouped_mm_list(problems); }), (Counts{0, 3}));
}

TEST(Allocations, NoneForTheLayerWhoseSortClearsTheTileCounters) {
  LayerCall single(1, 8, 256, 7168, 2048);
  single.args.preactivations = nullptr;
  const LayerCall decode(16, 8, 256, 7168, 2048);
  const LayerCall train(8192, 8, 128, 2048, 768);
  EXPECT_EQ(when_warm([&] { moe_experts(single.args); }), (Counts{0, 3}));
  EXPECT_EQ(when_warm([&] { moe_experts(decode.args); }), (Counts{0, 4}));
  EXPECT_EQ(when_warm([&] { moe_experts(train.args); }), (Counts{0, 5}));
  EXPECT_EQ(when_warm([&] { layer_backward(train.args, train.gradients); }), (Counts{0, 10}));
}

TEST(Allocations, NoneForAStepInFp8) {
  LayerCall call(8192, 8, 128, 2048, 768);
  Tensor codes[] = {gpu_tensor(20, {128, 1536, 2048}, RAGGEDMM_FLOAT8_E4M3),
                    gpu_tensor(21, {128, 2048, 768}, RAGGEDMM_FLOAT8_E4M3)};
  const Tensor transposed = gpu_tensor(22, {128, 2048, 1536}, RAGGEDMM_FLOAT8_E4M3);
  const Tensor scales[] = {gpu_tensor(23, {128, 12, 16}, RAGGEDMM_FLOAT32),
                           gpu_tensor(24, {128, 16, 6}, RAGGEDMM_FLOAT32)};
  const CastArgs cast{0, &call.gate_up, 0, &codes[0], &transposed, &scales[0]};
  EXPECT_EQ(when_warm([&] { cast_weights(cast); }), (Counts{0, 1}));

  const Quantization squares[] = {{sizeof(Quantization), RAGGEDMM_FP8_128X128, 0, &scales[0]},
                                  {sizeof(Quantization), RAGGEDMM_FP8_128X128, 0, &scales[1]}};
  call.experts.gate_up = &codes[0];
  call.experts.down = &codes[1];
  call.experts.gate_up_scales = &squares[0];
  call.experts.down_scales = &squares[1];
  call.args.recipe = RAGGEDMM_BLOCK_FP8;
  EXPECT_EQ(when_warm([&] { moe_experts(call.args); }), (Counts{0, 6}));
  for (Tensor& each : codes) {
    each.strides[1] = 1;
    each.strides[2] = each.shape[1];
  }
  EXPECT_EQ(when_warm([&] { layer_backward(call.args, call.gradients); }), (Counts{0, 13}));
}

TEST(Allocations, NoneForTheBlockWhoseSharedExpertTakesNoLaunch) {
  for (const int64_t tokens : {1, 16}) {
    const BlockCall call(tokens, 8, 256, 7168, 256);
    EXPECT_EQ(when_warm([&] { moe_block(call.args); }), (Counts{0, tokens == 1 ? 4 : 5}));
  }
}

TEST(Allocations, NoneForValuesWhichTakeAsFewLaunchesAsFit) {
  const std::vector<std::byte> bytes(100'000);
  for (const auto& each : {std::pair(0, 0), {1, 1}, {32736, 1}, {32737, 2}, {100'000, 4}}) {
    const Tensor out = gpu_tensor(1, {each.first}, RAGGEDMM_UINT8);
    EXPECT_EQ(when_warm([&] { load_value_on_device(std::span(bytes).first(each.first), out); }),
              (Counts{0, each.second}));
  }
  const std::vector<const void*> pointers(64);
  const Tensor out = gpu_tensor(1, {64}, RAGGEDMM_INT64);
  EXPECT_EQ(when_warm([&] { load_data_ptrs_on_device(pointers, out); }), (Counts{0, 1}));
}

}  // namespace
}  // namespace raggedmm
