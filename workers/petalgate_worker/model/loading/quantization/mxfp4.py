"""MXFP4: E2M1 values, with a power of two for every 32."""

from petalgate_worker.model.block_formats import ggml_format
from petalgate_worker.model.loading.quantization.method import Codes, RepackedMatrix, unpack_codes
from petalgate_worker.model.loading.quantization.stored import StoredModule

_GROUP_SIZE = 32


class Mxfp4Matrix(RepackedMatrix):
    """ggml has the same codes and exponents, and pairs the codes in another order."""

    def __init__(self, module: StoredModule) -> None:
        if module.columns % _GROUP_SIZE:
            raise module.refusal(f"has {module.columns} columns; MXFP4 needs a multiple of {_GROUP_SIZE}")
        super().__init__(
            module, lambda _: ggml_format("MXFP4"), _GROUP_SIZE, ("weight_packed", "weight_scale")
        )

    def _open(self) -> Codes:
        pairs = self._module.map("weight_packed", ["U8"], (self._rows, self._columns // 2))
        exponents = self._module.map("weight_scale", ["U8"], (self._rows, self._groups))
        return Codes(exponents, lambda rows: unpack_codes(pairs[rows], 4))
