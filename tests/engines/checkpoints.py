"""Random experts as each producer stores them, with the values that they stand for. No raggedmm here."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 4, 2, 512, 256
PREFIX = "model.layers.0.mlp.experts"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def spread(scale, rows, columns):
    return scale.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def around(size, *shape):
    return size * 2 ** (2 * torch.rand(shape) - 1)


def words_of(codes, order=range(8)):
    """Eight codes of the last dimension in each int32, the lowest first."""
    shifted = codes.unflatten(-1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)
    return shifted.sum(-1).to(torch.int32)


def plain(n, k):
    weight = (torch.randn(n, k) / k**0.5).bfloat16()
    return {"weight": weight}, weight.float()


def fp8(name, block, n, k, extra=()):
    rows, columns = block[0] or n, block[1] or k
    codes = (64 * torch.randn(n, k)).to(torch.float8_e4m3fn)
    scale = around(k**-0.5 / 64, n // rows, k // columns)
    stored = {"weight": codes, name: scale if any(block) else scale.reshape(())}
    return stored | dict.fromkeys(extra, torch.tensor(0.02)), codes.float() * spread(scale, rows, columns)


def fp4(n, k):
    codes = torch.randint(16, (n, k))
    return words_of(codes).view(torch.uint8), torch.cat([E2M1, -E2M1])[codes]


def mxfp4(name, n, k):
    data, values = fp4(n, k)
    exponents = torch.randint(-7, -4, (n, k // 32))
    stored = {name: data, "weight_scale": (exponents + 127).to(torch.uint8)}
    return stored, values * spread(2.0**exponents, 1, 32)


def deepseek_fp4(n, k):
    stored, values = mxfp4("weight", n, k)
    scale = stored["weight_scale"].view(torch.float8_e8m0fnu)
    return {"weight": stored["weight"].view(torch.int8), "weight_scale_inv": scale}, values


def nvfp4(is_modelopt, n, k):
    """ModelOpt's gate and up get global scales of their own, and compressed-tensors' share theirs."""
    data, values = fp4(n, k)
    scale, factor = around(64, n, k // 16).to(torch.float8_e4m3fn), torch.tensor(k**-0.5 / 192)
    if is_modelopt:
        factor = around(factor)
        stored = {"weight": data, "weight_scale_2": factor, "input_scale": torch.tensor(0.01)}
    else:
        stored = {"weight_packed": data, "weight_global_scale": 1 / factor[None]}
    return stored | {"weight_scale": scale}, values * spread(scale, 1, 16) * factor


def int4(producer, group, is_symmetric, n, k):
    codes = torch.randint(16, (n, k))
    zeros = torch.full((n, k // group), 8) if is_symmetric else torch.randint(5, 11, (n, k // group))
    scale = around(k**-0.5 / 5, n, k // group).bfloat16()
    if producer == "compressed":
        stored = {
            "weight_packed": words_of(codes),
            "weight_scale": scale,
            "weight_shape": torch.tensor([n, k]),
        }
        stored |= {} if is_symmetric else {"weight_zero_point": words_of(zeros.T).T}
    elif producer == "gptq":
        stored = {"qweight": words_of(codes).T, "scales": scale.T.half(), "qzeros": words_of(zeros.T - 1)}
    else:
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        stored = {
            "qweight": words_of(codes.T, order),
            "scales": scale.T.half(),
            "qzeros": words_of(zeros.T, order),
        }
    return stored, (codes - spread(zeros, 1, group)) * spread(scale, 1, group)


def compressed(format, weights, rows=None):
    group = {"targets": ["Linear"], "weights": {"symmetric": True} | weights, "input_activations": rows}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": [],
    }


def compressed_fp8(strategy, rows, **more):
    kind = {"num_bits": 8, "type": "float"}
    return compressed("float-quantized", kind | {"strategy": strategy} | more, kind | rows)


def compressed_4bit(format, type, group, strategy="group", **more):
    return compressed(format, {"num_bits": 4, "type": type, "strategy": strategy, "group_size": group} | more)


def modelopt(method, algorithm):
    inner = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "group_size": 16, "exclude_modules": []}
    return {"quant_method": method, "quantization": inner}


@dataclass(frozen=True)
class Scheme:
    config: dict | None
    matrix: Callable
    format: str | None = None  # what raggedmm must get
    rows: str | None = None


P = functools.partial
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": True}
SCHEMES = {
    "bf16": Scheme(None, plain),
    "fp8-block": Scheme(
        FP8 | {"weight_block_size": [128, 128]},
        P(fp8, "weight_scale_inv", (128, 128)),
        "fp8_128x128",
        "fp8_1x128",
    ),
    "fp8-tensor": Scheme(FP8, P(fp8, "weight_scale", (0, 0)), "fp8_row", "fp8_row"),
    "modelopt-fp8": Scheme(
        modelopt("modelopt", "FP8"),
        P(fp8, "weight_scale", (0, 0), extra=["input_scale"]),
        "fp8_row",
        "fp8_row",
    ),
    "compressed-fp8-block": Scheme(
        compressed_fp8(
            "block", {"strategy": "group", "group_size": 128, "dynamic": True}, block_structure=[128, 128]
        ),
        P(fp8, "weight_scale", (128, 128)),
        "fp8_128x128",
        "fp8_1x128",
    ),
    "compressed-fp8-channel": Scheme(
        compressed_fp8("channel", {"strategy": "token", "dynamic": True}),
        P(fp8, "weight_scale", (1, 0)),
        "fp8_row",
        "fp8_row",
    ),
    "compressed-fp8-tensor": Scheme(
        compressed_fp8("tensor", {"strategy": "tensor", "dynamic": False}),
        P(fp8, "weight_scale", (0, 0), extra=["input_scale"]),
        "fp8_row",
        "fp8_row",
    ),
    "mxfp4": Scheme({"quant_method": "mxfp4"}, P(mxfp4, "weight"), "mxfp4"),
    "compressed-mxfp4": Scheme(
        compressed_4bit("mxfp4-pack-quantized", "float", 32, scale_dtype="torch.uint8"),
        P(mxfp4, "weight_packed"),
        "mxfp4",
    ),
    "modelopt-nvfp4": Scheme(modelopt("modelopt_fp4", "NVFP4"), P(nvfp4, True), "nvfp4"),
    "compressed-nvfp4": Scheme(
        compressed_4bit("nvfp4-pack-quantized", "float", 16, "tensor_group"), P(nvfp4, False), "nvfp4"
    ),
    "compressed-int4": Scheme(
        compressed_4bit("pack-quantized", "int", 32), P(int4, "compressed", 32, True), "int4"
    ),
    "compressed-int4-asymmetric": Scheme(
        compressed_4bit("pack-quantized", "int", 128, symmetric=False),
        P(int4, "compressed", 128, False),
        "int4",
    ),
    "gptq": Scheme(GPTQ, P(int4, "gptq", 64, True), "int4"),
    "awq": Scheme(
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
        P(int4, "awq", 128, False),
        "int4",
    ),
}


def swiglu(gate, up):
    return functional.silu(gate) * up


class Checkpoint:
    """`tensors` are by expert, projection and name."""

    def __init__(self, scheme, seed=0, is_gated=True, intermediate=INTERMEDIATE):
        torch.manual_seed(seed)
        self.scheme, self.tensors, self.values, self.biases = scheme, {}, {}, {}
        shapes = {"gate_proj": (intermediate, HIDDEN)} if is_gated else {}
        shapes |= {"up_proj": (intermediate, HIDDEN), "down_proj": (HIDDEN, intermediate)}
        for expert in range(EXPERTS):
            for projection, shape in shapes.items():
                stored, self.values[expert, projection] = scheme.matrix(*shape)
                self.tensors |= {
                    (expert, projection, name): each.contiguous() for name, each in stored.items()
                }

    def add_biases(self):
        self.biases = {key: torch.randn(len(each)).bfloat16() for key, each in self.values.items()}
        self.tensors |= {(*key, "bias"): each for key, each in self.biases.items()}
        return self

    def stacked(self, name):
        """As gpt-oss has them: gate and up, with their rows in turn, and down."""
        gate, up, down = (
            torch.stack([self.tensors[expert, projection, name] for expert in range(EXPERTS)])
            for projection in ("gate_proj", "up_proj", "down_proj")
        )
        return torch.stack([gate, up], 2).flatten(1, 2), down

    def reference(self, x, weights, ids, activation=swiglu, weight_on_input=False):
        def linear(rows, *key):
            return rows @ self.values[key].T + self.biases.get(key, 0)

        x, weights, ids = x.float().cpu(), weights.cpu(), ids.cpu()
        result = torch.zeros_like(x)
        for expert in range(EXPERTS):
            share = (weights * (ids == expert)).sum(1, keepdim=True)
            rows = x * share if weight_on_input else x
            first = [
                linear(rows, expert, each)
                for each in ("gate_proj", "up_proj")
                if (expert, each) in self.values
            ]
            result += (share != 0 if weight_on_input else share) * linear(
                activation(*first), expert, "down_proj"
            )
        return result
