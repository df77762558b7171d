"""bitsandbytes' 4-bit NormalFloat, as transformers saves it."""

import math
from typing import ClassVar, Literal

import torch
from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError

from petalgate_worker.model.block_formats import NF4_LEVELS, nf4_groups
from petalgate_worker.model.loading.quantization.config import QuantizationConfig, SkipList, is_skipped
from petalgate_worker.model.loading.quantization.method import Codes, RepackedMatrix
from petalgate_worker.model.loading.quantization.stored import FLOATS, StoredModule

# config.json does not state it. A file with a multiple of it takes the same memory, by repeating its scales.
_BLOCK_SIZE = 64
_STATE = "weight.quant_state.bitsandbytes__nf4"
_NESTED = ("weight.nested_absmax", "weight.nested_quant_map")


class BitsAndBytesConfig(QuantizationConfig):
    ignored_keys: ClassVar = frozenset(
        {
            *("_load_in_4bit", "_load_in_8bit", "bnb_4bit_compute_dtype", "bnb_4bit_quant_storage"),
            *("bnb_4bit_use_double_quant", "llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight"),
            "llm_int8_threshold",
        }
    )

    load_in_8bit: Literal[False] = False
    load_in_4bit: Literal[True]
    bnb_4bit_quant_type: Literal["nf4"]
    llm_int8_skip_modules: SkipList = []

    def covers(self, module: StoredModule) -> bool:
        return not (module.is_head or is_skipped(module, self.llm_int8_skip_modules))

    def linear_method(self, module: StoredModule) -> "Nf4Matrix":
        return Nf4Matrix(module)


class _State(BaseModel):
    shape: tuple[int, int]
    blocksize: Literal[32, 64, 128, 256, 512, 1024, 2048, 4096]
    nested_blocksize: PositiveInt | None = None
    nested_offset: FiniteFloat = 0


class Nf4Matrix(RepackedMatrix):
    """The matrix is flattened, so a block may span two rows. A byte holds two codes, the first in its high half."""

    def __init__(self, module: StoredModule) -> None:
        size = _BLOCK_SIZE if module.columns % _BLOCK_SIZE == 0 else _BLOCK_SIZE // 2
        super().__init__(
            module, nf4_groups, size, ("weight", "weight.absmax", "weight.quant_map", _STATE), _NESTED
        )

    def _open(self) -> Codes:
        module, count = self._module, self._rows * self._columns
        try:
            state = _State.model_validate_json(module.map(_STATE, ["U8"]).numpy().tobytes())
        except ValidationError as error:
            raise module.refusal(f"has an invalid {_STATE}; get a fresh copy of the model") from error
        # `bnb_4bit_quant_storage` may give the bytes the type of floats.
        pairs = module.map("weight", ["U8", "I8", *FLOATS]).flatten().view(torch.uint8)
        if state.shape != (self._rows, self._columns) or 2 * len(pairs) != count:
            raise module.refusal(f"is not {self._rows} by {self._columns}, as config.json implies")
        if state.blocksize % self._group_size:
            raise module.refusal(
                f"has a blocksize of {state.blocksize}; it must be a multiple of {_BLOCK_SIZE}"
            )
        levels = module.map("weight.quant_map", ["F32"], (len(NF4_LEVELS),))
        if not torch.allclose(levels, torch.tensor(NF4_LEVELS)):
            raise module.refusal("has a quant_map that is not NormalFloat's")
        pairs = pairs.view(self._rows, -1)
        scales = self._scales(state, math.ceil(count / state.blocksize))
        scales = scales.repeat_interleave(state.blocksize // self._group_size)[: self._rows * self._groups]
        return Codes(
            scales.view(self._rows, -1),
            lambda rows: torch.stack((pairs[rows] >> 4, pairs[rows] & 15), -1).flatten(1),
        )

    def _scales(self, state: _State, count: int) -> torch.Tensor:
        module = self._module
        if state.nested_blocksize is None:
            return module.map("weight.absmax", ["F32"], (count,))
        # Nested scales are 8-bit indexes into a table, in blocks with a scale each.
        size = min(state.nested_blocksize, count)
        codes = module.map("weight.absmax", ["U8"], (count,))
        table = module.map("weight.nested_quant_map", ["F32"], (256,))
        outer = module.map("weight.nested_absmax", ["F32"], (math.ceil(count / size),))
        return table[codes.int()] * outer.repeat_interleave(size)[:count] + state.nested_offset
