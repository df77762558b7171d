"""E4M3 weights with a scale for each block, row or matrix."""

from typing import Annotated, ClassVar, Literal

import torch

from petalgate_worker.model.block_formats import fp8_groups
from petalgate_worker.model.loading.quantization.config import (
    AnyCase,
    BlockShape,
    QuantizationConfig,
    SkipList,
    is_skipped,
)
from petalgate_worker.model.loading.quantization.method import Codes, RepackedMatrix
from petalgate_worker.model.loading.quantization.mxfp4 import Fp4ExpertMatrix
from petalgate_worker.model.loading.quantization.stored import FLOATS, StackedModule, StoredModule


class Fp8Config(QuantizationConfig):
    """As DeepSeek, MiniMax and Qwen publish it, or without `weight_block_size` as AutoFP8 writes it."""

    ignored_keys: ClassVar = frozenset({"dequantize", "modules_to_convert"})

    weight_block_size: BlockShape | None = None
    activation_scheme: Annotated[Literal["dynamic", "static"], AnyCase] = "dynamic"
    kv_cache_scheme: Literal["static"] | None = None
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    scale_fmt: Literal["float", "ue8m0"] = "float"
    expert_dtype: Literal["fp8", "fp4"] = "fp8"
    # Two names of one key.
    modules_to_not_convert: SkipList = []
    ignored_layers: SkipList = []

    def covers(self, module: StoredModule) -> bool:
        return not (module.is_head or is_skipped(module, self.modules_to_not_convert + self.ignored_layers))

    def linear_method(self, module: StoredModule) -> RepackedMatrix:
        if self.expert_dtype == "fp4" and module.is_expert:
            return Fp4ExpertMatrix(module)
        return Fp8Matrix(module, self.weight_block_size or (1, -1))

    def stacked_method(self, module: StackedModule) -> "StackedFp8Matrix":
        return StackedFp8Matrix(module, self.weight_block_size)

    @property
    def rounds_activations(self) -> bool:
        return True


class Fp8Matrix(RepackedMatrix):
    # Despite its name, the second also multiplies. The third is DeepSeek-V4's.
    _SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scale")

    def __init__(self, module: StoredModule, block: tuple[int, int]) -> None:
        """`block` is the rows and columns that share a scale. One scale for all may stand for one to a row."""
        super().__init__(module, fp8_groups, block[1], ["weight"], [*self._SCALE_NAMES, "weight_zero_point"])
        self._block_rows = min(block[0], self._rows)

    def _open(self) -> Codes:
        module = self._module
        codes = module.map("weight", ["F8_E4M3"], (self._rows, self._columns)).view(torch.uint8)
        names = module.suffixes.intersection(self._SCALE_NAMES)
        if len(names) != 1:
            raise module.refusal(f"must have either {' or '.join(self._SCALE_NAMES)}")
        # Early compressed-tensors stored zero points of 0.
        if "weight_zero_point" in module.suffixes:
            zeros = module.map("weight_zero_point", [*FLOATS, "F8_E4M3", "I8"])
            if zeros.float().any():
                raise module.refusal("has a weight_zero_point other than 0")
        bands = -(-self._rows // self._block_rows)
        others: list[tuple[int, ...]] = [(), (1,), (1, 1), (bands,)] if self._groups == 1 else []
        scales = module.map(names.pop(), [*FLOATS, "F8_E8M0"], (bands, self._groups), *others).float()
        scales = scales.view(-1, self._groups).expand(bands, -1)
        return Codes(scales[torch.arange(self._rows) // self._block_rows], lambda rows: codes[rows])


class StackedFp8Matrix(RepackedMatrix):
    """Its blocks are those of a whole expert, so one may span the gate and the up projection."""

    def __init__(self, module: StackedModule, block: tuple[int, int] | None) -> None:
        super().__init__(module, fp8_groups, block[1] if block else -1, ("", "_scale_inv"))
        self._stack, self._block = module, block

    def _open(self) -> Codes:
        module = self._stack
        part = module.part.fitted(tuple(module.map("", ["F8_E4M3"]).shape))
        codes = part.select(module.map("", ["F8_E4M3"], part.shape).view(torch.uint8))
        rows = part.shape[1 + part.transposed]
        block_rows = self._block[0] if self._block else rows
        grid = (-(-rows // block_rows), self._groups)
        shape = (part.shape[0], *(reversed(grid) if part.transposed else grid))
        stored = module.map("_scale_inv", [*FLOATS, "F8_E8M0"], shape)
        scales = part._replace(rows=slice(None)).select(stored).float()
        return Codes(scales[torch.arange(rows)[part.rows] // block_rows], lambda rows: codes[rows])
