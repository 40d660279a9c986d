"""Writes small checkpoints in each producer's layout. tests/producers has the producers themselves do so."""

import json
from collections.abc import Callable
from typing import NamedTuple

import torch
from quantized_harness import E8M0, values_of
from raggedmm import quantize
from safetensors.torch import save_file

PREFIX = "model.layers.0.mlp.experts"
EXPERTS, HIDDEN, FEATURES = 3, 128, 256
APART = ("gate_proj", "up_proj", "down_proj")


class Scheme(NamedTuple):
    format: str | None  # what it loads as
    store: Callable  # from a matrix to its tensors by suffix, and the values that they hold
    config: dict | None


def floats(format, scale_name, codes_name="weight", change=lambda scale: scale, **global_scale):
    def store(matrix):
        codes = quantize(matrix, format)
        tensors = {codes_name: codes.data, scale_name: change(codes.scale)}
        tensors |= {name: as_stored(codes.global_scale) for name, as_stored in global_scale.items()}
        return tensors, values_of(codes).float()

    return store


def packed(nibbles, sources=range(8)):
    """Along the last dimension. Nibble j of a word takes element sources[j] of its eight."""
    eights = nibbles.to(torch.uint8).unflatten(-1, (-1, 8))[..., list(sources)]
    return (eights[..., ::2] | eights[..., 1::2] << 4).contiguous().view(torch.int32).flatten(-2)


