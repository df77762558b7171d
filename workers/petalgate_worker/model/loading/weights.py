"""Fills copies of a skeleton's modules from a weight source, one tensor at a time."""

import functools
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import nn

from petalgate_common.errors import StartupError
from petalgate_worker.model.attention.latent import LatentProjection
from petalgate_worker.model.block_formats import FLOAT_FORMATS, PackedWeight
from petalgate_worker.model.device import Placement
from petalgate_worker.model.gpu.cards import on_cpu, on_gpu
from petalgate_worker.model.layers.batch_invariance import use_batch_invariant_activations
from petalgate_worker.model.layers.dense import fastest_linear
from petalgate_worker.model.layers.experts import (
    GroupedLinear,
    PerExpertLinear,
    StackedExperts,
    grouped_linear,
    stack,
)
from petalgate_worker.model.layers.fusion import LinearFactory, fuse
from petalgate_worker.model.layers.native_layer import native_layer
from petalgate_worker.model.layers.packed import OpaqueMatrix, PackedLinear, ReorderedLinear
from petalgate_worker.model.layers.quantized import (
    Nf4Linear,
    computes_in_integers,
    int8_linear,
    pack_matrix,
    packed_linear,
)
from petalgate_worker.model.loading.gguf.split_matrix import SplitMatrix
from petalgate_worker.model.loading.source import LinearMethod
from petalgate_worker.model.tracing.shell import Shell
from petalgate_worker.model.tracing.skeleton import TransposedLinear, copy_module, set_tensor, stored_tensors
from petalgate_worker.model.tracing.traced_model import TracedModel

_KERNELS: dict[str, LinearFactory] = {"none": fastest_linear, "int8": int8_linear, "nf4": Nf4Linear}


def load_module(architecture: TracedModel, name: str, placement: Placement) -> nn.Module:
    """A layer, or any other module of the model, by its name in transformers."""
    gpu, make_linear = on_gpu(placement.device), _KERNELS[placement.quantize]
    if gpu and placement.quantize != "none":
        make_linear = functools.partial(packed_linear, placement.quantize)
    loader = _Loader(architecture, placement, make_linear)
    filled = loader.fill(copy_module(architecture.skeleton.get_submodule(name)), name)
    return (None if gpu else native_layer(filled)) or fuse(filled, loader.make_linear)


def load_shells(architecture: TracedModel, placement: Placement, *parts: Collection[str]) -> list[Shell]:
    """A shell for each set of tensor names, which holds only those. A tied pair is held once."""

    def head_linear(linear: nn.Linear) -> nn.Module:
        # nf4 would cost the head too much precision, and int8 pays only where it also computes in integers.
        in_int8 = placement.quantize == "int8" and computes_in_integers(linear)
        return int8_linear(linear) if in_int8 else fastest_linear(linear)

    loader, shells = _Loader(architecture, placement, head_linear), []
    for names in parts:
        shells.append(Shell(architecture.skeleton, architecture.trace.layers_path))
        loader.wanted = names
        fuse(loader.fill(shells[-1].model, ""), loader.make_linear)
    return shells


def read_tensor(
    architecture: TracedModel, name: str, shape: torch.Size, placement: Placement
) -> torch.Tensor:
    stored = architecture.checkpoint.read(architecture.tensor(name, shape))
    # transformers keeps a few small tensors wide, such as the bias of DeepSeek's router.
    wide = architecture.skeleton._keep_in_fp32_modules_strict or ()
    kept = len(shape) == 1 and placement.dtype.itemsize < 4 and any(re.search(each, name) for each in wide)
    dtype = torch.float32 if kept else placement.dtype if stored.is_floating_point() else stored.dtype
    return stored.to(placement.device, dtype, copy=True)


