"""What the MoE blocks of Transformers compute, by the fingerprint of each part's `forward`.

A comment names one family that has the code; its copies share the row. A string names an attribute, which is
read anew in each call. Where code branches on an attribute it has a row for each branch that `moe_block`
expresses, and `when` tells them apart. To add a row, read the code and take `fingerprint_of(module)`.
"""

from typing import Any, Literal, NamedTuple

LINEAR, IDENTITY, SQRT_SOFTPLUS = "0cbb62f0e4", "7b9d5f7a9f", "001264a9cc"
EXPERTS_DISPATCHER = "295a099cd4"  # what use_experts_implementation puts in place of `forward`
LLAMA4_EXPERTS = "28d09066dd"

When = tuple[tuple[str, Any], ...]


class Router(NamedTuple):
    score: str = "softmax"  # A softmax of the k best logits is the normalized softmax of all.
    normalize: bool | str = True
    scale: str = ""
    divisor: str = ""
    linear: str = ""  # the nn.Linear that has the weights, unless the router has them itself
    bias: str = ""
    choice_bias: str = ""
    takes_choice_bias: bool = False  # from its block
    group_rank: int = 0  # for none; otherwise it has `num_group` and `topk_group`
    fp32: Literal["", "result", "product", "product_despite_autocast"] = ""
    logits_at: int = 0  # in its result
    calls: tuple[tuple[str, str], ...] = ()  # modules, and the fingerprints that they must have
    when: When = ()


class Block(NamedTuple):
    router: str = "gate"
    shared: str = ""
    shared_gate: str = ""
    choice_bias: str = ""
    scale: str = ""  # of the routed experts' sum
    jitter: str = ""
    halves: bool = False
    last: str = ""  # a module that takes the sum
    second_result: Literal["", "weights", "logits"] = ""  # which no decoder layer reads
    flattens: bool = False
    routes_by: tuple[str, str, Router] | None = (
        None  # its own method, the fingerprint, and what that computes
    )
    calls: tuple[tuple[str, str], ...] = ()
    when: When = ()


class SharedExpert(NamedTuple):
    first: tuple[str, ...] = ("gate_proj", "up_proj")
    act_fn: str = "act_fn"  # or none, for gpt-oss's gate
    is_gated: bool = True
    alpha: str = ""
    limit: str = ""
    when: When = ()


_NORM, _SCALE, _BIAS = "norm_topk_prob", "routed_scaling_factor", "e_score_correction_bias"
_DEEPSEEK_V2 = Router(normalize=False, scale=_SCALE, fp32="product")
_DEEPSEEK_V3 = Router("sigmoid", _NORM, _SCALE, choice_bias=_BIAS, group_rank=2, fp32="product")
_LFM2 = Router("sigmoid", False, _SCALE)

ROUTERS: dict[str, tuple[Router, ...]] = {
    "c33e9a8a07": (Router(),),  # Mixtral
    "5046d2e1d4": (Router(),),  # Qwen3.5
    "b1ffd6a34a": (Router(normalize=_NORM),),  # Qwen3
    "9d73ba1ec1": (Router(linear="wg"),),  # Hunyuan
    "5443298856": (Router(bias="bias"),),  # gpt-oss
    "ab33acc072": (Router(bias="bias", divisor="top_k", fp32="product"),),  # OpenAI's privacy filter
    "2bb6419701": (Router(fp32="result", logits_at=2),),  # Granite
    "d7ed550e87": (Router(fp32="result"),),  # Granite SWA
    "b83c92b49c": (Router("sigmoid", False, bias="bias", logits_at=1),),  # Llama 4
    "ca4a26664d": (  # Cohere 2
        Router(when=(("expert_selection_fn", "softmax"),)),
        Router("sigmoid", _NORM, when=(("expert_selection_fn", "sigmoid"),)),
    ),
    # These two set the other groups' scores to 0, which is below every softmax.
    "1051bf14f8": (Router(normalize=_NORM, scale=_SCALE, group_rank=2),),  # Mistral 4
    "aafcb633d9": (  # DeepSeek-V2
        _DEEPSEEK_V2._replace(when=(("topk_method", "greedy"),)),
        _DEEPSEEK_V2._replace(group_rank=1, when=(("topk_method", "group_limited_greedy"),)),
    ),
    "184443ef92": (_DEEPSEEK_V3,),
    # AXK2 does so too, but a score plus its bias may be below 0.
    "31ae355ea0": (_DEEPSEEK_V3._replace(group_rank=0, when=(("num_group", None),)),),
    "c5f7723fb5": (  # DeepSeek-V4
        Router("sqrt_softplus", scale=_SCALE, choice_bias=_BIAS, calls=(("score_fn", SQRT_SOFTPLUS),)),
    ),
    "19f2933fb4": (  # AFMoE
        Router("sigmoid", scale="route_scale", linear="gate", takes_choice_bias=True, fp32="result"),
    ),
    "4245d5e7a1": (  # HY-V3
        Router("sigmoid", scale="router_scaling_factor", takes_choice_bias=True, fp32="product"),
    ),
    "301c57d2ac": (Router("sigmoid", takes_choice_bias=True),),  # MiniMax-M2
    "ead8375972": (Router("sigmoid", choice_bias=_BIAS),),  # MiniMax-M3
    "48a78edcd2": (  # Laguna
        Router("sigmoid", choice_bias=_BIAS, fp32="result", when=(("router_logit_softcapping", 0),)),
    ),
    "111478d95e": (  # LFM2, whose norm adds 1e-6 to the sum
        _LFM2._replace(takes_choice_bias=True, when=((_NORM, False), ("use_expert_bias", True))),
        _LFM2._replace(when=((_NORM, False), ("use_expert_bias", False))),
    ),
    # After Transformers 5.17.
    "03544c4c9b": (Router(),),  # Aria
    "53d2abeae5": (Router(normalize=False),),  # Jamba
    "2fbafd51cc": (Router(normalize=_NORM, fp32="product"),),  # Lara Mini
    "a3fc0dbc91": (Router("sigmoid", _NORM, fp32="product_despite_autocast"),),  # Flint
    "e647b7ac72": (_DEEPSEEK_V3._replace(fp32="product_despite_autocast"),),  # MiniCPM5
    "cd8ca9882b": (_DEEPSEEK_V3._replace(scale=""),),  # Beam
    "1834908419": (Router(scale=_SCALE, group_rank=2, fp32="product"),),  # Mistral Large 4
}

