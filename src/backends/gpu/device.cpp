#include "backends/gpu/device.hpp"

#include <cstdio>
#include <cstdlib>
#include <string>
#include <utility>

#include "backends/gpu/cuda.hpp"
#include "backends/gpu/gpu.hpp"
#include "core/device_errors.hpp"
#include "core/failure.hpp"
#include "kernels/status_word.hpp"
#include "plan/target.hpp"

namespace raggedmm::gpu {
namespace {

constexpr int kMaxDevices = 256;
constinit std::array<Device, kMaxDevices> devices;

constexpr auto kVariantKernels = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array{&variant_kernel<kIndex>...};
}(std::make_index_sequence<kVariants.size()>());

// Two threads may both set it, which does no harm.
void allow_once(const Kernel& kernel, std::atomic<ContextId>& allowed_in, ContextId context) {
  if (allowed_in.load(std::memory_order_acquire) == context) return;
  check_cuda(
      cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes),
      "cudaFuncSetAttribute");
  allowed_in.store(context, std::memory_order_release);
}

constexpr std::array<std::pair<uint32_t, const char*>, 6> kCauses = {{
    {kBadGlobalScale, " global_scale was bad, expected a positive number that is finite."},
    {kBadOffsets, " offs decreased or left the tensor, expected ends that rise from 0 to its size."},
    {kBadCounts, " counts were negative or too large, expected sizes that fit in the tensor."},
    {kBadIds, " An id was outside expert_map, or mapped to neither an expert nor -1."},
    {kOverflow, " capacity was too small for the pairs, and tokens that lost one are NaN."},
    {kUnpaddedGroups, " Groups split an mxfp8 reduction, expected each to end at a multiple of 128."},
}};

}  // namespace

std::optional<plan::Target> target_of(int32_t device) {
  static constinit std::array<std::atomic<plan::Target>, kMaxDevices> targets{};
  static constinit std::array<std::atomic<bool>, kMaxDevices> is_known{};
  if (device < 0 || device >= kMaxDevices) return std::nullopt;
  if (!is_known[device]) {
    cudaDeviceProp properties{};
    if (cudaGetDeviceProperties(&properties, device) != cudaSuccess) return std::nullopt;
    const plan::Gpu gpu{device, properties.name, properties.major, properties.minor};
    const plan::Settings settings{std::getenv("RAGGEDMM_BACKEND"), std::getenv("RAGGEDMM_SM100")};
    targets[device] = {plan::backend_for(gpu, settings), properties.memoryBusWidth};
    static constinit std::atomic_flag has_told;
    if (const char* notice = plan::notice_for(gpu, settings); notice != nullptr && !has_told.test_and_set())
      std::fputs(notice, stderr);
    is_known[device] = true;
  }
  return targets[device].load();
}

Device& Device::get(int index) {
  if (index < 0 || index >= kMaxDevices) {
    fail(RAGGEDMM_UNSUPPORTED_DEVICE, "the device is cuda:%d, expected an index under %d", index,
         kMaxDevices);
  }
  Device& device = devices[index];
  if (!device.is_set_up_.load(std::memory_order_acquire)) device.set_up(index);
  return device;
}

void Device::set_up(int index) {
  const std::scoped_lock lock(mutex_);
  if (is_set_up_) return;
  target_of(index);  // which refuses an old GPU
  check_cuda(cudaDeviceGetAttribute(&sm_count_, cudaDevAttrMultiProcessorCount, index),
             "cudaDeviceGetAttribute");
  check_cuda(cudaDeviceGetAttribute(&major_version_, cudaDevAttrComputeCapabilityMajor, index),
             "cudaDeviceGetAttribute");
  is_set_up_.store(true, std::memory_order_release);
}

uint32_t* Device::error_word(ContextId context) {
  const std::scoped_lock lock(mutex_);
  if (context_of_error_word_ != context) {
    void* address = nullptr;
    check_cuda(cudaGetSymbolAddress(&address, status_word_symbol()), "cudaGetSymbolAddress");
    error_word_ = static_cast<uint32_t*>(address);
    context_of_error_word_ = context;
  }
  return error_word_;
}

Kernel Device::kernel(int variant, ContextId context) {
  const Kernel kernel = kVariantKernels[variant]();
  allow_once(kernel, context_of_kernel_[variant], context);
  return kernel;
}

void Device::allow_shared_memory(Large which, const Kernel& kernel, ContextId context) {
  allow_once(kernel, context_of_large_[static_cast<size_t>(which)], context);
}

uint32_t Device::take_errors(int index) {
  const DeviceGuard guard(index);
  uint32_t* word = error_word(guard.context());
  uint32_t errors = 0;
  check_cuda(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  check_cuda(cudaMemcpy(&errors, word, sizeof errors, cudaMemcpyDeviceToHost), "cudaMemcpy");
  if (errors != 0) {
    check_cuda(cudaMemset(word, 0, sizeof errors), "cudaMemset");
    check_cuda(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  }
  return errors;
}

void Device::check_errors() {
  uint32_t errors = 0;
  int last_failed = 0;
  for (int index = 0; index < kMaxDevices; ++index) {
    if (!devices[index].is_set_up_.load(std::memory_order_acquire)) continue;
    if (const uint32_t own = devices[index].take_errors(index); own != 0) {
      errors |= own;
      last_failed = index;
    }
  }
  if (errors == 0) return;
  std::string causes;
  for (const auto& [bit, cause] : kCauses) causes += (errors & bit) != 0 ? cause : "";
  const char* effect = (errors & (kBadIds | kOverflow)) != 0 ? "left out some pairs" : "wrote useless codes";
  if (errors == kUnpaddedGroups) effect = "may have mixed groups";
  fail(RAGGEDMM_BAD_DEVICE_DATA, "a kernel on cuda:%d %s.%s", last_failed,
       (errors & (kBadOffsets | kBadCounts)) != 0 ? "clamped bad group sizes" : effect, causes.c_str());
}

}  // namespace raggedmm::gpu
