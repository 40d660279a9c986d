"""Checkpoints that the producers' own packages write, against what those packages say that they hold."""

import copy
import json

import pytest
import raggedmm
import torch
import transformers
from raggedmm.cli import main
from safetensors.torch import load_file, save_file
from torch import nn

raggedmm.register_transformers()
PREFIX = "model.layers.0.mlp.experts"
EXPERTS, HIDDEN = 4, 256
TOKENS = torch.arange(24)[None]


def plain_model():
    """Every token takes every expert, so that no rounding changes a choice."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=64, hidden_size=HIDDEN, moe_intermediate_size=256, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=2, num_experts=EXPERTS, num_experts_per_tok=EXPERTS,
        initializer_range=0.05, architectures=["Qwen3MoeForCausalLM"],
    )  # fmt: skip
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def saved_plain(folder):
    """Its tensors as Transformers saves them, with a matrix for each expert."""
    plain_model().save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def linears_in(tensors):
    for name, weight in list(tensors.items()):
        if name.endswith("_proj.weight"):
            linear = nn.Linear(*weight.shape[::-1], bias=False)
            linear.weight = nn.Parameter(weight.clone(), requires_grad=False)
            yield name.removesuffix(".weight"), linear


def model_with(values, folder):
    """An FP32 model of those values. It uses the folder, while that holds a plain config."""
    save_file(
        {name: each.float().contiguous() for name, each in values.items()}, folder / "model.safetensors"
    )
    return copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


def overwrite(folder, tensors, quantization=None):
    (folder / "model.safetensors").unlink()
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    if quantization:
        config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
        (folder / "config.json").write_text(json.dumps(config))


# Each of these writes a checkpoint into the folder, and returns a model that computes what it holds.


def by_compressed_tensors(folder, preset):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    tensors, tree = saved_plain(folder), nn.Module()
    for name, linear in linears_in(tensors):
        owner = tree
        for part in name.split(".")[:-1]:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        tree.set_submodule(name, linear)
        del tensors[f"{name}.weight"]
    quantization.apply_quantization_config(
        tree, quantization.QuantizationConfig(config_groups={preset: ["Linear"]})
    )
    linears = {name: each for name, each in tree.named_modules() if isinstance(each, nn.Linear)}
    for linear in linears.values():
        weight, scheme = linear.weight, linear.quantization_scheme.weights
        rows, columns = (*linear.weight_scale.shape, 1)[:2]
        blocks = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        global_scale = None
        if hasattr(linear, "weight_global_scale"):
            global_scale = linear.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme, global_scale)
        linear.weight_scale.data.copy_(scale.view_as(linear.weight_scale))
        linear.weight_zero_point.data.copy_(zero_point.view_as(linear.weight_zero_point))
    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    stored = copy.deepcopy(tree.state_dict())
    compressor.decompress_model(tree)
    reference = model_with(
        tensors | {f"{name}.weight": each.weight for name, each in linears.items()}, folder
    )
    overwrite(folder, tensors | stored)
    compressor.update_config(folder)
    return reference


def by_modelopt(folder, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = mtq.quantize(plain_model(), getattr(mtq, recipe), lambda model: model(TOKENS))
    reference = copy.deepcopy(model)
    mtq.disable_quantizer(reference, "*input_quantizer*")
    export_hf_checkpoint(model, export_dir=folder)
    return reference if recipe.startswith(("FP8", "INT8")) else dequantized_by_modelopt(folder, recipe)


def dequantized_by_modelopt(folder, recipe):
    """It simulates formats with small blocks only on a GPU."""
    from modelopt.torch.quantization import qtensor

    kind = getattr(qtensor, recipe.partition("_")[0] + "QTensor")
    stored, values = load_file(folder / "model.safetensors"), saved_plain(folder / "plain")
    for name in [name for name in values if f"{name}_scale" in stored]:
        scales = {"scale": stored[f"{name}_scale"], "double_scale": stored.get(f"{name}_scale_2")}
        blocks = {-1: 16 if "NVFP4" in recipe else 32}
        dequantized = kind(values[name].shape, torch.float32, stored[name]).dequantize(
            **scales, block_sizes=blocks
        )
        assert error_of(dequantized, values[name]) < 0.15
        values[name] = dequantized
    return model_with(values, folder / "plain")


def by_transformers(folder, block, is_original_format):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    # Its quantizer will not start without a GPU, but the operations that it applies run anywhere.
    quantizer = FineGrainedFP8HfQuantizer(transformers.FineGrainedFP8Config(weight_block_size=block))
    plain_model().save_pretrained(folder, save_original_format=is_original_format)
    tensors = load_file(folder / "model.safetensors")
    values = dict(tensors)
    for name in [name for name in tensors if name.removesuffix(".weight").endswith("_proj")]:
        parts = Fp8Quantize(quantizer).convert({name: [tensors[name]]})
        values[name] = Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), output_dtype=torch.float32)
        tensors |= parts
    reference = model_with(values, folder)
    overwrite(folder, tensors, quantizer.quantization_config.to_dict())
    return reference


def ranges_of(weight, group_of_column, is_symmetric):
    """The scales and zero points, [N, groups]. Some of the latter are zero, which GPTQ stores awkwardly."""
    groups = weight.float()[:, group_of_column.argsort()].unflatten(1, (int(group_of_column.max()) + 1, -1))
    low, high = groups.amin(2), groups.amax(2)
    if is_symmetric:
        return (high.maximum(-low) / 7).half().float(), torch.full_like(low, 8)
    scale = ((high - low) / 14).half().float()
    return scale, (-low / scale).ceil().clamp(0, 15)


def by_gptqmodel(folder, **settings):
    import gptqmodel
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config = gptqmodel.QuantizeConfig(bits=4, offload_to_disk=False, **settings)
    config.meta_set_versionable("quantizer", [f"gptqmodel:{gptqmodel.__version__}"])
    tensors = saved_plain(folder)
    values = dict(tensors)
    for name, linear in linears_in(tensors):
        rows, columns = linear.weight.shape
        g_idx = torch.arange(columns, dtype=torch.int32) // (config.group_size % (columns + 1))
        g_idx = g_idx[torch.randperm(columns)] if config.desc_act else g_idx
        linear.weight[3, g_idx == 0] = linear.weight[3, g_idx == 0].abs()
        packed = TorchLinear(4, config.group_size, config.sym, config.desc_act, columns, rows)
        packed.pack_original(linear.float(), *ranges_of(linear.weight, g_idx, config.sym), g_idx)
        reader = copy.deepcopy(packed)
        reader.post_init()
        values[f"{name}.weight"] = reader.dequantize_weight().T
        if config.format == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        del tensors[f"{name}.weight"]
        tensors |= packed.state_dict(prefix=f"{name}.")
    reference = model_with(values, folder)
    overwrite(folder, tensors, config.to_dict())
    return reference


def by_autoawq(folder, group_size):
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    tensors = saved_plain(folder)
    values = dict(tensors)
    for name, linear in linears_in(tensors):
        scale, zeros = ranges_of(linear.weight, torch.arange(linear.in_features) // group_size, False)
        packed = WQLinear_GEMM.from_linear(linear.float(), 4, group_size, scales=scale.T, zeros=zeros.T)
        values[f"{name}.weight"] = dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales, 4, group_size
        ).T
        del tensors[f"{name}.weight"]
        tensors |= packed.state_dict(prefix=f"{name}.")
    reference = model_with(values, folder)
    overwrite(folder, tensors, AwqConfig(q_group_size=group_size).to_transformers_dict())
    return reference


def case(write, outcome, *arguments, **keywords):
    name = " ".join(map(str, [write.__name__.removeprefix("by_"), *arguments, *keywords.items()]))
    return pytest.param(lambda folder: write(folder, *arguments, **keywords), outcome, id=name)


CASES = [
    case(by_transformers, "fp8_128x128", (128, 128), True),
    case(by_transformers, "fp8_128x128", (128, 128), False),
    case(by_transformers, "fp8_row", None, True),
    case(by_transformers, "fp8_row", None, False),
    case(by_compressed_tensors, "fp8_row", "FP8"),
    case(by_compressed_tensors, "fp8_row", "FP8_DYNAMIC"),
    case(by_compressed_tensors, "fp8_128x128", "FP8_BLOCK"),
    case(by_compressed_tensors, "mxfp8", "MXFP8"),
    case(by_compressed_tensors, "mxfp4", "MXFP4A16"),
    case(by_compressed_tensors, "nvfp4", "NVFP4"),
    case(by_compressed_tensors, "int4", "W4A16"),
    case(by_compressed_tensors, "int4", "W4A16_ASYM"),
    case(by_modelopt, "fp8_row", "FP8_DEFAULT_CFG"),
    case(by_modelopt, "fp8_row", "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    case(by_modelopt, "fp8_128x128", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    case(by_modelopt, "mxfp8", "MXFP8_DEFAULT_CFG"),
    case(by_modelopt, "mxfp4", "MXFP4_DEFAULT_CFG"),
    case(by_modelopt, "nvfp4", "NVFP4_DEFAULT_CFG"),
    case(by_modelopt, "nvfp4", "NVFP4_EXPERTS_ONLY_CFG"),
    case(by_gptqmodel, "int4", group_size=128, sym=True, desc_act=False),
    case(by_gptqmodel, "int4", group_size=-1, sym=True, desc_act=False),
    case(by_gptqmodel, "int4", group_size=32, sym=False, desc_act=True),
    case(by_gptqmodel, "int4", group_size=64, sym=False, desc_act=False, format="gptq_v2"),
    case(by_autoawq, "int4", 64),
]


def error_of(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


@pytest.mark.parametrize(("write", "format"), CASES)
@torch.no_grad()
def test_what_a_producer_writes_is_read(write, format, tmp_path, capsys):
    reference = write(tmp_path)
    x, weights = torch.randn(9, HIDDEN).bfloat16(), torch.rand(9, EXPERTS).bfloat16()
    ids = torch.arange(EXPERTS).expand(9, -1)
    expected = reference.model.layers[0].mlp.experts(x.to(reference.dtype), ids, weights.to(reference.dtype))
    for ranks in (1, 2):
        shares = [raggedmm.load_experts(tmp_path, PREFIX, shard=(rank, ranks)) for rank in range(ranks)]
        assert shares[0]["down"].format == format
        assert (
            error_of(sum(raggedmm.moe_experts(x, ids, weights, **each) for each in shares), expected) < 0.012
        )

    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.bfloat16, experts_implementation="raggedmm"
    )
    assert model.model.layers[0].mlp.experts.quantized_down_proj().format == format
    with raggedmm.record_launches() as launches:
        assert error_of(model(TOKENS).logits, reference(TOKENS).logits) < 0.018
    assert launches

    assert main(["inspect", str(tmp_path)]) == 0
    assert format in capsys.readouterr().out


@pytest.mark.parametrize(
    ("write", "message"),
    [
        case(by_compressed_tensors, "num_bits=8, type='int'", "W8A8"),
        case(by_compressed_tensors, "num_bits=8, type='int'", "W8A16"),
        case(by_modelopt, "quant_algo='W8A16'", "INT8_WEIGHT_ONLY_CFG"),
    ],
)
def test_what_no_format_holds_is_refused(write, message, tmp_path):
    write(tmp_path)
    with pytest.raises(ValueError, match=message):
        raggedmm.load_experts(tmp_path, PREFIX)
    with pytest.raises(ValueError, match=message):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="raggedmm")
