// Damages good calls at random. Each must get a status and a message; the sanitizers watch for the rest.
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <map>
#include <random>
#include <vector>

#include "call.hpp"

namespace raggedmm {
namespace {

constexpr int kCalls = 40'000;

// It knows the fields of one call. It leaves alone what no library could check: where a pointer to host
// memory leads, and how many tensors are there.
class Damage {
 public:
  explicit Damage(std::mt19937_64& random) : random_(random) {}

  template <class... Fields>
  void add(Fields&... fields) {
    (add_one(fields), ...);
  }

  void apply() {
    for (uint64_t left = 1 + random_() % 3; left > 0; --left) ways_[random_() % ways_.size()]();
  }

 private:
  template <std::integral Integer>
  void add_one(Integer& field) {
    ways_.emplace_back([this, &field] {
      constexpr std::array<int64_t, 9> kNearZero = {0, 1, 2, 3, 7, -1, 9, 100, INT64_MIN};
      const uint64_t power = uint64_t{1} << random_() % (8 * sizeof field);
      field = static_cast<Integer>(random_() % 2 == 0 ? kNearZero[random_() % kNearZero.size()]
                                                      : power - random_() % 2 * (1 + random_() % 2 * 1024));
    });
  }

  void add_one(float& field) {
    ways_.emplace_back(
        [this, &field] { field = random_() % 2 == 0 ? -1 : std::numeric_limits<float>::quiet_NaN(); });
  }

  template <class Struct>
  void add_one(Struct*& pointer) {
    ways_.emplace_back([&pointer] { pointer = nullptr; });
  }

  void add_one(Tensor& tensor) {
    add(tensor.dtype, tensor.device, tensor.rank, tensor.data);
    for (int i = 0; i < RAGGEDMM_MAX_RANK; ++i) add(tensor.shape[i], tensor.strides[i]);
    ways_.emplace_back([this, &tensor] { tensor.memory = random_() % 2 == 0 ? 0 : 99; });
    ways_.emplace_back(
        [this, &tensor] { tensor.data = address(random_() % 2 == 0 ? 3 : UINTPTR_MAX - 255); });
  }

  void add_one(Tuning& tuning) {
    add(tuning.struct_size, tuning.max_sms, tuning.schedule, tuning.band, tuning.l2_promotion_a,
        tuning.l2_promotion_b, tuning.eviction_a, tuning.eviction_b, tuning.eviction_out);
    ways_.emplace_back([this, &tuning] {
      tuning.variant = random_() % 2 == 0 ? "" : raggedmm_variant_name(static_cast<int32_t>(random_() % 64));
    });
  }

  void add_one(Quantization& scales) {
    add(scales.struct_size, scales.format, scales.is_prepared, scales.scale, scales.global_scale);
  }

