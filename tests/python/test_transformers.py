"""experts_implementation="raggedmm" against the eager experts of Transformers."""

import copy
import sys
from types import FunctionType, MethodType

import pytest
import raggedmm
import torch
import transformers
from harness import run_python
from raggedmm.integrations.transformers import experts as integration
from raggedmm.integrations.transformers import options as experts_options
from tiny_models import EXPERTS, FAMILIES, HIDDEN, LIMIT, tiny_experts
from torch import nn
from torch.nn import functional
from transformers.integrations import moe
from transformers_harness import (
    BF16,
    FP16,
    FP32,
    GATES,
    GEGLU_TANH,
    SWIGLU,
    TOKENS,
    TOLERANCE,
    UNFUSED,
    assert_gate_of,
    assert_rows_close,
    check_experts,
    routed_tokens,
    run_experts,
    signs,
)
from transformers_harness import gates as gates

# An experts module alone


def test_the_families_are_found():
    assert len(FAMILIES) >= 55
    assert FAMILIES.keys() >= GATES.keys()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_familys_experts_are_fused_and_match_in_bf16(device, gates, family):
    check_experts(tiny_experts(family), device)
    assert_gate_of(family, gates)


@pytest.mark.parametrize(
    "mistake",
    [
        {"limit": LIMIT + 0.5},
        {"alpha": 1.702},
        {"activation": "swiglu", "alpha": None},
        {"gate_up_order": "gate_first"},
    ],
    ids=str,
)
def test_the_comparison_notices_a_wrong_gate(monkeypatch, mistake):
    def mistaken(*arguments, **keywords):
        return raggedmm.moe_experts(*arguments, **keywords | mistake)

    monkeypatch.setattr(integration, "moe_experts", mistaken)
    with pytest.raises(AssertionError, match="a row of output"):
        check_experts(tiny_experts("GptOss"), "cpu")


def test_the_comparison_notices_one_zeroed_row():
    expected = run_experts(tiny_experts("Mixtral"), "eager", *routed_tokens())
    zeroed = expected["output"].index_fill(0, torch.tensor([TOKENS - 1]), 0)
    with pytest.raises(AssertionError, match="a row of output"):
        assert_rows_close(expected | {"output": zeroed}, expected, TOLERANCE[BF16])


@pytest.mark.parametrize(
    ("x_dtype", "router_dtype", "weight_dtype", "autocast"),
    [
        (FP32, FP32, BF16, False),
        (BF16, BF16, FP32, False),
        (BF16, FP32, BF16, False),
        (BF16, FP16, BF16, False),
        (FP16, FP16, FP16, False),
        (FP32, BF16, FP32, True),
        (BF16, FP32, FP32, True),
        (FP16, FP16, FP16, True),
    ],
    ids=str,
)
def test_mixed_dtypes(device, x_dtype, router_dtype, weight_dtype, autocast):
    experts, (x, ids, weights) = tiny_experts("GptOss"), routed_tokens()
    expected = run_experts(experts, "eager", x, ids, weights)
    experts.to(device, weight_dtype)
    forward = torch.autocast(device, BF16, enabled=autocast)(experts.forward)
    inputs = x.to(device, x_dtype), ids.to(device), weights.to(device, router_dtype)
    assert_rows_close(run_experts(experts, "raggedmm", *inputs, forward), expected, TOLERANCE[BF16])


@pytest.mark.parametrize(
    ("family", "limit"), [("GptOss", LIMIT), ("GptOss", float("inf")), ("NemotronH", None)]
)
def test_another_ranks_slots_are_skipped(device, family, limit):
    experts, (x, ids, weights) = tiny_experts(family), routed_tokens()
    experts.limit = limit
    remote = signs(*ids.shape, seed=3) > 0
    remote[0] = True
    weights = weights.masked_fill(remote, 0)
    expected = run_experts(experts, "eager", x, ids, weights)
    expected["weights"] = expected["weights"].masked_fill(remote, 0)

    inputs = x.to(device, BF16), ids.masked_fill(remote, EXPERTS).to(device), weights.to(device)
    actual = run_experts(experts.to(device, BF16), "raggedmm", *inputs)
    assert_rows_close(actual, expected, TOLERANCE[BF16])
    assert not actual["weights"].cpu()[remote].any()
    assert not actual["output"][0].any()
    assert not actual["x"][0].any()


