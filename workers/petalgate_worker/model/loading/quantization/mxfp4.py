"""MXFP4: E2M1 values, with a power of two for every 32."""

from typing import ClassVar

import torch

from petalgate_worker.model.block_formats import ggml_format
from petalgate_worker.model.loading.quantization.config import QuantizationConfig
from petalgate_worker.model.loading.quantization.method import Codes, RepackedMatrix, unpack_codes
from petalgate_worker.model.loading.quantization.stored import StackedModule, StoredModule

_GROUP_SIZE = 32


class Mxfp4Config(QuantizationConfig):
    """As gpt-oss is published. Only experts are quantised, whatever the list of other modules says."""

    ignored_keys: ClassVar = frozenset({"dequantize", "modules_to_not_convert"})

    def covers(self, module: StoredModule) -> bool:
        return module.is_expert

    def linear_method(self, module: StoredModule) -> "Mxfp4Matrix":
        return Mxfp4Matrix(module)

    def stacked_method(self, module: StackedModule) -> "Mxfp4Matrix":
        return StackedMxfp4Matrix(module)


class Mxfp4Matrix(RepackedMatrix):
    """ggml has the same codes and exponents, and pairs the codes in another order."""

    _SUFFIXES = ("weight_packed", "weight_scale")

    def __init__(self, module: StoredModule) -> None:
        if module.columns % _GROUP_SIZE:
            raise module.refusal(f"has {module.columns} columns; MXFP4 needs a multiple of {_GROUP_SIZE}")
        super().__init__(module, lambda _: ggml_format("MXFP4"), _GROUP_SIZE, self._SUFFIXES)

    def _open(self) -> Codes:
        pairs = self._module.map("weight_packed", ["U8"], (self._rows, self._columns // 2))
        exponents = self._module.map("weight_scale", ["U8"], (self._rows, self._groups))
        return Codes(exponents, lambda rows: unpack_codes(pairs[rows], 4))


class StackedMxfp4Matrix(Mxfp4Matrix):
    """An expert is stored as [out, in], even where the model holds it as [in, out]."""

    _SUFFIXES = ("_blocks", "_scales")

    def __init__(self, module: StackedModule) -> None:
        super().__init__(module)
        self._part = module.part

    def _open(self) -> Codes:
        shape = (self._part.shape[0], self._part.shape[1 + self._part.transposed], self._groups)
        select = self._part._replace(transposed=False).select
        pairs = select(self._module.map("_blocks", ["U8"], (*shape, _GROUP_SIZE // 2)))
        exponents = select(self._module.map("_scales", ["U8"], shape))
        return Codes(exponents, lambda rows: unpack_codes(pairs[rows], 4))


class Fp4ExpertMatrix(Mxfp4Matrix):
    """An expert of DeepSeek-V4, whose other matrices are FP8."""

    _SUFFIXES = ("weight", "scale")

    def _open(self) -> Codes:
        pairs = self._module.map("weight", ["I8"], (self._rows, self._columns // 2))
        exponents = self._module.map("scale", ["F8_E8M0", "U8"], (self._rows, self._groups))
        return Codes(exponents.view(torch.uint8), lambda rows: unpack_codes(pairs[rows], 4))
