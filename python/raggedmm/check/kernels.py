"""A check for each GEMM kernel, by what it declares, and for the kernels round them."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import raggedmm
from raggedmm._bridge.library import Abilities, abilities
from raggedmm._bridge.tuning import plain_form
from raggedmm._gemm.product import product
from raggedmm._gemm.recipe import Recipe
from raggedmm._quant.formats import FORMATS
from raggedmm.check import reference
from raggedmm.check.reference import ENDS, ROWS, SIZES, exact, require_close

Check = tuple[str, Callable[[torch.device], None]]
_Formats = tuple[str | None, str]  # of the rows and of the weights

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_LAYOUTS = ("nt", "nn", "tn", "tt", "wgrad")
_COLUMNS, _DEPTH = 328, 672
# Rows of one-byte scales are whole words at this depth, and so are loaded by another path.
_ALIGNED_DEPTH = 2688


def checks(backend: str) -> Iterator[Check]:
    """Any GPU can run the portable kernels too."""
    if backend == "cpu":
        for name, dtype in _DTYPES.items():
            yield f"products, {name}", functools.partial(_products, dtype, _LAYOUTS, None)
        served = [(None, name) for name in FORMATS] + [
            (rows, weights) for rows, facts in FORMATS.items() for weights in facts.weights
        ]
        yield "quantized products", functools.partial(_quantized_products, served, True, None)
    else:
        for variant in abilities():
            if variant.backend in (backend, "portable"):
                yield variant.name, functools.partial(_check_variant, variant)
        yield "quantize gives the CPU's bytes", _quantizing
    yield "the layer", functools.partial(_layer, torch.bfloat16, None)
    yield "the FP8 layer", functools.partial(_quantized_layer, "fp8_1x128", "fp8_128x128", None)
    yield "the NVFP4 layer", functools.partial(_quantized_layer, "nvfp4", "nvfp4", None)
    yield "an FP8 training step", functools.partial(_layer, torch.bfloat16, None, recipe=raggedmm.BlockFP8())
    yield "an MXFP8 training step", functools.partial(_layer, torch.bfloat16, None, recipe=raggedmm.MXFP8())
    yield "the block", _block


def _check_variant(variant: Abilities, device: torch.device) -> None:
    """On two SMs a block takes many tiles, and so comes round to each of its buffers and barriers again."""
    for max_sms in (None, 2):
        with raggedmm.record_launches() as launches:
            _run(variant, raggedmm.Tuning(variant=variant.name, max_sms=max_sms), device)
        if variant.name not in [each.kernel for each in launches]:
            raise reference.MismatchError("other kernels ran in its place")


def _run(variant: Abilities, tuning: raggedmm.Tuning, device: torch.device) -> None:
    if variant.streams and not variant.formats:
        _layer(variant.dtype, tuning, device)
    elif variant.streams:
        _quantized_products(variant.formats, True, tuning, device, variant.dtype)
        _quantized_layer(
            *variant.formats[-1 if variant.formats[-1][0] is None else 0], tuning, device, variant.dtype
        )
    elif variant.formats and variant.is_fused:
        # Where it takes plain rows, the others reach it as those.
        for rows, weights in [each for each in variant.formats if each[0] is None] or variant.formats:
            _quantized_layer(rows, weights, tuning, device, variant.dtype)
    elif variant.formats:
        if "nt" in variant.layouts:
            _quantized_products(variant.formats, variant.backend != "sm100", tuning, device, variant.dtype)
        if "wgrad" in variant.layouts and ("fp8_1x128", "fp8_128x128") in variant.formats:
            _fp8_weight_gradients(tuning, device)
        if "wgrad" in variant.layouts and ("mxfp8", "mxfp8") in variant.formats:
            _mxfp8_weight_gradients(tuning, device)
        if "nn" in variant.layouts:
            _input_gradients(
                [weights for rows, weights in variant.formats if rows is None], tuning, device, variant.dtype
            )
    elif variant.is_fused:
        _layer(variant.dtype, tuning, device)
    else:
        _products(variant.dtype, tuple(variant.layouts), tuning, device)


def _products(
    dtype: torch.dtype, layouts: tuple[str, ...], tuning: raggedmm.Tuning | None, device: torch.device
) -> None:
    def placed(values: Tensor, is_transposed: bool) -> Tensor:
        return values.mT.contiguous().to(device, dtype).mT if is_transposed else values.to(device, dtype)

    for layout in layouts:
        offs: Tensor | None = torch.tensor(ENDS, device=device)
        if layout == "wgrad":
            a, b = exact(264, ROWS), exact(ROWS, _COLUMNS)
            expected = reference.by_depth(a, b)
        elif layout[0] == "t":
            a, b, offs = exact(2, 264, _DEPTH), exact(2, _DEPTH, _COLUMNS), None
            expected = a @ b
        else:
            a, b = exact(ROWS, _DEPTH), exact(len(SIZES), _DEPTH, _COLUMNS)
            expected = reference.by_rows(a, b)
        a, b = placed(a, layout[0] != "n"), placed(b, layout[1] == "t")
        for out_dtype in (dtype, torch.float32):
            result = raggedmm.grouped_mm(a, b, offs=offs, out_dtype=out_dtype, tuning=tuning)
            require_close(f"{layout} into {out_dtype}", result, expected)
        if b.dim() == 3 and offs is not None:
            require_close(
                f"{layout}, as a list", raggedmm.grouped_mm(a, list(b), offs=offs, tuning=tuning), expected
            )


def _quantized(values: Tensor, format: str, dtype: torch.dtype) -> raggedmm.QuantizedTensor:
    """Integers get zero points where their rows are long enough for larger groups."""
    if not FORMATS[format].is_integer:
        return raggedmm.quantize(values, format)
    group_size = math.gcd(values.shape[-1], 128)
    return raggedmm.quantize(values.to(dtype), format, group_size=group_size, symmetric=group_size < 128)


def _quantized_products(
    formats: list[_Formats],
    takes_prepared: bool,
    tuning: raggedmm.Tuning | None,
    device: torch.device,
    dtype: torch.dtype = torch.bfloat16,
) -> None:
    for (of_rows, of_weights), (columns, depth) in itertools.product(
        formats, ((_COLUMNS, _DEPTH), (72, _ALIGNED_DEPTH))
    ):
        x = (torch.randn(ROWS, depth) * (0.5 + torch.rand(ROWS, 1))).to(dtype)
        stored = torch.randn(len(SIZES), columns, depth) * (0.5 + torch.rand(columns, 1))
        rows = x if of_rows is None else raggedmm.quantize(x, of_rows)
        weights = _quantized(stored, of_weights, dtype)
        values = rows.float() if isinstance(rows, Tensor) else rows.dequantize(torch.float32)
        expected = reference.by_rows(values, weights.dequantize(torch.float32).mT)
        for each in (weights.to(device), weights.to(device).prepare())[: 1 + takes_prepared]:
            result = raggedmm.grouped_mm(rows.to(device), each.mT, offs=ENDS, tuning=tuning)
            require_close(f"{of_rows or dtype} by {of_weights}, K = {depth}", result, expected, 2**-7)


def _input_gradients(
    formats: list[str], tuning: raggedmm.Tuning, device: torch.device, dtype: torch.dtype
) -> None:
    for format in formats:
        grad = torch.randn(ROWS, _COLUMNS).to(dtype)
        stored = torch.randn(len(SIZES), _COLUMNS, _DEPTH) * (0.5 + torch.rand(_COLUMNS, 1))
        weights = _quantized(stored, format, dtype)
        expected = reference.by_rows(grad.float(), weights.dequantize(torch.float32))
        for each in (weights.to(device), weights.to(device).prepare()):
            call = {"mat_a": grad.to(device), "mat_b": each, "offs": list(ENDS), "tuning": plain_form(tuning)}
            require_close(f"the input gradient from {format}", product(call), expected, 2**-7)


def _fp8_weight_gradients(tuning: raggedmm.Tuning, device: torch.device) -> None:
    """The groups end inside blocks."""
    a = raggedmm.quantize(torch.randn(264, ROWS) * (0.5 + torch.rand(264, 1)), "fp8_1x128")
    for format, out_dtype in (("fp8_1x128", torch.bfloat16), ("fp8_128x128", torch.float32)):
        b = raggedmm.quantize(torch.randn(_COLUMNS, ROWS) * (0.5 + torch.rand(_COLUMNS, 1)), format)
        result = raggedmm.grouped_mm(
            a.to(device), b.to(device).mT, offs=ENDS, out_dtype=out_dtype, tuning=tuning
        )
        expected = reference.by_depth(a.dequantize(torch.float32), b.dequantize(torch.float32).mT)
        require_close(f"the weight gradient by {format}", result, expected, 2**-7)


def _mxfp8_weight_gradients(tuning: raggedmm.Tuning, device: torch.device) -> None:
    """Each block of rows has a size of its own, so that a wrong scale shows."""
    sizes = 2.0 ** (torch.arange(ROWS)[:, None] // 32 % 3)
    grad, x = exact(ROWS, 264) * sizes, exact(ROWS, _COLUMNS) * sizes.flip(0)
    (a, ends), (b, _) = (raggedmm.quantize_columns(each.to(device), "mxfp8", offs=ENDS) for each in (grad, x))
    for out_dtype in (torch.bfloat16, torch.float32):
        result = raggedmm.grouped_mm(a.mT, b, offs=ends, out_dtype=out_dtype, tuning=tuning)
        require_close(f"the MXFP8 weight gradient into {out_dtype}", result, reference.by_depth(grad.mT, x))


def _layer_inputs(dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    """The ids, and then x, the router weights, gate_up and down."""
    tokens, experts, hidden, features = 300, 3, 256, 192
    values = [
        torch.randn(tokens, hidden),
        torch.rand(tokens, 2),
        torch.randn(experts, 2 * features, hidden) / hidden**0.5,
        torch.randn(experts, hidden, features) / features**0.5,
    ]
    return torch.randint(-1, experts, (tokens, 2)), [each.to(dtype).float() for each in values]


def _layer(
    dtype: torch.dtype,
    tuning: raggedmm.Tuning | None,
    device: torch.device,
    recipe: Recipe | None = None,
) -> None:
    """A fused kernel suits one of the two orders of the weights."""
    ids, values = _layer_inputs(dtype)
    leaves = [each.clone().requires_grad_() for each in values]
    out = reference.layer(leaves[0], ids, *leaves[1:])
    grad = torch.randn_like(out).to(dtype)
    expected = [out, *torch.autograd.grad(out, leaves, grad.float())]
    for is_transposed in (False, True):
        own = [each.to(device, dtype) for each in values]
        own[2:] = [each.mT.contiguous().mT if is_transposed else each for each in own[2:]]
        x, weights, gate_up, down = (each.requires_grad_() for each in own)
        out = raggedmm.moe_experts(x, ids.to(device), weights, gate_up, down, tuning=tuning, recipe=recipe)
        found = [out, *torch.autograd.grad(out, own, grad.to(device))]
        names = (
            "the result",
            *[f"the gradient of {each}" for each in ("x", "topk_weights", "gate_up", "down")],
        )
        for name, actual, wanted in zip(names, found, expected, strict=True):
            require_close(name, actual, wanted, 2**-6 if recipe is None else 2**-3)


def _quantized_layer(
    of_rows: str | None,
    of_weights: str,
    tuning: raggedmm.Tuning | None,
    device: torch.device,
    dtype: torch.dtype = torch.bfloat16,
) -> None:
    ids, (x, weights, *stored) = _layer_inputs(dtype)
    gate_up, down = (_quantized(each, of_weights, dtype) for each in stored)
    first = gate_up.dequantize(torch.float32)
    if of_rows is None:  # as gpt-oss has them
        first = torch.cat((first[:, 0::2], first[:, 1::2]), dim=1)
    expected = reference.layer(x, ids, weights, first, down.dequantize(torch.float32))
    layer = functools.partial(
        raggedmm.moe_experts,
        x.to(device, dtype),
        ids.to(device),
        weights.to(device),
        gate_up.to(device),
        down.to(device),
        activation_format=of_rows,
        gate_up_order="gate_first" if of_rows else "interleaved",
    )
    result = layer(tuning=tuning)
    # FP8 inputs keep only 4 bits, and FP4 ones 2. So fusing must also change none.
    require_close(
        "the result", result, expected, 2**-6 if of_rows is None else 2 ** (1 - FORMATS[of_rows].bits / 2)
    )
    if tuning is not None and tuning.variant is not None and tuning.variant.startswith("sm100"):
        unfused = layer(tuning=raggedmm.Tuning(fuse_activation=False))
        require_close("the result, beside an unfused one", result, unfused.float().cpu(), 0)
    if of_rows is not None and FORMATS[of_rows].has_global_scale:
        _calibrated_layer(layer, tuning, expected, device)


def _calibrated_layer(
    layer: Callable[..., Tensor], tuning: raggedmm.Tuning | None, expected: Tensor, device: torch.device
) -> None:
    """Only with given scales can a product write NVFP4."""
    scales = torch.tensor([7.3, 41.0], device=device) / (6 * 448)
    result, unfused = (
        layer(tuning=each, activation_scales=scales)
        for each in (tuning, raggedmm.Tuning(fuse_activation=False))
    )
    require_close("the calibrated result", result, expected, 2**-1)
    require_close("the calibrated result, beside an unfused one", result, unfused.float().cpu(), 0)


def _block(device: torch.device) -> None:
    """A few tokens take other kernels than many, which must give the same bits."""
    _, (x, _, gate_up, down) = _layer_inputs(torch.bfloat16)
    router = exact(len(down), x.shape[1]) / 16
    own_x, *weights = (each.to(device, torch.bfloat16) for each in (x, router, gate_up, down))
    block = functools.partial(raggedmm.moe_block, top_k=2, shared=(weights[1][0], weights[2][0]))
    result, logits, (ids, shares, _) = block(own_x, *weights, return_routing=True)
    require_close("the logits", logits, x @ router.mT, 2**-16)
    best = logits.cpu().softmax(1).topk(2)
    require_close("the ids", ids, best.indices)
    require_close("the weights", shares, best.values / best.values.sum(1, keepdim=True), 2**-16)
    all_ids, all_shares = [
        torch.nn.functional.pad(each.cpu(), (0, 1), value=last) for each, last in ((ids, 0), (shares, 1))
    ]
    require_close("the result", result, reference.layer(x, all_ids, all_shares, gate_up, down), 2**-6)
    for tokens in (1, 9):
        require_close(f"a batch of {tokens}", block(own_x[:tokens], *weights), result[:tokens].cpu())


def _quantizing(device: torch.device) -> None:
    x = torch.randn(2, 200, _DEPTH) * torch.randn(2, 200, 1).mul(3).exp()
    for format in FORMATS:
        for values in (x, x.bfloat16()):
            found, wanted = raggedmm.quantize(values.to(device), format), raggedmm.quantize(values, format)
            require_close(f"{format}, codes", found.data.view(torch.uint8), wanted.data.view(torch.uint8))
            require_close(f"{format}, scales", found.scale.view(torch.uint8), wanted.scale.view(torch.uint8))
