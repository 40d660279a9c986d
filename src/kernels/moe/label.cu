// The routing of rows that come sorted.
#include "kernels/device/tile_finder.cuh"
#include "kernels/moe/pairs.cuh"

namespace raggedmm::moe {
namespace {

template <DType kDType>
__global__ void __launch_bounds__(kThreads)
    label(const __grid_constant__ isa::KernelParameter<LabelParams> params) {
  const LabelStep& step = params.step;
  constexpr TileShape kShape{.max_rows = kLabelledRows, .row_step = 1, .columns = 1, .band = 1};
  isa::wait_for_previous_kernel();
  isa::let_next_kernel_launch();
  device::TileFinder<Schedule<false>> finder(step.groups, kShape, params.error_word);
  Tile tile;
  for (int32_t number = isa::block_index() * kWarps + isa::thread_index() / isa::kWarpSize;
       finder.find(number, tile); number += isa::block_count() * kWarps) {
    for (int32_t row = tile.first_row + isa::lane_index(); row < tile.first_row + tile.rows;
         row += isa::kWarpSize)
      record(step.routing, row, row, tile.group, tile.is_blank != 0, weight_of<kDType>(step.weights, row, 0));
  }
  const int32_t first_blank = finder.last_segment_begin();
  if (isa::block_index() == 0 && isa::thread_index() == 0) *step.used_rows.count = first_blank;
}

}  // namespace

const void* label_kernel(DType dtype) {
  return device::kernel_for(dtype, [](auto type) { return &label<decltype(type)::value>; });
}

}  // namespace raggedmm::moe
