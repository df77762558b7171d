"""Fills transformers' modules from safetensors files, one tensor at a time."""

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from petalgate_proto.process import StartupError
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement
from petalgate_worker.model.fusion import Kernel, fuse
from petalgate_worker.model.linear import fastest
from petalgate_worker.model.quantized import Nf4, int8

_KERNELS: dict[str, Kernel] = {"none": fastest, "int8": int8, "nf4": Nf4}


def load_module(architecture: Architecture, name: str, placement: Placement) -> nn.Module:
    module = architecture.empty(name)
    state = {
        key: read_tensor(architecture, f"{name}.{key}", empty.shape, placement)
        for key, empty in module.state_dict().items()
    }
    module.load_state_dict(state, assign=True)
    state.clear()
    return fuse(module.requires_grad_(False), _KERNELS[placement.quantize])


def read_tensor(
    architecture: Architecture, name: str, shape: torch.Size, placement: Placement
) -> torch.Tensor:
    checkpoint = architecture.checkpoint
    path = checkpoint.require(checkpoint.shard_of(name))
    try:
        # The file is mapped anew for each tensor, so the pages that were read do not pile up.
        with safe_open(path, framework="pt") as file:
            tensor: torch.Tensor = file.get_tensor(name).to(placement.device, placement.dtype, copy=True)
    except (SafetensorError, OSError) as error:
        raise StartupError(
            f"cannot read {name} from {path}: {error}; get a fresh copy of the file"
        ) from error
    if tensor.shape != shape:
        raise StartupError(
            f"{name} in {path} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}"
        )
    return tensor