_SHARED = "shared_experts"
_STRATEGY = "shared_expert_combination_strategy"
_DEEPSEEK_V4 = Block(shared=_SHARED, when=(("is_hash", False),))

BLOCKS: dict[str, tuple[Block, ...]] = {
    "72b242395b": (Block(),),  # Qwen3
    "d7d3942142": (Block(),),  # OLMoE
    "edd7d67c8c": (Block(),),  # MiMo-V2
    "864987a5f2": (Block(jitter="jitter_noise"),),  # Mixtral
    "07a37afee6": (Block(jitter="jitter_noise", choice_bias=_BIAS),),  # MiniMax-M2
    "7342ba4811": (Block("router"),),  # Granite
    "2ba22fa8bf": (Block("router"),),  # Granite SWA
    "01324fd3ba": (Block("router", second_result="weights"),),  # gpt-oss
    "bdc4728fa3": (Block("router", scale="num_experts", second_result="weights"),),  # OpenAI's privacy filter
    "d1c0514bf5": (Block("router", "shared_expert", second_result="logits", flattens=True),),  # Llama 4
    "7715e3ae91": (Block(shared="shared_expert", shared_gate="shared_expert_gate"),),  # Qwen2
    "5a330b543b": (Block(shared="shared_mlp"),),  # Hunyuan
    "8dfb009197": (Block(shared=_SHARED),),  # DeepSeek-V3
    "4ec0db262c": (_DEEPSEEK_V4,),
    "0828f05dc4": (Block(shared=_SHARED, last="post_mlp_layernorm"),),  # AXK1
    "5a10507714": (Block("router", _SHARED, choice_bias="expert_bias"),),  # AFMoE
    "cb7db8e359": (Block(shared=_SHARED, choice_bias=_BIAS),),  # HY-V3
    "6393d2f38e": (Block(shared=_SHARED, scale=_SCALE),),  # Laguna
    "536b248f1c": (  # Nemotron-H
        Block(shared=_SHARED, calls=(("fc1_latent_proj", IDENTITY), ("fc2_latent_proj", IDENTITY))),
    ),
    "c6731efce3": (  # Cohere 2
        Block(when=(("num_shared_experts", 0),)),
        Block(shared=_SHARED, when=((_STRATEGY, "sum"),)),
        Block(shared=_SHARED, halves=True, when=((_STRATEGY, "average"),)),
    ),
    "6ac5bad926": (  # LFM2
        Block(choice_bias="expert_bias", when=(("use_expert_bias", True),)),
        Block(when=(("use_expert_bias", False),)),
    ),
    "b54e7fe2cc": (  # Jamba
        Block("router", routes_by=("route_tokens_to_experts", "1e1a927f77", Router(normalize=False))),
    ),
    # After Transformers 5.17.
    "7e75db971c": (Block("router", _SHARED),),  # Aria
    "fef439ac7f": (Block("router"),),  # Jamba
    "1c73bae638": (_DEEPSEEK_V4,),
    "fffec49e84": (Block(shared="shared_expert"),),  # Flint
    "50e14da6ab": (Block(scale=_SCALE),),  # Beam
}

SHARED_EXPERTS: dict[str, tuple[SharedExpert, ...]] = {
    "1d81f371e0": (SharedExpert(),),  # nearly all
    "7a8d04d97f": (SharedExpert(act_fn="activation_fn"),),  # Llama 4
    "7aa20355b8": (SharedExpert(limit="limit"),),  # DeepSeek-V4
    "0659b8149b": (SharedExpert(limit="swiglu_limit"),),  # GLM-5 Next
    "e2fe621a34": (
        SharedExpert(("gate_up_proj",), "", alpha="swiglu_alpha", limit="swiglu_limit"),
    ),  # MiniMax-M3
    "cdd5efe850": (SharedExpert(("up_proj",), is_gated=False),),  # Nemotron-H
}

# Blocks that are known, and that no row could describe.
_ERNIE = "it puts a floor under the sum of the weights"
INEXPRESSIBLE = {
    "0efd6a33c1": _ERNIE,
    "6f147ff3b7": _ERNIE,
    "6d31f5d584": "its router weights the shared experts too",  # Inkling
    "db9916b44c": "it chooses in two rounds, with a softmax in each",  # PhiMoE
    "31bd9dcb46": "its router is an MLP that sees the layer before",  # Zaya
}
