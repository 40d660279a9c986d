// The epilogue of the product that gives the activations' gradient. That gradient is never stored: as each
// chunk of it passes through shared memory, it meets the saved pre-activations and becomes their gradient.
//
// Those come from global memory, which takes longer than a block of MMAs. So each thread copies its own
// quads to a place of its own in shared memory, kFetchedChunks ahead, and needs no barrier to read them.
#pragma once

#include <cstdint>

#include "device/activation.cuh"
#include "isa/thread_copies.cuh"
#include "sm90/epilogue.cuh"
#include "sm90/held_strip.cuh"

namespace raggedmm::sm90 {

template <class Config>
class GradientEpilogue {
 public:
  static constexpr int kRowStep = Config::kNarrowRowStep;

  RAGGEDMM_DEVICE GradientEpilogue(const FusedParams& params, Staging<Config>& staging)
      : step_(params.step), staging_(staging) {}

  template <int kCount>
  RAGGEDMM_DEVICE void accept(const Tile& /*tile*/, const Strip& strip, const float (&sums)[kCount],
                              const Bias<Config>& /*bias*/) {
    held_.hold(strip, sums, Bias<Config>());
    fetches_ahead_ = 0;
  }

  RAGGEDMM_DEVICE void advance(bool to_the_end) {
#pragma unroll 1
    while (fetches_ahead_ < kFetchedChunks) {
#pragma unroll 1
      for (int line = 0; line < kChunkRows; line += kPassRows) fetch(fetches_ahead_ * kChunkRows + line);
      ++fetches_ahead_;
      if (!to_the_end) return;
    }
    held_.release(
        to_the_end, [&] { return staging_.next(); },
        [&](const uint8_t* buffer) {
          staging_.sync();
#pragma unroll 1
          for (int line = 0; line < kChunkRows; line += kPassRows) differentiate(buffer, line);
        });
    // The last fetches were past the strip. They must not land on the next one's.
    if (to_the_end) isa::wait_for_thread_copies<0>();
  }

 private:
  using Quad = device::Quad<Config::kDType>;
  using Fetched = Config::Fetched;
  static constexpr int kChunkRows = HeldStrip<Config>::kChunkRows;
  static constexpr int kPassRows = isa::kWarpgroupSize / device::kQuadsInPartialSum;
  static constexpr int kFetchedChunks = Config::kFetchedPasses * kPassRows / kChunkRows;
  static_assert(kStripColumns == kFeaturesInPartialSum);

  // This thread's quad in the pass that starts `first_line` rows into what is held.
  struct Place {
    uint32_t row, feature;
    bool is_inside;
    Fetched& fetched;
  };

  [[nodiscard]] RAGGEDMM_DEVICE Place place_of(int first_line) const {
    const Strip& rest = held_.rest();
    const int line = first_line + static_cast<int>(thread_in_warpgroup() / device::kQuadsInPartialSum);
    const uint32_t feature = rest.column + thread_in_warpgroup() % device::kQuadsInPartialSum * device::kQuad;
    const uint32_t pass = static_cast<uint32_t>(rest.row + first_line) / kPassRows;
    return {static_cast<uint32_t>(rest.row + line), feature,
            line < rest.rows && feature < static_cast<uint32_t>(step_.features),
            isa::shared_storage<typename Config::Shared>().extra.passes[pass % Config::kFetchedPasses]};
  }

  // Where a place's two quads lie in memory.
  struct Pointers {
    Quad *first, *second;
  };

  static RAGGEDMM_DEVICE Pointers pointers_to(const Halves& halves, const Place& place) {
    if (!halves.are_interleaved())
      return {quad_in<Quad>(halves.gate, place.row, place.feature),
              quad_in<Quad>(halves.up, place.row, place.feature)};
    Quad* first = quad_in<Quad>(halves.gate, place.row, 2 * place.feature);
    return {first, first + 1};
  }

  RAGGEDMM_DEVICE void fetch(int first_line) const {
    const Place place = place_of(first_line);
    const Pointers pre = pointers_to(step_.pre, place);
    const int thread = isa::thread_index();
    isa::copy_or_zero<sizeof(Quad)>(isa::shared_address(&place.fetched.first[thread]), pre.first,
                                    place.is_inside);
    isa::copy_or_zero<sizeof(Quad)>(isa::shared_address(&place.fetched.second[thread]), pre.second,
                                    place.is_inside && step_.activation.is_gated());
    isa::copy_or_zero<sizeof(float)>(isa::shared_address(&place.fetched.row_weight[thread]),
                                     step_.row_weights + place.row,
                                     place.is_inside && step_.row_weights != nullptr);
    isa::commit_thread_copies();
  }

  RAGGEDMM_DEVICE void differentiate(const uint8_t* buffer, int first_line) const {
    const Place place = place_of(first_line);
    const int thread = isa::thread_index();
    const uint32_t quad = thread_in_warpgroup() % device::kQuadsInPartialSum;
    const uint32_t line = first_line + thread_in_warpgroup() / device::kQuadsInPartialSum;
    const Quad grad = *reinterpret_cast<const Quad*>(buffer + swizzled(line, quad * sizeof(Quad)));
    isa::wait_for_thread_copies<Config::kFetchedPasses - 1>();
    device::QuadPair<Config::kDType> pre{reinterpret_cast<const Quad&>(place.fetched.first[thread]),
                                         reinterpret_cast<const Quad&>(place.fetched.second[thread])};
    const float row_weight = step_.row_weights != nullptr ? place.fetched.row_weight[thread] : 1;
    if (step_.pre.are_interleaved()) pre = pre.separated();
    auto result =
        device::differentiate_quad(step_.activation, pre, place.is_inside ? grad : Quad{}, row_weight);
    fetch(first_line + kFetchedChunks * kChunkRows);

    if (!place.is_inside) return;
    if (step_.activations.data != nullptr)
      *quad_in<Quad>(step_.activations, place.row, place.feature) = result.activations;
    if (step_.partial_sums != nullptr && quad == 0) {
      step_.partial_sums[uint64_t{place.row} * step_.partial_sums_in_row() + place.feature / kStripColumns] =
          result.partial_sum;
    }
    if (step_.grad_pre.gate.data == nullptr) return;
    if (step_.pre.are_interleaved()) result.grad_pre = result.grad_pre.interleaved();
    const Pointers grad_pre = pointers_to(step_.grad_pre, place);
    *grad_pre.first = result.grad_pre.gate;
    if (step_.activation.is_gated()) *grad_pre.second = result.grad_pre.up;
  }

  const ActivationStep& step_;
  Staging<Config>& staging_;
  HeldStrip<Config> held_;
  int fetches_ahead_ = kFetchedChunks;
};

}  // namespace raggedmm::sm90