  std::mt19937_64& random_;
  std::vector<std::function<void()>> ways_;
};

// A size that is either ordinary or near a limit. Unlike damage, it keeps the tensors of a call in agreement.
int64_t any_size(std::mt19937_64& random) {
  constexpr std::array<int64_t, 8> kSizes = {0, 1, 8, 256, 256, 4096, 1 << 18, (int64_t{1} << 31) - 1024};
  return kSizes[random() % kSizes.size()];
}

void fuzz(const std::function<raggedmm_status(std::mt19937_64&, Damage&, raggedmm_plan&)>& plan_a_call) {
  std::mt19937_64 random(2024);  // NOLINT(bugprone-random-generator-seed): a failure must repeat
  std::map<raggedmm_status, int> counts;
  for (int call = 0; call < kCalls; ++call) {
    Damage damage(random);
    raggedmm_plan plan{.struct_size = sizeof plan};
    const raggedmm_status status = plan_a_call(random, damage, plan);
    ++counts[status];
    if (status == RAGGEDMM_OK) continue;
    ASSERT_EQ(status, RAGGEDMM_INVALID_ARGUMENT) << call << ": " << raggedmm_last_error();
    ASSERT_NE(std::strstr(raggedmm_last_error(), "expected"), nullptr)
        << call << ": " << raggedmm_last_error();
  }
  // Otherwise the calls were hardly damaged, or were never good.
  EXPECT_GT(counts[RAGGEDMM_INVALID_ARGUMENT], kCalls / 4);
  EXPECT_GT(counts[RAGGEDMM_OK], kCalls / 100);
}

TEST(Fuzz, Products) {
  fuzz([](std::mt19937_64& random, Damage& damage, raggedmm_plan& plan) {
    const auto form = random() % 2 == 0 ? &Call::forward : &Call::weight_gradient;
    Call call = form(any_size(random) % 5000, any_size(random), any_size(random) % 5000, any_size(random));
    Tensor bias = gpu_tensor(5, {call.offs.shape[0], call.out.shape[call.out.rank - 1]});
    GroupedMmArgs args = call.args();
    args.bias = &bias;
    damage.add(call.a, call.b, call.out, call.offs, bias, call.tuning, args.struct_size, args.mat_a,
               args.mat_b, args.out, args.offs, args.bias, args.tuning, args.accumulate, plan.struct_size);
    damage.apply();
    return raggedmm_grouped_mm_plan(&args, &plan);
  });
}

TEST(Fuzz, QuantizedProducts) {
  fuzz([](std::mt19937_64& random, Damage& damage, raggedmm_plan& plan) {
    constexpr std::array kFormats = {RAGGEDMM_FP8_128X128, RAGGEDMM_MXFP8, RAGGEDMM_MXFP4};
    QuantizedCall call(any_size(random), kFormats[random() % kFormats.size()]);
    damage.add(call.a, call.b, call.out, call.scale_a, call.scale_b, call.of_a, call.of_b, call.tuning,
               call.all.scales_a, call.all.scales_b);
    damage.apply();
    return raggedmm_grouped_mm_plan(&call.all, &plan);
  });
}

TEST(Fuzz, Lists) {
  fuzz([](std::mt19937_64& random, Damage& damage, raggedmm_plan& plan) {
    std::array<std::array<Tensor, 2>, 3> tensors{};
    for (uintptr_t i = 0; i < 2; ++i) {
      const int64_t rows = any_size(random);
      const int64_t depth = any_size(random);
      tensors[0][i] = gpu_tensor(1 + i, {rows, depth});
      tensors[1][i] = gpu_tensor(3 + i, {depth, 64});
      tensors[2][i] = gpu_tensor(5 + i, {rows, 64});
      damage.add(tensors[0][i], tensors[1][i], tensors[2][i]);
    }
    raggedmm_grouped_mm_list_args args{sizeof args, 2, tensors[0].data(), tensors[1].data(),
                                       tensors[2].data()};
    damage.add(args.struct_size, args.mats_a, args.mats_b, args.outs, args.accumulate);
    damage.apply();
    return raggedmm_grouped_mm_list_plan(&args, &plan);
  });
}

TEST(Fuzz, Layers) {
  fuzz([](std::mt19937_64& random, Damage& damage, raggedmm_plan& plan) {
    LayerCall call(any_size(random), any_size(random) % 9, any_size(random) % 5000, any_size(random) % 5000,
                   any_size(random) % 5000);
    LayerArgs& args = call.args;
    damage.add(call.x, call.out, call.ids, call.weights, call.gate_up, call.down, call.pre, call.grad_x,
               call.grad_weights, call.grad_gate_up, call.grad_down, call.tuning);
    damage.add(args.struct_size, args.x, args.out, args.topk_ids, args.router_weights, args.experts,
               args.preactivations, args.activation, args.gate_up_order, args.alpha, args.limit,
               args.weight_on_input, args.fuse_gather, args.fuse_activation, args.activation_format);
    damage.add(call.experts.struct_size, call.experts.gate_up, call.experts.down, call.gradients.struct_size,
               call.gradients.out, call.gradients.x, call.gradients.experts, call.grad_experts.down);
    damage.apply();
    return raggedmm_layer_plan(&args, random() % 2 == 0 ? &call.gradients : nullptr, &plan);
  });
}

TEST(Fuzz, Blocks) {
  fuzz([](std::mt19937_64& random, Damage& damage, raggedmm_plan& plan) {
    BlockCall call(any_size(random), 1 + any_size(random) % 4, any_size(random) % 5000,
                   any_size(random) % 5000, any_size(random) % 5000);
    Tensor map = gpu_tensor(16, {call.router.shape[0]}, RAGGEDMM_INT32);
    LayerArgs& args = call.args;
    args.expert_map = &map;
    args.addend = &call.grad_x;
    damage.add(call.x, call.out, call.ids, call.router, call.shared_gate_up, call.shared_down,
               call.shared_gate, call.grad_x, map);
    damage.add(args.route, args.shared, args.shared_gate, args.expert_map, args.capacity, args.slab_rows,
               call.shared.down);
    RouteArgs& route = call.route;
    damage.add(route.struct_size, route.router, route.top_k, route.score, route.groups, route.top_groups,
               route.group_rank, route.logits_dtype);
    damage.apply();
    return raggedmm_layer_plan(&args, nullptr, &plan);
  });
}

TEST(Fuzz, Quantizing) {
  fuzz([](std::mt19937_64& random, Damage& damage, raggedmm_plan& plan) {
    const int64_t groups = any_size(random) % 5000;
    const int64_t rows = any_size(random);
    Tensor values = gpu_tensor(1, {groups, rows, 64});
    Tensor data = gpu_tensor(2, {groups, rows, 32}, RAGGEDMM_UINT8);
    Tensor scale = gpu_tensor(3, {groups, rows, 4}, RAGGEDMM_FLOAT8_E4M3);
    Tensor global = gpu_tensor(4, {groups}, RAGGEDMM_FLOAT32);
    Quantization scales{sizeof scales, RAGGEDMM_NVFP4, 0, &scale, &global};
    raggedmm_quantize_args args{sizeof args, &values, &data, &scales};
    damage.add(values, data, scale, global, scales, args.struct_size, args.values, args.data, args.scales);
    damage.apply();
    return raggedmm_quantize_plan(&args, &plan);
  });
}

}  // namespace
}  // namespace raggedmm