def test_ungated_transposed_experts_with_biases(device, gates):
    experts = tiny_experts("NemotronH")
    experts.is_transposed = experts.has_bias = True
    for name in ("up_proj", "down_proj"):
        weight = getattr(experts, name).detach().mT.contiguous()
        setattr(experts, name, nn.Parameter(weight))
        setattr(experts, f"{name}_bias", nn.Parameter(signs(EXPERTS, weight.shape[-1], seed=4)))
    check_experts(experts, device, reference="batched_mm")
    assert gates == [{"activation": "relu2"}]


@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
def test_no_weight_is_copied(monkeypatch, family):
    def addresses(x, ids, weights, gate_up, down, *, gate_up_bias=None, down_bias=None, **_):
        seen.extend(each.data_ptr() for each in (gate_up, gate_up_bias, down, down_bias) if each is not None)
        return x

    seen, experts = [], tiny_experts(family).to(BF16)
    monkeypatch.setattr(integration, "moe_experts", addresses)
    experts.config._experts_implementation = "raggedmm"
    experts(*routed_tokens())
    assert seen == [parameter.data_ptr() for parameter in experts.parameters()]


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [True, False])
def test_the_host_never_waits(gates, fused):
    experts = tiny_experts("GptOss").to("cuda", BF16)
    experts.limit = LIMIT if fused else torch.tensor(LIMIT, device="cuda")
    experts.config._experts_implementation = "raggedmm"
    inputs = [each.cuda() for each in routed_tokens()]
    torch.cuda.set_sync_debug_mode("error")
    try:
        experts(*inputs).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert gates == [GATES["GptOss"] if fused else UNFUSED]


# Which gates fuse


@pytest.mark.parametrize(
    ("family", "name", "gate"),
    [
        ("Mixtral", "swish", SWIGLU),
        ("Mixtral", "gelu", SWIGLU | {"activation": "geglu"}),
        ("Mixtral", "gelu_pytorch_tanh", GEGLU_TANH),
        ("Mixtral", "gelu_python_tanh", UNFUSED),
        ("Mixtral", "quick_gelu", UNFUSED),
        ("Mixtral", "relu2", SWIGLU | {"activation": "reglu2"}),
        ("DeepseekV4", "relu2", UNFUSED),
        ("Mixtral", "prelu", UNFUSED),
        ("DeepseekV4", "gelu", SWIGLU | {"activation": "geglu", "limit": LIMIT}),
        ("NemotronH", "silu", {"activation": "silu"}),
        ("NemotronH", "gelu", {"activation": "gelu"}),
        ("NemotronH", "gelu_pytorch_tanh", {"activation": "gelu_tanh"}),
        ("NemotronH", "quick_gelu", UNFUSED),
        # These gates ignore the config.
        ("GptOss", "gelu", GATES["GptOss"]),
        ("Lfm2Moe", "gelu", SWIGLU),
    ],
)
def test_activations_from_the_config(device, gates, family, name, gate):
    # Only FP32 tells the two GELUs apart.
    check_experts(tiny_experts(family, hidden_act=name, mlp_hidden_act=name), device, FP32)
    assert gates == [gate]


