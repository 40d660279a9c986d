#include "validate/experts.hpp"

#include <cinttypes>
#include <cmath>
#include <limits>

#include "validate/sized_structs.hpp"

namespace raggedmm {
namespace {

using enum ExpertsRole;

bool are_parameters(ExpertsRole role) { return role == kParameters || role == kShared; }

struct Names {
  const char *weights, *bias, *adapter, *a, *b;
};

#define RAGGEDMM_NAMES(before, name, after)                                                               \
  Names {                                                                                                 \
    before name after, before name "_bias" after, before name "_lora" after, before name "_lora.a" after, \
        before name "_lora.b" after                                                                       \
  }
#define RAGGEDMM_ALL_NAMES(before, after)                                          \
  std::array {                                                                     \
    RAGGEDMM_NAMES(before, "gate_up", after), RAGGEDMM_NAMES(before, "up", after), \
        RAGGEDMM_NAMES(before, "down", after)                                      \
  }
// By role.
constexpr std::array kNames = {RAGGEDMM_ALL_NAMES("", ""), RAGGEDMM_ALL_NAMES("", "'s gradient"),
                               RAGGEDMM_ALL_NAMES("grad_buffers.", ""), RAGGEDMM_ALL_NAMES("shared ", "")};
constexpr std::array kStructNames = {"experts", "the experts' gradients", "grad_buffers", "shared"};

constexpr std::array<ScaleNames, 3> kScaleNames = {
    {{"gate_up_scales", "gate_up's scale", "gate_up's global_scale", "gate_up's zero_point"},
     {"up_scales", "up's scale", "up's global_scale", "up's zero_point"},
     {"down_scales", "down's scale", "down's global_scale", "down's zero_point"}}};

// One projection's fields of a raggedmm_experts.
struct Fields {
  const raggedmm_tensor* weights;
  int64_t count;
  const raggedmm_tensor* bias;
  const raggedmm_scales* scales;
  const raggedmm_lora* adapter;
};

void read_adapter(const raggedmm_lora* given, const Names& names, ExpertsRole role, Adapter& adapter) {
  const raggedmm_lora lora = read_struct(names.adapter, given);
  if (lora.a != nullptr || are_parameters(role)) adapter.a.emplace(names.a, lora.a, 0, 3);
  if (lora.b != nullptr || are_parameters(role)) adapter.b.emplace(names.b, lora.b, 0, 3);
  if (!are_parameters(role)) return;
  RAGGEDMM_REQUIRE(adapter.rank() >= 1 && adapter.rank() <= RAGGEDMM_MAX_LORA_RANK,
                   "%s has a rank of %d, expected 1 to %d", names.a, adapter.rank(), RAGGEDMM_MAX_LORA_RANK);
  RAGGEDMM_REQUIRE(std::abs(lora.scale) <= std::numeric_limits<float>::max(),
                   "%s.scale is %g, expected a finite number", names.adapter, lora.scale);
  adapter.scale = static_cast<float>(lora.scale);
}

void read_projection(const Fields& fields, size_t index, ExpertsRole role, bool is_turned,
                     Projection& projection) {
  const Names& names = kNames[static_cast<size_t>(role)][index];
  RAGGEDMM_REQUIRE(role != kBuffers || (fields.bias == nullptr && fields.adapter == nullptr),
                   "%s is given, expected buffers for the weights alone",
                   fields.bias != nullptr ? names.bias : names.adapter);
  if (fields.bias != nullptr) projection.bias.emplace(names.bias, fields.bias, 2, 2);
  if (fields.adapter != nullptr) read_adapter(fields.adapter, names, role, projection.adapter);
  if (fields.weights == nullptr) return;
  RAGGEDMM_REQUIRE(fields.scales == nullptr || are_parameters(role), "%s is quantized, expected plain values",
                   names.weights);
  projection.scales = {kScaleNames[index], fields.scales,
                       projection.weights.emplace(names.weights, fields.weights, fields.count, 3), is_turned};
  RAGGEDMM_REQUIRE(!projection.scales.blocks_lie_across(),
                   "%s->blocks_lie_across is set, expected that only for mat_b", kScaleNames[index].scales);
}

const char* hint_for(const Projection& projection, const Argument& weights, int64_t columns) {
  if (has_nibbles(projection.scales.format())) return ". A byte of 4-bit weights counts as two columns";
  return weights.extent(-2) == columns && !projection.is_quantized()
             ? ". Pass transposed weights as a transposed view"
             : "";
}

// Those of each expert's weights.
struct Sides {
  const char* names;
  int64_t rows, columns;
};

void require_fitting(const Projection& projection, ExpertsRole role, const Sides& sides, int32_t rank,
                     const Argument& x, const Stack& down) {
  if (const auto& weights = projection.weights) {
    const Argument& first = weights->first();
    if (!are_parameters(role)) {
      first.require_dtype({x.dtype(), DType::kFloat32});
    } else if (!projection.is_quantized()) {
      first.require_dtype({x.dtype()});
    }
    first.require_device_of(x);
    RAGGEDMM_REQUIRE(
        first.extent(-2) == sides.rows && projection.scales.elements_in(first.extent(-1)) == sides.columns,
        "%s has shape %s, expected each expert's to be [%s] = [%" PRId64 ", %" PRId64
        "], with x of shape %s and %s of shape %s%s",
        first.name().data(), first.shape_text().data(), sides.names, sides.rows, sides.columns,
        x.shape_text().data(), down.first().name().data(), down.first().shape_text().data(),
        hint_for(projection, first, sides.columns));
    RAGGEDMM_REQUIRE(weights->groups() == down.groups(), "%s is one of %d experts, expected %d, as in down",
                     first.name().data(), weights->groups(), down.groups());
    weights->require_alike();
    projection.scales.require_global_scale_for(down.groups());
  }
  const auto require_small = [&](const Argument& tensor, std::initializer_list<int64_t> shape) {
    tensor.require_shape(shape);
    tensor.require_dtype({x.dtype(), DType::kFloat32});
    tensor.require_device_of(x);
  };
  if (projection.bias) require_small(*projection.bias, {down.groups(), sides.rows});
  if (projection.adapter.a)
    require_small(projection.adapter.a->first(), {down.groups(), rank, sides.columns});
  if (projection.adapter.b) require_small(projection.adapter.b->first(), {down.groups(), sides.rows, rank});
}

void require_owner(const Projection& own, ExpertsRole role, const Projection& owner, bool is_cast) {
  const auto refuse = [](const Argument& tensor) {
    fail(RAGGEDMM_INVALID_ARGUMENT, "%s is asked for, expected NULL, as the layer has no such tensor",
         tensor.name().data());
  };
  if (own.bias && !owner.bias) refuse(*own.bias);
  if (own.adapter.a && !owner.adapter.a) refuse(own.adapter.a->first());
  if (own.adapter.b && !owner.adapter.b) refuse(own.adapter.b->first());
  if (!own.weights) return;
  if (!owner.weights) {
    refuse(own.weights->first());
    return;
  }
  if (is_cast) return;
  RAGGEDMM_REQUIRE(!owner.is_quantized(),
                   "%s is given, expected none, as %s is quantized and has no gradient", own.weights->name(),
                   owner.weights->name());
  const auto form_of = [](const Stack& stack) { return stack.is_list() ? "a list" : "one tensor"; };
  RAGGEDMM_REQUIRE(role != kBuffers || own.weights->is_list() == owner.weights->is_list(),
                   "%s is %s, expected %s, as %s is", own.weights->name(), form_of(*own.weights),
                   form_of(*owner.weights), owner.weights->name());
}

}  // namespace

Experts experts_of(const raggedmm_experts* given, ExpertsRole role, bool are_turned) {
  const raggedmm_experts own = read_struct(kStructNames[static_cast<size_t>(role)], given);
  Experts experts;
  read_projection({own.gate_up, own.gate_up_count, own.gate_up_bias, own.gate_up_scales, own.gate_up_lora}, 0,
                  role, are_turned, experts.gate_up);
  read_projection({own.up, own.up_count, own.up_bias, own.up_scales, own.up_lora}, 1, role, are_turned,
                  experts.up);
  read_projection({own.down, own.down_count, own.down_bias, own.down_scales, own.down_lora}, 2, role,
                  are_turned, experts.down);
  return experts;
}

void require_owners(const Experts& experts, ExpertsRole role, const Experts& owners, bool are_casts) {
  require_owner(experts.gate_up, role, owners.gate_up, are_casts);
  require_owner(experts.up, role, owners.up, are_casts);
  require_owner(experts.down, role, owners.down, are_casts);
}

void require_fitting(const Experts& experts, ExpertsRole role, const Experts& owners, const Argument& x,
                     bool holds_both) {
  if (!owners.down.weights) return;
  const Stack& down = *owners.down.weights;
  const int64_t hidden = x.extent(1);
  const int64_t features = owners.features();
  require_fitting(experts.down, role, {"H, I", hidden, features}, owners.down.adapter.rank(), x, down);
  require_fitting(experts.gate_up, role,
                  {holds_both ? "2I, H" : "I, H", (holds_both ? 2 : 1) * features, hidden},
                  owners.gate_up.adapter.rank(), x, down);
  require_fitting(experts.up, role, {"I, H", features, hidden}, owners.up.adapter.rank(), x, down);
}

}  // namespace raggedmm
