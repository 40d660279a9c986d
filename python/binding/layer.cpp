#include "layer.hpp"

#include <array>

#include "arguments.hpp"
#include "calls.hpp"

namespace nb = nanobind;

namespace raggedmm::binding {
namespace {

// gate_up, up, down, and then their biases. `scales` has those of the three.
class Experts {
 public:
  Experts(nb::handle six, nb::handle scales)
      : gate_up_(six[0], "gate_up"),
        up_(six[1], "up"),
        down_(six[2], "down"),
        gate_up_bias_(six[3], "gate_up_bias"),
        up_bias_(six[4], "up_bias"),
        down_bias_(six[5], "down_bias"),
        scales_{Scales(scales[0]), Scales(scales[1]), Scales(scales[2])},
        view_{sizeof view_,     gate_up_.get(),   up_.get(),        down_.get(), gate_up_bias_.get(),
              up_bias_.get(),   down_bias_.get(), gate_up_.count(), up_.count(), down_.count(),
              scales_[0].get(), scales_[1].get(), scales_[2].get()} {}
  Experts(const Experts&) = delete;
  Experts& operator=(const Experts&) = delete;

  [[nodiscard]] const raggedmm_experts* get() const { return &view_; }

 private:
  Tensors gate_up_, up_, down_, gate_up_bias_, up_bias_, down_bias_;
  std::array<Scales, 3> scales_;
  raggedmm_experts view_;
};

// `options` lists the integer fields of raggedmm_layer_args, in order. `gradients` is None for a forward
// pass, and else (out's, x's, the router weights', the experts').
nb::object layer(nb::handle x, nb::handle topk_ids, nb::handle offs, nb::handle counts,
                 nb::handle router_weights, nb::handle experts, nb::handle scales, nb::handle options,
                 float alpha, float limit, nb::handle variant, nb::handle knobs, nb::handle preactivations,
                 nb::handle out, nb::handle gradients, nb::handle new_workspace) {
  const raggedmm_tensor x_view = view_of(x, {"x"});
  const Tensors ids_view(topk_ids, "topk_ids");
  const Sizes offs_view(offs, "offs", x_view);
  const Sizes counts_view(counts, "counts", x_view);
  const Tensors weights_view(router_weights, topk_ids.is_none() ? "row_weights" : "topk_weights");
  const Experts experts_view(experts, scales);
  const Tensors pre_view(preactivations, "preactivations");
  const Tensors out_view(out, "out");
  const raggedmm_tuning tuning = tuning_of(variant, knobs);
  const auto option = [&](size_t index) { return nb::cast<int32_t>(options[index]); };
  raggedmm_layer_args args{.struct_size = sizeof args,
                           .x = &x_view,
                           .out = out_view.get(),
                           .topk_ids = ids_view.get(),
                           .offs = offs_view.get(),
                           .counts = counts_view.get(),
                           .router_weights = weights_view.get(),
                           .experts = experts_view.get(),
                           .preactivations = pre_view.get(),
                           .tuning = &tuning,
                           .activation = option(0),
                           .gate_up_order = option(1),
                           .alpha = alpha,
                           .limit = limit,
                           .weight_on_input = option(2),
                           .fuse_gather = option(3),
                           .fuse_activation = option(4),
                           .stream = stream_of(x_view),
                           .activation_format = option(5)};
  if (gradients.is_none()) {
    const auto plan = [](const auto* given, auto* result) {
      return raggedmm_layer_plan(given, nullptr, result);
    };
    return plan_and_run(args, plan, topk_ids.is_none() ? raggedmm_grouped_mlp : raggedmm_moe_experts, x,
                        new_workspace);
  }

  const Tensors grad_out(gradients[0], "out's gradient");
  const Tensors grad_x(gradients[1], "x's gradient");
  const Tensors grad_weights(gradients[2], "the router weights' gradient");
  const Experts grad_experts(gradients[3], scales);
  const raggedmm_layer_gradients wanted{sizeof wanted, grad_out.get(), grad_x.get(), grad_weights.get(),
                                        grad_experts.get()};
  return plan_and_run(
      args, [&](const auto* given, auto* result) { return raggedmm_layer_plan(given, &wanted, result); },
      [&](const auto* given) { return raggedmm_layer_backward(given, &wanted); }, x, new_workspace);
}

// Calls use(args).
template <class Use>
void with_routing_args(nb::handle tokens, nb::handle rows, nb::handle row_of_pair, nb::handle router_weights,
                       const Use& use) {
  const raggedmm_tensor tokens_view = view_of(tokens, {"x"});
  const Tensors rows_view(rows, "rows");
  const Tensors pairs_view(row_of_pair, "row_of_pair");
  const Tensors weights_view(router_weights, "topk_weights");
  const raggedmm_routing_args args{.struct_size = sizeof args,
                                   .tokens = &tokens_view,
                                   .rows = rows_view.get(),
                                   .row_of_pair = pairs_view.get(),
                                   .router_weights = weights_view.get(),
                                   .stream = stream_of(tokens_view)};
  use(args);
}

void dispatch(nb::handle tokens, nb::handle rows, nb::handle row_of_pair, nb::handle router_weights,
              nb::handle topk_ids, nb::handle offs, nb::handle new_workspace) {
  with_routing_args(tokens, rows, row_of_pair, router_weights, [&](raggedmm_routing_args args) {
    const Tensors ids_view(topk_ids, "topk_ids");
    const Tensors offs_view(offs, "offs");
    args.topk_ids = ids_view.get();
    args.offs = offs_view.get();
    plan_and_run(args, raggedmm_dispatch_plan, raggedmm_dispatch, tokens, new_workspace);
  });
}

template <auto kFunction>
void run_routing(nb::handle tokens, nb::handle rows, nb::handle row_of_pair, nb::handle router_weights) {
  with_routing_args(tokens, rows, row_of_pair, router_weights,
                    [](const raggedmm_routing_args& args) { call_unlocked(kFunction, &args); });
}

}  // namespace

void define_layer(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("layer", &layer, any, any, any, any, any, any, any, any, nb::arg(), nb::arg(), any, any, any,
             any, any, any);
  module.def("dispatch", &dispatch, any, any, any, any, any, any, any);
  module.def("combine", &run_routing<raggedmm_combine>, any, any, any, any);
  module.def("dot_pairs", &run_routing<raggedmm_dot_pairs>, any, any, any, any);
}

}  // namespace raggedmm::binding
