"""Fills transformers' modules from safetensors files, one tensor at a time."""

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from petalgate_proto.process import StartupError
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement
from petalgate_worker.model.families import refusal
from petalgate_worker.model.layers.dense import fastest
from petalgate_worker.model.layers.experts import Experts
from petalgate_worker.model.layers.fusion import Kernel, fuse
from petalgate_worker.model.layers.quantized import Nf4, int8

_KERNELS: dict[str, Kernel] = {"none": fastest, "int8": int8, "nf4": Nf4}


def load_module(architecture: Architecture, name: str, placement: Placement) -> nn.Module:
    def fill(module: nn.Module, name: str) -> nn.Module:
        state = {
            key: read_tensor(architecture, f"{name}.{key}", empty.shape, placement)
            for key, empty in module.state_dict().items()
        }
        module.load_state_dict(state, assign=True)
        state.clear()
        return fuse(module.requires_grad_(False), _KERNELS[placement.quantize])

    module = architecture.empty(name)
    mixtures = {path: part for path, part in module.named_modules() if isinstance(part, Experts)}
    for path in mixtures:
        module.set_submodule(path, Experts())
    module = fill(module, name)
    # One expert at a time, so that a block never has to fit in memory before it is quantised.
    for path, experts in mixtures.items():
        module.set_submodule(
            path, Experts(fill(part, f"{name}.{path}.{i}") for i, part in enumerate(experts))
        )
    return module


def read_tensor(
    architecture: Architecture, name: str, shape: torch.Size, placement: Placement
) -> torch.Tensor:
    checkpoint = architecture.checkpoint
    spellings = architecture.spellings(name, shape[0])
    path = checkpoint.require(checkpoint.shard_of(*spellings))
    try:
        # The file is mapped anew for each tensor, so the pages that were read do not pile up.
        with safe_open(path, framework="pt") as file:
            stored = min(spellings.keys() & file.keys(), key=list(spellings).index, default=None)
            if stored is None:
                raise checkpoint.lacks(name)
            part = spellings[stored]
            tensor: torch.Tensor = file.get_slice(stored)[part] if part else file.get_tensor(stored)
            if not tensor.is_floating_point() or tensor.itemsize < 2:
                raise refusal(checkpoint, f"its weights are already quantised ({stored} is {tensor.dtype})")
            tensor = tensor.to(placement.device, placement.dtype, copy=True)
    except (SafetensorError, OSError) as error:
        raise StartupError(
            f"cannot read {name} from {path}: {error}; get a fresh copy of the file"
        ) from error
    if tensor.shape != shape:
        raise StartupError(
            f"{name} in {path} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}"
        )
    return tensor