class _Loader:
    """Loads one module, or a few shells."""

    def __init__(self, architecture: TracedModel, placement: Placement, make_linear: LinearFactory) -> None:
        self._architecture, self._placement, self._make_linear = architecture, placement, make_linear
        # For a shell: the names of the tensors that it holds.
        self.wanted: Collection[str] | None = None
        # A shell's matrices so far, for the head to share with the embedding.
        self._packed: dict[str, PackedWeight] = {}
        self._floats: list[torch.Tensor] = []

    def make_linear(self, linear: nn.Linear) -> nn.Module:
        shape = linear.weight.shape
        return self._described(self._make_linear(linear), shape)

    def fill(self, module: Any, path: str) -> nn.Module:
        """The module with its weights, or what stands in for it."""
        prefix = f"{path}." if path else ""
        if isinstance(module, StackedExperts):
            products = (self._experts(module, path, names) for names in (module.expanding, ("down_proj",)))
            module.load(*products, packed=self._architecture.packed)
            return module
        if isinstance(module, LatentProjection):
            dtype = self._architecture.storage_dtype(self._placement.dtype)
            module.load(self._stored(f"{path}.weight", module.weight.shape).to(self._placement.device, dtype))
            return module
        for key in module._non_persistent_buffers_set & dict(module.named_buffers(recurse=False)).keys():
            setattr(module, key, module.get_buffer(key).to(self._placement.device))
        for key, child in list(module.named_children()):
            setattr(module, key, self.fill(child, prefix + key))
        tensors = dict(stored_tensors(module))
        # The matrix comes last, since what replaces its module takes the bias along.
        for key in sorted(tensors, key=lambda key: key == "weight"):
            module = self._fill_tensor(module, key, prefix + key, tensors[key])
        filled: nn.Module = module
        return filled

    def _fill_tensor(self, module: Any, key: str, name: str, empty: torch.Tensor) -> nn.Module:
        architecture, placement, shape = self._architecture, self._placement, empty.shape
        opaque, transposed = None, isinstance(module, TransposedLinear)
        if self.wanted is not None and name not in self.wanted:
            if architecture.is_product(name, shape):
                opaque = OpaqueMatrix(shape, placement)
            else:
                dtype = placement.dtype if empty.is_floating_point() else empty.dtype
                zeros = torch.zeros(shape[-1:], dtype=dtype, device=placement.device)
                set_tensor(module, key, zeros.expand(shape))
        elif transposed and key == "weight":
            set_tensor(module, key, self._read(name, torch.Size(reversed(shape))).T.contiguous())
            module.__class__ = nn.Linear
        elif not (method := architecture.linear_method(module, name, shape)):
            set_tensor(module, key, self._read(name, shape))
        elif type(module) is nn.Linear:
            return self._described(self._packed_linear(method, module.bias), shape)
        else:
            opaque = OpaqueMatrix(shape, placement, self._load(method))
        if opaque:
            del module._parameters[key]
            setattr(module, key, opaque)
            if type(module) in (nn.Linear, TransposedLinear):
                module.__class__ = _AbsentLinear
        loaded: nn.Module = module
        return loaded

    def _packed_linear(self, method: LinearMethod, bias: torch.Tensor | None) -> nn.Module:
        if not isinstance(method, SplitMatrix) or bias is not None:
            return PackedLinear([self._load(method)], None if bias is None else bias.data)
        self._start_packed()
        parts, index = method.load_parts()
        device = self._placement.device
        return ReorderedLinear(PackedLinear([part.to(device) for part in parts]), index.to(device))

    def _experts(self, experts: StackedExperts, path: str, names: tuple[str, ...]) -> GroupedLinear:
        """The product with these projections of every expert, side by side."""
        shape, placement = dict(experts.tensors())[f"{names[0]}.weight"], self._placement
        modules = [[f"{path}.{index}.{name}" for name in names] for index in range(experts.count)]
        biases = None
        if experts.has_bias:
            biases = torch.stack(
                [torch.cat([self._read(f"{m}.bias", shape[:1]) for m in own]) for own in modules]
            )
        methods = [
            [self._architecture.linear_method(experts, f"{m}.weight", shape) for m in own] for own in modules
        ]
        if all(map(all, methods)):
            return grouped_linear(
                [self._stacked([*filter(None, each)]) for each in zip(*methods, strict=True)],
                biases,
                placement.dtype,
            )
        # One expert at a time, so that a block never has to fit in memory before it is quantised.
        matrices = (torch.cat([self._stored(f"{each}.weight", shape) for each in own]) for own in modules)
        if on_gpu(placement.device) and placement.quantize != "none":
            packed = (pack_matrix(placement.quantize, matrix.to(placement.device)) for matrix in matrices)
            return grouped_linear([stack(packed, experts.count)], biases, placement.dtype)
        if placement.quantize == "none" and placement.dtype in FLOAT_FORMATS:
            # The CPU kernel widens 16-bit weights as it reads them.
            as_stored = on_cpu(placement.device) and placement.dtype == torch.float32
            held = (
                m if as_stored and m.itemsize == 2 else m.to(placement.device, placement.dtype)
                for m in matrices
            )
            return grouped_linear(
                [stack(map(PackedWeight.from_floats, held), experts.count)], biases, placement.dtype
            )
        return PerExpertLinear(
            self._make_linear(
                _linear(matrix.to(placement.device, placement.dtype), None if biases is None else biases[i])
            )
            for i, matrix in enumerate(matrices)
        )

    def _stacked(self, methods: list[LinearMethod]) -> list[PackedWeight]:
        """A mapped file has them stacked already."""
        in_place = methods[0].mapped and on_cpu(self._placement.device)
        return list(map(self._load, methods)) if in_place else stack(map(self._load, methods), len(methods))

    def _load(self, method: LinearMethod) -> PackedWeight:
        self._start_packed()
        packed = self._packed.get(method.stored_name) or method.load().to(self._placement.device)
        if self.wanted is not None:
            self._packed[method.stored_name] = packed
        return packed

    def _start_packed(self) -> None:
        if self._placement.quantize != "none":
            raise StartupError(
                "--quantize is for unquantised safetensors files, and the weights of "
                f"{self._architecture.checkpoint.name} stay as they are stored; leave it out"
            )
        use_batch_invariant_activations()

    def _stored(self, name: str, shape: torch.Size) -> torch.Tensor:
        return self._architecture.checkpoint.read(self._architecture.tensor(name, shape))

    def _read(self, name: str, shape: torch.Size) -> torch.Tensor:
        tensor = read_tensor(self._architecture, name, shape, self._placement)
        # A tensor on `meta` has no values to compare.
        if self.wanted is not None and len(shape) == 2 and not tensor.is_meta:
            # The config alone cannot say so: a fine-tune may have trained a head and still call it tied.
            tensor = next((each for each in self._floats if torch.equal(each, tensor)), tensor)
            self._floats.append(tensor)
        return tensor

    def _described(self, linear: nn.Module, shape: torch.Size) -> nn.Module:
        """Some models ask a linear layer's weight for its type or device."""
        if not hasattr(linear, "weight"):
            vars(linear)["weight"] = _Description(shape, self._placement.dtype, self._placement.device)
        return linear


class _Description(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class _AbsentLinear(nn.Linear):
    """Its weight is in another process, so `fuse` leaves it alone."""


def _linear(weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Linear:
    linear = nn.Linear(1, 1, bias=bias is not None, device="meta")
    set_tensor(linear, "weight", weight)
    if bias is not None:
        set_tensor(linear, "bias", bias)
    return linear
