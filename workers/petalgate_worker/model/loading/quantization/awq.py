"""AWQ in its GEMM layout, as AutoAWQ and GPTQModel write it."""

from functools import partial
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import field_validator

from petalgate_worker.model.block_formats import integer_groups
from petalgate_worker.model.loading.quantization.config import AnyCase
from petalgate_worker.model.loading.quantization.gptq import GroupedConfig
from petalgate_worker.model.loading.quantization.method import Codes, RepackedMatrix, integer_headers
from petalgate_worker.model.loading.quantization.stored import FLOATS, StoredModule

# Where the codes of eight neighbouring rows lie in an int32.
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
_Layout = Annotated[Literal["gemm"], AnyCase]


class AwqConfig(GroupedConfig):
    # The GEMM layout stores zero points whatever `zero_point` says, and stores columns in their own order.
    ignored_keys: ClassVar = GroupedConfig.ignored_keys | {
        *("zero_point", "desc_act", "static_groups", "do_fuse", "fuse_max_seq_len", "modules_to_fuse")
    }

    bits: Literal[4] = 4
    # Three names of one key.
    version: _Layout = "gemm"
    format: _Layout = "gemm"
    checkpoint_format: _Layout = "gemm"
    backend: str = "auto"

    @field_validator("backend")
    @classmethod
    def _check_backend(cls, backend: str) -> str:
        if backend == "llm-awq":
            raise ValueError("must be one that packs in the GEMM layout")
        return backend

    def linear_method(self, module: StoredModule) -> "AwqMatrix":
        return AwqMatrix(module, self._for(module).group_size)


class AwqMatrix(RepackedMatrix):
    """Transposed. An int32 of `qweight` or `qzeros` holds the codes of eight rows."""

    def __init__(self, module: StoredModule, group_size: int) -> None:
        super().__init__(module, partial(integer_groups, 4), group_size, ("qweight", "qzeros", "scales"))

    def _open(self) -> Codes:
        width = -(-self._rows // 8)
        words = self._module.map("qweight", ["I32"], (self._columns, width))
        zeros = _unpack(self._module.map("qzeros", ["I32"], (self._groups, width)), slice(0, self._rows))
        scales = self._module.map("scales", FLOATS, (self._groups, self._rows))
        return Codes(integer_headers(scales.T, zeros), partial(_unpack, words))


def _unpack(words: torch.Tensor, rows: slice) -> torch.Tensor:
    tile = words.T[rows.start // 8 : -(-rows.stop // 8)].contiguous()
    shifts = torch.tensor(_SHIFTS, dtype=torch.int32)[:, None]
    return ((tile[:, None] >> shifts).to(torch.uint8) & 15).flatten(0, 1)[: rows.stop - rows.start]