def tanh_gate(self, gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return gate.tanh() * up


def subclass(module, **methods):
    module.__class__ = type("Subclass", (type(module),), methods)


def borrow_gate(experts, _):
    other = copy.deepcopy(experts)
    other.limit = 1.25
    experts._apply_gate = other._apply_gate


# What a user does to DeepseekV4's experts, which have both an act_fn and a limit, and the gate after that.
CHANGES = {
    "limit": (lambda experts, _: setattr(experts, "limit", 1.25), SWIGLU | {"limit": 1.25}),
    "integer limit": (lambda experts, _: setattr(experts, "limit", 100), SWIGLU | {"limit": 100.0}),
    "infinite limit": (lambda experts, _: setattr(experts, "limit", float("inf")), UNFUSED),
    "learnt limit": (
        lambda experts, _: setattr(experts, "limit", nn.Parameter(torch.tensor([1.25]))),
        UNFUSED,
    ),
    "plain subclass": (lambda experts, _: subclass(experts), GATES["DeepseekV4"]),
    "gate in a subclass": (lambda experts, _: subclass(experts, _apply_gate=tanh_gate), UNFUSED),
    "gate on the class": (lambda experts, patch: patch(type(experts), "_apply_gate", tanh_gate), UNFUSED),
    "gate on the instance": (
        lambda experts, _: setattr(experts, "_apply_gate", MethodType(tanh_gate, experts)),
        UNFUSED,
    ),
    "gate of another module": (borrow_gate, UNFUSED),
    "known act_fn": (
        lambda experts, _: setattr(experts, "act_fn", transformers.activations.GELUTanh()),
        GEGLU_TANH | {"limit": LIMIT},
    ),
    "unknown act_fn": (lambda experts, _: setattr(experts, "act_fn", nn.Tanh()), UNFUSED),
    "act_fn's class": (
        lambda experts, patch: patch(type(experts.act_fn), "forward", lambda self, x: x.tanh()),
        UNFUSED,
    ),
    "act_fn's forward": (lambda experts, _: setattr(experts.act_fn, "forward", torch.tanh), UNFUSED),
    "act_fn's hook": (
        lambda experts, _: experts.act_fn.register_forward_hook(lambda module, inputs, output: -output),
        UNFUSED,
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_call_is_followed(device, gates, monkeypatch, name):
    change, gate = CHANGES[name]
    experts = tiny_experts("DeepseekV4")
    check_experts(experts, device, FP32)
    change(experts, monkeypatch.setattr)
    check_experts(experts, device, FP32)
    assert gates == [GATES["DeepseekV4"], gate]


def up_first(self, gate_up):
    up, gate = gate_up.chunk(2, -1)
    return up * self.act_fn(gate)


def gate_clamped_on_both_sides(self, gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return self.act_fn(gate.clamp(-self.limit, self.limit)) * up.clamp(-self.limit, self.limit)


def clamped_after_the_activation(self, gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return self.act_fn(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)


def branch_on_a_value(self, gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return self.act_fn(gate) * (up if self.training else -up)


def branch_on_presence(self, gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return self.act_fn(gate) * (up if hasattr(self, "absent") else -up)


@pytest.mark.parametrize(
    ("function", "gate"),
    [
        (up_first, SWIGLU | {"gate_up_order": "up_first"}),
        (gate_clamped_on_both_sides, UNFUSED),
        (clamped_after_the_activation, UNFUSED),
        (branch_on_a_value, UNFUSED),
        (branch_on_presence, UNFUSED),
        (tanh_gate, UNFUSED),
    ],
)
def test_a_gate_that_a_later_release_rewrites(device, gates, monkeypatch, function, gate):
    experts = tiny_experts("DeepseekV4")
    as_released = FunctionType(function.__code__, vars(sys.modules[FAMILIES["DeepseekV4"]]), "_apply_gate")
    monkeypatch.setattr(type(experts), "_apply_gate", as_released)
    check_experts(experts, device, FP32)
    assert gates == [gate]


def test_a_users_gate_is_called_even_if_it_computes_a_known_one(device):
    def logging_gate(self, gate_up):
        seen.append(type(gate_up))
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    seen, experts = [], tiny_experts("Mixtral")  # whose eager path does not call _apply_gate
    subclass(experts, _apply_gate=logging_gate)
    check_experts(experts, device)
    assert seen == [torch.Tensor]


@pytest.mark.slow
def test_different_gates_fuse_in_one_compiled_graph(device, gates):
    def outputs(*inputs):
        return {family: experts(*inputs) for family, experts in modules.items()}

    modules = {family: tiny_experts(family) for family in ("Lfm2Moe", "Gemma4Text", "GptOss", "NemotronH")}
    expected = outputs(*routed_tokens())
    for experts in modules.values():
        experts.to(device, BF16).config._experts_implementation = "raggedmm"
    torch.compiler.reset()
    compiled = torch.compile(outputs, fullgraph=True, backend="aot_eager")
    assert_rows_close(compiled(*(each.to(device) for each in routed_tokens())), expected, TOLERANCE[BF16])
    assert gates == [GATES.get(family, SWIGLU) for family in modules]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["limit", "gate on the class", "gate on the instance", "known act_fn", "act_fn's class"]
)
def test_compiled_experts_follow_a_change(device, monkeypatch, name):
    # The growing record of calls would force a new compilation, and hide a missing guard.
    monkeypatch.setattr(integration, "moe_experts", raggedmm.moe_experts)
    torch.compiler.reset()
    experts = tiny_experts("DeepseekV4")
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    check_experts(experts, device, forward=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_experts(experts, device, forward=compiled)
    CHANGES[name][0](experts, monkeypatch.setattr)
    check_experts(experts, device, forward=compiled)


# What raggedmm does not know


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("has_pre_expert_norm", True),
        ("is_rotated", True),
        ("down_proj_scale", nn.Parameter(torch.ones(EXPERTS))),
        ("gate_up_proj_bias", nn.Parameter(torch.ones(EXPERTS, 80))),
        ("has_post_expert_norm", True),
    ],
)
def test_an_unknown_option_or_tensor_is_refused(name, value):
    experts = tiny_experts("Mixtral")
    experts.has_something_switched_off = False
    check_experts(experts, "cpu")
    setattr(experts, name, value)
    with pytest.raises(ValueError, match=f"MixtralExperts has .*{name}"):
        run_experts(experts, "raggedmm", *routed_tokens())


def test_an_option_that_a_later_release_adds_is_refused_unless_it_has_its_default(monkeypatch):
    monkeypatch.setattr(experts_options, "_new_options", {})
    monkeypatch.setattr(
        moe, "use_experts_implementation", lambda experts_class, has_gate=True, weighting="output": 0
    )
    raggedmm.register_transformers()
    experts = tiny_experts("Mixtral")
    experts.weighting = "output"
    check_experts(experts, "cpu")
    experts.weighting = "input"
    with pytest.raises(ValueError, match="weighting='input', expected no option"):
        run_experts(experts, "raggedmm", *routed_tokens())


def test_a_norm_after_each_expert_is_applied(device, gates):
    """Newer releases have families with one. This runs on any."""

    def norm(rows, expert_ids):
        return functional.rms_norm(rows, [HIDDEN], eps=1e-6) * (1 + expert_ids[:, None])

    experts, (x, ids, weights) = tiny_experts("Mixtral"), routed_tokens()
    slots = [experts(x, each[:, None], torch.ones(TOKENS, 1)) for each in ids.T]
    expected = sum(norm(rows, ids[:, slot]) * weights[:, slot, None] for slot, rows in enumerate(slots))
    experts.has_post_expert_norm, experts._apply_post_expert_norm = True, norm
    actual = run_experts(experts.to(device), "raggedmm", x.to(device), ids.to(device), weights.to(device))
    assert_rows_close({"output": actual["output"]}, {"output": expected}, TOLERANCE[FP32])
    assert gates == [SWIGLU]


# Registering


def test_registering_twice_is_harmless(gates):
    experts = tiny_experts("Mixtral")
    raggedmm.register_transformers()
    check_experts(experts, "cpu")
    assert gates == [SWIGLU]


def test_a_missing_transformers_gets_a_message(monkeypatch):
    monkeypatch.setitem(sys.modules, moe.__name__, None)
    with pytest.raises(ImportError, match=r"Transformers is missing.*pip install"):
        raggedmm.register_transformers()


def test_an_old_transformers_gets_a_message(monkeypatch):
    monkeypatch.setattr(moe, "use_experts_implementation", lambda experts_class, is_transposed=False: None)
    with pytest.raises(ImportError, match=r"too old.*pip install"):
        raggedmm.register_transformers()


@pytest.mark.slow
def test_importing_raggedmm_does_not_import_transformers():
    assert run_python("import sys, raggedmm; print('transformers' in sys.modules)") == "False\n"