def integers(producer, group, is_symmetric=False, order=None):
    """`order` is "shared" if all matrices of a width have one, as gate and up do, or "own"."""

    def store(matrix):
        rows, columns = matrix.shape
        groups = torch.arange(columns, dtype=torch.int32) // (group or columns)
        if order:
            seed = columns if order == "shared" else int(torch.randint(2**31, ()))
            groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(seed))]
        scale = (0.005 + torch.rand(rows, columns // (group or columns)) / 64).half()
        zeros = torch.randint(*{"gptq": (1, 17)}.get(producer, (0, 16)), scale.shape)
        zeros = torch.full_like(zeros, 8) if is_symmetric else zeros
        codes = torch.randint(16, matrix.shape)
        values = (codes - zeros[:, groups]) * scale[:, groups].float()
        if producer == "compressed-tensors":
            tensors = {"weight_packed": packed(codes), "weight_scale": scale}
            tensors |= {} if is_symmetric else {"weight_zero_point": packed(zeros.T).T}
            tensors |= {"weight_g_idx": groups} if order else {}
            return tensors | {"weight_shape": torch.tensor(matrix.shape)}, values
        if producer == "awq":
            words = [packed(each.T, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros)]
            return {"qweight": words[0], "qzeros": words[1], "scales": scale.T}, values
        qzeros = packed(zeros.T - int(producer == "gptq")) - 0x11111111 * (producer == "gptqmodel")
        return {"qweight": packed(codes).T, "qzeros": qzeros, "scales": scale.T, "g_idx": groups}, values

    return store


def plain(matrix):
    return {"weight": matrix.bfloat16()}, matrix.bfloat16().float()


def as_bytes(scale):
    return scale.view(torch.uint8)


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


def gptq(group, **settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": False} | settings


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
SCHEMES = {
    "bf16": Scheme(None, plain, None),
    "fp8": Scheme("fp8_128x128", floats("fp8_128x128", "weight_scale_inv"), FP8),
    "fp8 tensor": Scheme(
        "fp8_row", floats("fp8_tensor", "weight_scale_inv", change=torch.atleast_2d), {"quant_method": "fp8"}
    ),
    "fp8 strips": Scheme(
        "fp8_1x128", floats("fp8_1x128", "weight_scale_inv"), FP8 | {"weight_block_size": [1, 128]}
    ),
    "mxfp8": Scheme("mxfp8", floats("mxfp8", "weight_scale_inv", change=as_bytes), {"quant_method": "mxfp8"}),
    "deepseek fp8": Scheme("fp8_128x128", floats("fp8_128x128", "scale"), FP8),
    "deepseek fp4": Scheme("mxfp4", floats("mxfp4", "scale", change=lambda scale: scale.view(E8M0)), FP8),
    "transformers fp4": Scheme("mxfp4", floats("mxfp4", "weight_scale_inv"), FP8),
    "compressed fp8": Scheme(
        "fp8_row",
        floats("fp8_row", "weight_scale", change=lambda scale: scale[:, None]),
        compressed(num_bits=8, type="float", strategy="channel"),
    ),
    "compressed nvfp4": Scheme(
        "nvfp4",
        floats("nvfp4", "weight_scale", "weight_packed", weight_global_scale=lambda scale: 1 / scale[None]),
        compressed(num_bits=4, type="float", strategy="tensor_group", group_size=16),
    ),
    "compressed int4": Scheme("int4", integers("compressed-tensors", 32, True), compressed(**INT4)),
    "compressed int4 reordered": Scheme(
        "int4", integers("compressed-tensors", 32, order="shared"), compressed(**INT4, symmetric=False)
    ),
    "modelopt fp8": Scheme(
        "fp8_row", floats("fp8_tensor", "weight_scale"), {"quant_method": "modelopt", "quant_algo": "FP8"}
    ),
    "modelopt fp8 blocks": Scheme(
        "fp8_128x128",
        floats("fp8_128x128", "weight_scale", change=lambda scale: scale[:, None, :, None]),
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
    ),
    "modelopt nvfp4": Scheme(
        "nvfp4",
        floats("nvfp4", "weight_scale", weight_scale_2=torch.clone),
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    ),
    "gptq": Scheme("int4", integers("gptq", 64), gptq(64)),
    "gptq symmetric rows": Scheme("int4", integers("gptq", 0, True), gptq(-1, sym=True)),
    "gptq v2": Scheme("int4", integers("gptq_v2", 128), gptq(128, checkpoint_format="gptq_v2")),
    "gptqmodel": Scheme("int4", integers("gptqmodel", 32), gptq(32, meta={"quantizer": ["gptqmodel:7.3.6"]})),
    "gptq reordered": Scheme("int4", integers("gptq", 32, order="own"), gptq(32, desc_act=True)),
    "awq": Scheme("int4", integers("awq", 64), {"quant_method": "awq", "bits": 4, "group_size": 64}),
}


def each_expert(scheme, names=APART, experts=EXPERTS, hidden=HIDDEN, features=FEATURES):
    """The tensors by their names after the prefix, and the values of each projection."""
    torch.manual_seed(0)
    tensors, values = {}, []
    for name in names:
        shape = (hidden, features) if name == names[-1] else (features, hidden)
        stored = [SCHEMES[scheme].store(torch.randn(shape) * (1 + each) / 24) for each in range(experts)]
        values.append(torch.stack([own for _, own in stored]))
        for expert, (parts, _) in enumerate(stored):
            tensors |= {f"{expert}.{name}.{suffix}": part for suffix, part in parts.items()}
    return tensors, values


def write(folder, tensors, quantization=None, prefix=PREFIX + ".", **config):
    folder.mkdir(exist_ok=True)
    named = {
        prefix + name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()
    }
    save_file(named, folder / "model.safetensors")
    config |= {"quantization_config": quantization} if quantization else {}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_scheme(folder, scheme, **sizes):
    tensors, values = each_expert(scheme, **sizes)
    write(folder, tensors, SCHEMES[scheme].config)
    return values


def values_in(loaded):
    """Those of gate_up and down, with their columns back in the model's order."""

    def of_one(weights, order):
        values = (weights.float() if torch.is_tensor(weights) else weights.dequantize(torch.float32)).cpu()
        return values if order is None else values.take_along_dim(order.cpu().argsort()[:, None], 2)

    gate_up, (first, last) = loaded["gate_up"], loaded.get("column_order", (None, None))
    parts = gate_up if isinstance(gate_up, tuple) else [gate_up]
    orders = first if isinstance(first, tuple) else [first] * len(parts)
    return torch.cat(list(map(of_one, parts, orders)), 1), of_one(loaded["down"], last)
