"""Runs a whole MoE block of Transformers as one call of `moe_block`."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raggedmm._moe.block import moe_block
from raggedmm.integrations.transformers import families
from raggedmm.integrations.transformers.block_call import BlockCall, NotFusable, block_call, unknown
from raggedmm.integrations.transformers.experts import cast, is_for_fp8, register_transformers
from raggedmm.integrations.transformers.fingerprints import fingerprint, fingerprint_of
from raggedmm.integrations.transformers.modules import experts_in
from raggedmm.integrations.transformers.recording import is_recording, recorded_index, recorders_of


class FusedBlocks(NamedTuple):
    """A model's MoE blocks, by their names in `named_modules`.

    Attributes:
        fused: Those that run as one call.
        refused: For each of the others, why it runs its own forward.
    """

    fused: list[str]
    refused: dict[str, str]


def fuse_blocks(model: nn.Module) -> FusedBlocks:
    """Makes each MoE block run as one call of `moe_block`, whenever that computes what the block does.

    A block decides anew in each call, so it follows hooks, adapters and settings that come or go later. The
    result says how things stand now; call this again to learn that later. No weight is copied or renamed.

    Raises:
        TypeError: The model is not a module.
        ValueError: It has no experts that run on raggedmm.
    """
    result = FusedBlocks([], {})
    blocks = _blocks_in(model)
    if not any(fingerprint_of(block.experts) == families.LLAMA4_EXPERTS for block in blocks.values()):
        experts_in(model)
    for name, block in blocks.items():
        if reason := _fuse(block):
            result.refused[name] = reason
        else:
            result.fused.append(name)
    return result


def unfuse_blocks(model: nn.Module) -> None:
    """Undoes `fuse_blocks`. The experts still run on raggedmm."""
    for block in _blocks_in(model).values():
        if isinstance(block, _FusedBlock):
            block.raggedmm_fuses = False
            if type(block) is _fused_class(block.raggedmm_stock):  # and FSDP has not derived another from it
                block.__class__ = block.raggedmm_stock


def _blocks_in(model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {type(model).__name__}, expected a torch.nn.Module")
    return {
        name: module for name, module in model.named_modules() if "experts" in dict(module.named_children())
    }


def _fuse(block: Any) -> str:
    """Returns why it runs its own forward for now, if it does."""
    if not isinstance(block, _FusedBlock):
        code = fingerprint_of(block)
        if code not in families.BLOCKS or "forward" in vars(block):
            return families.INEXPRESSIBLE.get(code, unknown("the block"))
        stock: Any = type(block)
        block.__class__ = _fused_class(stock)
    block.raggedmm_fuses = True
    try:
        _call_of(block, None)
    except (NotFusable, ValueError) as error:  # The second is that of experts that will raise it themselves.
        return str(error)
    return ""


class _FusedBlock:
    """Mixed into a block's class. A `forward` set on the block would tie DataParallel's replicas to it."""

    raggedmm_stock: Any
    raggedmm_fuses: bool

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle could not find the class by its name."""
        return _new_block, (self.raggedmm_stock,), self.raggedmm_stock.__getstate__(self)


def _new_block(stock: type) -> Any:
    return object.__new__(_fused_class(stock))


@functools.cache
def _fused_class(stock: Any) -> type:
    """It keeps the name, by which Transformers, PEFT and FSDP's policies know a class."""

    def forward(block: Any, *arguments: Any, **keywords: Any) -> Any:
        if block.raggedmm_fuses and arguments:
            try:
                call = _call_of(block, arguments[0])
            except NotFusable:
                pass
            else:
                return _run(block, call, arguments[0])
        return stock.forward(block, *arguments, **keywords)

    register_transformers()
    for function in (fingerprint, is_for_fp8, recorded_index):
        torch.compiler.assume_constant_result(function)
    members = {"forward": forward, "raggedmm_stock": stock, "__module__": stock.__module__}
    return type(stock.__name__, (_FusedBlock, stock), members)


def _call_of(block: Any, x: Tensor | None) -> BlockCall:
    return block_call(block, fingerprint(block.raggedmm_stock, block.raggedmm_stock.forward), x)


def _run(block: Any, call: BlockCall, hidden_states: Tensor) -> Any:
    row, logits = call.block, None
    x = cast(call.dtype, hidden_states.reshape(-1, hidden_states.shape[-1]))
    is_watched = call.recorders or (row.second_result == "logits" and recorders_of(block, 1))
    # Checkpointing repeats a call when nothing records any more, and both must save the same tensors.
    if is_watched and (torch.is_grad_enabled() or is_recording()):
        out, logits, _ = moe_block(x, return_routing=True, **call.keywords)
        logits = logits.float() if call.router.fp32 == "result" else logits
        for record in call.recorders:
            record(getattr(block, row.router), (hidden_states,), logits)
    else:
        out = moe_block(x, **call.keywords)
    out = cast(hidden_states.dtype, out if row.flattens else out.view(hidden_states.shape))
    if row.halves:
        out = out / 2
    if row.last:
        out = getattr(block, row.last)(out)
    return (out, logits if row.second_result == "logits" else None) if row.second_result else out
