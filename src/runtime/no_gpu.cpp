#include "core/failure.hpp"
#include "runtime/gpu.hpp"

namespace raggedmm::runtime {

namespace {

[[noreturn]] void refuse(int32_t device) {
  fail(RAGGEDMM_UNSUPPORTED_DEVICE,
       "the tensors are on cuda:%d, expected the CPU: this raggedmm was built without nvcc, and has no GPU "
       "kernels",
       device);
}

}  // namespace

std::span<const Variant> built_variants() { return {}; }

std::optional<Target> target_of(int32_t /*device*/) { return std::nullopt; }

void enqueue_grouped_mm(const Request& request, const Choice& /*choice*/, void* /*workspace*/,
                        void* /*stream*/) {
  refuse(request.device);
}

void enqueue_value(std::span<const std::byte> /*value*/, void* /*destination*/, const Stream& stream) {
  refuse(stream.device);
}

void enqueue(const SortStep& /*step*/, const Stream& stream) { refuse(stream.device); }
void enqueue(const LabelStep& /*step*/, const Stream& stream) { refuse(stream.device); }
void enqueue(const GatherStep& /*step*/, const Stream& stream) { refuse(stream.device); }
void enqueue(const CombineStep& /*step*/, const Stream& stream) { refuse(stream.device); }
void enqueue(const DotStep& /*step*/, const Stream& stream) { refuse(stream.device); }
void enqueue(const ActivationStep& /*step*/, const Stream& stream) { refuse(stream.device); }
void enqueue(const QuantizeStep& /*step*/, const Stream& stream) { refuse(stream.device); }
void enqueue(const DequantizeStep& /*step*/, const Stream& stream) { refuse(stream.device); }
void enqueue(const PrepareStep& /*step*/, const Stream& stream) { refuse(stream.device); }
void enqueue(const SwizzleStep& /*step*/, const Stream& stream) { refuse(stream.device); }
void enqueue(const TransformStep& /*step*/, const Stream& stream) { refuse(stream.device); }

void check_device_errors() {}

}  // namespace raggedmm::runtime
