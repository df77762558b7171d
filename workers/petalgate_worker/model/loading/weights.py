"""Fills transformers' modules from a weight source, one tensor at a time."""

import torch
from torch import nn

from petalgate_common.errors import StartupError
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement
from petalgate_worker.model.layers.dense import fastest_linear
from petalgate_worker.model.layers.experts import Experts, PackedRouter
from petalgate_worker.model.layers.fusion import LinearFactory, fuse
from petalgate_worker.model.layers.native_layer import native_layer
from petalgate_worker.model.layers.packed import PackedEmbedding, PackedLinear
from petalgate_worker.model.layers.quantized import Nf4Linear, int8_linear

_KERNELS: dict[str, LinearFactory] = {"none": fastest_linear, "int8": int8_linear, "nf4": Nf4Linear}


def load_module(architecture: Architecture, name: str, placement: Placement) -> nn.Module:
    def load(module: nn.Module, name: str) -> nn.Module:
        filled = _fill(architecture, module, name, placement)
        return native_layer(filled) or fuse(filled, _KERNELS[placement.quantize])

    module = architecture.empty_module(name)
    mixtures = {path: part for path, part in module.named_modules() if isinstance(part, Experts)}
    for path in mixtures:
        module.set_submodule(path, Experts())
    module = load(module, name)
    # One expert at a time, so that a block never has to fit in memory before it is quantised.
    for path, experts in mixtures.items():
        module.set_submodule(
            path, Experts(load(part, f"{name}.{path}.{i}") for i, part in enumerate(experts))
        )
    return module


def read_tensor(
    architecture: Architecture, name: str, shape: torch.Size, placement: Placement
) -> torch.Tensor:
    stored = architecture.checkpoint.read(architecture.tensor(name, shape))
    return stored.to(placement.device, placement.dtype, copy=True)


def _fill(architecture: Architecture, module: nn.Module, name: str, placement: Placement) -> nn.Module:
    """The module with its weights, or what stands in for it where its matrix stays packed."""
    packed = None
    for key, empty in list(module.named_parameters(recurse=False)):
        if method := architecture.linear_method(f"{name}.{key}", empty.shape):
            if placement.quantize != "none":
                raise StartupError(
                    "--quantize is for unquantised safetensors files, and the weights of "
                    f"{architecture.checkpoint.name} stay as they are stored; leave it out"
                )
            packed = method.load().to(placement.device)
        else:
            tensor = read_tensor(architecture, f"{name}.{key}", empty.shape, placement)
            setattr(module, key, nn.Parameter(tensor, requires_grad=False))
    for key, child in list(module.named_children()):
        setattr(module, key, _fill(architecture, child, f"{name}.{key}", placement))
    if packed is None:
        return module
    if isinstance(module, nn.Linear):
        return PackedLinear([packed], None if module.bias is None else module.bias.data)
    if isinstance(module, nn.Embedding):
        return PackedEmbedding(packed, placement.dtype)
    return PackedRouter(module, PackedLinear([packed]))
