// A chain of steps and products on one back end, with its buffers cut from the caller's workspace.
//
// A call walks its chain twice. The first walk runs nothing: it adds up the workspace and finds whatever
// would be refused, so that a refused call writes nothing.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/request.hpp"
#include "core/steps.hpp"
#include "core/tensor_lists.hpp"
#include "cpu/steps.hpp"
#include "runtime/gpu.hpp"

namespace raggedmm::layer {

// What the first walk found.
struct ChainPlan {
  size_t workspace_bytes = 0;
  const char* first_variant = nullptr;
  // Weights that TMA cannot read, with the index of the first such matrix.
  struct Unreadable {
    const Stack* weights = nullptr;
    int32_t index = 0;
    bool is_quantized = false;
  };
  Unreadable first_projection, second_projection;
};

class Chain {
 public:
  // For the first walk, and for the second.
  Chain(bool on_gpu, const runtime::Stream& stream) : on_gpu_(on_gpu), stream_(stream) {}
  Chain(bool on_gpu, const runtime::Stream& stream, void* workspace);

  [[nodiscard]] const ChainPlan& plan() const { return plan_; }

  // Null for none.
  template <class Element>
  Element* new_array(int64_t count) {
    return static_cast<Element*>(allocate(static_cast<double>(count) * sizeof(Element)));
  }
  // With rows that TMA can read, and `parts` of them a group stride apart.
  Matrix new_matrix(int64_t rows, int64_t columns, DType dtype, int32_t parts = 1);

  // Gives the step its scratch space, and its counters to the products that follow.
  void sort(SortStep step);

  QuantizedMatrix new_quantized(int32_t rows, int32_t columns, Format format);

  // Gives the step its scratch space.
  void quantize(QuantizeStep step);

  template <class Step>
  void run(const Step& step) const {
    if (!runs_) return;
    if (on_gpu_) {
      runtime::enqueue(step, stream_);
    } else {
      cpu::run(step);
    }
  }

  // `weights` is what its `right` was taken from, if that is one of the caller's.
  void multiply(Request request, const Stack* weights = nullptr, bool is_second_projection = false);

  // Group sizes that were passed by value, where the back end can read them.
  GroupSizes on_device(GroupSizes sizes, int32_t groups);

 private:
  void* allocate(double bytes);

  bool on_gpu_;
  bool runs_ = false;
  runtime::Stream stream_;
  uintptr_t next_address_ = RAGGEDMM_WORKSPACE_ALIGNMENT;
  int32_t* tile_counters_ = nullptr;
  int tile_counters_left_ = 0;
  ChainPlan plan_;
};

template <class Walk>
ChainPlan plan_chain(bool on_gpu, const runtime::Stream& stream, const Walk& walk) {
  Chain chain(on_gpu, stream);
  walk(chain);
  return chain.plan();
}

void require_runnable(const ChainPlan& plan, const Workspace& workspace);

template <class Walk>
void run_chain(bool on_gpu, const runtime::Stream& stream, const Workspace& workspace, const Walk& walk) {
  require_runnable(plan_chain(on_gpu, stream, walk), workspace);
  Chain chain(on_gpu, stream, workspace.data());
  walk(chain);
}

raggedmm_plan public_plan(const ChainPlan& plan);

}  // namespace raggedmm::layer
