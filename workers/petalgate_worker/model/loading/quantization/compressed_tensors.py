"""compressed-tensors, as llm-compressor writes it: groups of modules, each with its own type of weights."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import AfterValidator, Field, model_validator

from petalgate_worker.model.block_formats import integer_groups
from petalgate_worker.model.loading.quantization.config import (
    AnyCase,
    BlockShape,
    GroupSize,
    Options,
    QuantizationConfig,
    check_pattern,
)
from petalgate_worker.model.loading.quantization.fp8 import Fp8Matrix
from petalgate_worker.model.loading.quantization.method import (
    Codes,
    RepackedMatrix,
    integer_headers,
    unpack_codes,
)
from petalgate_worker.model.loading.quantization.mxfp4 import Mxfp4Matrix
from petalgate_worker.model.loading.quantization.stored import FLOATS, StoredModule
from petalgate_worker.model.loading.source import LinearMethod

_Format = Literal[
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
]
# A module's name, "re:" and a pattern for its start, or the name of a class.
_Target = Annotated[str, AfterValidator(lambda t: f"re:{check_pattern(t[3:])}" if t[:3] == "re:" else t)]


class _Weights(Options):
    ignored_keys: ClassVar = frozenset({"observer", "observer_kwargs", "scale_dtype", "zp_dtype"})

    num_bits: Literal[4, 8] = 8
    type: Annotated[Literal["int", "float"], AnyCase] = "int"
    symmetric: bool = True
    strategy: Annotated[Literal["tensor", "channel", "group", "block"], AnyCase] | None = None
    group_size: GroupSize = -1
    block_structure: BlockShape | None = None
    # Only the first three move columns between groups.
    actorder: Annotated[Literal[True, "group", "dynamic", False, "weight", "static"], AnyCase] = False

    @property
    def activation_order(self) -> bool:
        return self.actorder in (True, "group", "dynamic")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "int" and self.block_structure:
            raise ValueError("must have no block_structure for integers")
        if self.type == "float" and (not self.symmetric or self.activation_order):
            raise ValueError("must be symmetric, and have no actorder by group, for floats")
        if self.type == "float" and self.num_bits == 4 and self.group_size != 32:
            raise ValueError("must have a group_size of 32 for 4-bit floats, as MXFP4 has")
        return self


class _Group(Options):
    targets: list[_Target]
    format: _Format | None = None
    weights: _Weights | None = None
    input_activations: dict[str, Any] | None = None
    output_activations: dict[str, Any] | None = None


class _Sparsity(Options):
    ignored_keys: ClassVar = frozenset(
        {"global_sparsity", "ignore", "registry_requires_subclass", "sparsity_structure", "targets"}
    )

    format: Literal["dense"] = "dense"


class CompressedTensorsConfig(QuantizationConfig):
    ignored_keys: ClassVar = frozenset(
        {"global_compression_ratio", "provider", "quantization_status", "version"}
    )

    format: _Format
    config_groups: Annotated[dict[str, _Group], Field(min_length=1)]
    ignore: list[_Target] = []
    kv_cache_scheme: dict[str, Any] | None = None
    sparsity_config: _Sparsity | None = None

    def covers(self, module: StoredModule) -> bool:
        return self._group(module) is not None and not any(_rank(module, entry) for entry in self.ignore)

    def linear_method(self, module: StoredModule) -> LinearMethod:
        group = self._group(module)
        if not (group and (weights := group.weights)):
            raise module.refusal("is quantised, but is in the targets of none of config.json's config_groups")
        if weights.type == "int":
            return IntegerMatrix(module, weights)
        if weights.num_bits == 4:
            return Mxfp4Matrix(module)
        return Fp8Matrix(module, weights.block_structure or (1, weights.group_size))

    @property
    def rounds_activations(self) -> bool:
        groups = self.config_groups.values()
        return bool(self.kv_cache_scheme) or any(g.input_activations or g.output_activations for g in groups)

    def _group(self, module: StoredModule) -> _Group | None:
        ranked = [
            (rank, target, group)
            for group in self.config_groups.values()
            for target in group.targets
            if group.weights and (rank := _rank(module, target))
        ]
        return min(ranked, key=lambda found: found[:2])[2] if ranked else None


def _rank(module: StoredModule, target: str) -> int | None:
    """As in compressed-tensors, a name comes before a pattern, and that before a class. None is no match."""
    if target in module.stored_names:
        return 1
    if target.startswith("re:") and any(re.match(target[3:], name) for name in module.stored_names):
        return 2
    return 3 if target == ("Embedding" if module.name.endswith("embed_tokens") else "Linear") else None


class IntegerMatrix(RepackedMatrix):
    """Signed codes as int8, or unsigned ones with neighbouring columns in an int32."""

    def __init__(self, module: StoredModule, weights: _Weights) -> None:
        required = ["weight_scale"] if weights.symmetric else ["weight_scale", "weight_zero_point"]
        required += ["weight_g_idx"] if weights.activation_order else []
        super().__init__(
            module,
            lambda size: integer_groups(weights.num_bits, size),
            weights.group_size,
            required,
            ("weight", "weight_packed", "weight_zero_point", "weight_g_idx"),
            activation_order=weights.activation_order,
        )
        self._bits, self._symmetric = weights.num_bits, weights.symmetric

    def _open(self) -> Codes:
        module, bits = self._module, self._bits
        shapes: list[tuple[int, ...]] = [
            (self._rows, self._groups),
            *([(1,), ()] if self._groups == 1 else []),
        ]
        scales = module.map("weight_scale", FLOATS, *shapes).view(-1, self._groups)
        headers = integer_headers(scales, self._zero_points(shapes)).expand(self._rows, -1)
        groups = None
        if "weight_g_idx" in module.suffixes:
            groups = module.map("weight_g_idx", ["I32", "I64"], (self._columns,))
            # -1 means that it was never filled in.
            groups = None if torch.all(groups == -1) else groups
        if "weight_packed" in module.suffixes:
            words = module.map("weight_packed", ["I32"], (self._rows, self._columns * bits // 32))
            return Codes(headers, lambda rows: unpack_codes(words[rows], bits), groups)
        signed = module.map("weight", ["I8"], (self._rows, self._columns))
        return Codes(headers, lambda rows: self._unsigned(signed[rows]), groups)

    def _zero_points(self, shapes: list[tuple[int, ...]]) -> torch.Tensor:
        if self._symmetric:
            return torch.tensor(2 ** (self._bits - 1))
        # Later versions pack neighbouring rows into an int32.
        packed_shape = (-(-self._rows * self._bits // 32), self._groups)
        stored = self._module.map("weight_zero_point", ["I32", "I8"], packed_shape, *shapes)
        if stored.dtype == torch.int32:
            stored = self._module.map("weight_zero_point", ["I32"], packed_shape)
            return unpack_codes(stored.T, self._bits).T[: self._rows]
        return self._unsigned(self._module.map("weight_zero_point", ["I8"], *shapes).view(-1, self._groups))

    def _unsigned(self, signed: torch.Tensor) -> torch.Tensor:
        codes: torch.Tensor = signed.view(torch.uint8) + 2 ** (self._bits - 1)
        if int(codes.max()) >= 2**self._bits:
            raise self._module.refusal(
                f"has codes of more than the {self._bits} bits that config.json states"
            )
        return codes
