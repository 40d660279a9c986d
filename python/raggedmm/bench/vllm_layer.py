"""One of vLLM's own MoE layers, outside an engine."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm import distributed
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import layer as factories
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.v1.worker.workspace import init_workspace_manager

_PREFIX = "model.layers.0.mlp.experts"


@contextlib.contextmanager
def process_groups(folder: Path, device: torch.device, rank: int = 0, ranks: int = 1) -> Iterator[None]:
    """The ranks meet in `folder`."""
    with set_current_vllm_config(new_config(device)):
        distributed.init_distributed_environment(ranks, rank, (folder / "ranks").as_uri(), rank, "gloo")
        distributed.initialize_model_parallel(ranks, backend="gloo")
    init_workspace_manager(device)
    try:
        yield
    finally:
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


def new_config(device: torch.device, moe_backend: str = "auto") -> Any:
    config = VllmConfig(device_config=DeviceConfig(device.type))
    config.kernel_config.moe_backend = moe_backend
    return config


class VllmLayer:
    """`quantization` is a checkpoint's quantization_config, and `keywords` are for vLLM's FusedMoE."""

    def __init__(self, config: Any, quantization: dict[str, Any] | None, **keywords: Any) -> None:
        self.config = config
        make = getattr(factories, "FusedMoEFactory", None) or factories.FusedMoE
        with set_current_vllm_config(config), torch.device(config.device_config.device):
            if quantization is not None:
                parser = get_quantization_config(quantization["quant_method"])
                keywords["quant_config"] = parser.from_config(dict(quantization))
            self.runner = make(prefix=_PREFIX, **{"params_dtype": torch.bfloat16} | keywords)
        self.experts = self.runner.routed_experts

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Their names are those after the experts' prefix in a checkpoint."""
        with set_current_vllm_config(self.config):
            for _ in self.runner.load_weights(tensors):
                pass

    def finish_loading(self) -> None:
        with set_current_vllm_config(self.config):
            self.experts.quant_method.process_weights_after_loading(self.experts)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with (
            set_current_vllm_config(self.config),
            set_forward_context(None, self.config),
            torch.inference_mode(),
        ):
            yield
