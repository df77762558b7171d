"""The tensors of a quantised checkpoint: their names without a download, and their values mapped from a shard."""

import bisect
import re
from collections.abc import Mapping, Sequence

import torch

from petalgate_common.errors import StartupError
from petalgate_worker.model.loading.source import StoredPart, TensorSpec, WeightSource
from petalgate_worker.model.loading.tensor_files import DTYPE_NAMES, TensorFiles

FLOATS = ("F16", "BF16", "F32")
# What follows a module's name in that of a matrix's codes or scales.
_OF_A_MATRIX = re.compile(r"weight[._].+|qweight|qzeros|scales?|g_idx")
_MATRIX_TENSOR = re.compile(rf"(.+?)\.(?:{_OF_A_MATRIX.pattern})")
_STACKED_TENSOR = re.compile(r"(.+_proj)_(?:blocks|scales|scale_inv|scale)")
# The bias is read apart from the matrix. The others repeat its shape, or say how to round activations.
_NOT_OF_THE_MATRIX = {
    *("bias", "weight_shape", "activation_scale", "input_global_scale"),
    *("input_scale", "input_zero_point", "output_scale", "output_zero_point"),
}


def unquantized_name(name: str) -> str | None:
    """The name that the matrix would have in floats, if `name` is that of its codes or scales."""
    if found := _STACKED_TENSOR.fullmatch(name):
        return found[1]
    return f"{found[1]}.weight" if (found := _MATRIX_TENSOR.fullmatch(name)) else None


class StoredTensors:
    """Finds tensors by the start of their names, among the tens of thousands of a mixture of experts."""

    def __init__(self, source: WeightSource, files: TensorFiles, index: Mapping[str, str]) -> None:
        """`index` gives each tensor's shard. It is empty for a checkpoint of one file."""
        self.source, self._files, self._index = source, files, index
        self._names: list[str] = []

    @property
    def listed(self) -> bool:
        """False only for a checkpoint of one file, until that file's header is on this machine."""
        self._names = self._names or sorted(self.source.tensor_names() or ())
        return bool(self._names)

    def suffixes(self, prefix: str) -> set[str]:
        """What follows `prefix` in the names that start with it."""
        if not self.listed:
            return set()
        start, stop = (bisect.bisect_left(self._names, prefix + end) for end in ("", "\U0010ffff"))
        return {name.removeprefix(prefix) for name in self._names[start:stop]}

    def shard_of(self, name: str) -> str:
        return self._index[name] if self._index else self.source.shards[0]

    def map(self, name: str, dtypes: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> torch.Tensor:
        """Its pages leave memory with the tensor. With no `shapes`, any but an empty one will do."""
        path = self.source.require(self.shard_of(name))
        found = self._files.map(path, name)
        dtype = DTYPE_NAMES.get(found.dtype, found.dtype)
        if dtype not in dtypes or not found.numel() or (shapes and found.shape not in shapes):
            raise StartupError(
                f"{name} in {path} is {dtype} {list(found.shape)}, but config.json implies "
                f"{' or '.join(dtypes)} {list(shapes[0]) if shapes else '[...]'}"
            )
        return found


class StoredModule:
    """The tensors that make one matrix, such as `qweight` and `scales`, by what follows its module's name."""

    def __init__(self, tensors: StoredTensors, matrix: TensorSpec) -> None:
        self.tensors = tensors
        self.rows, self.columns = matrix.shape
        whole = [name for name, part in matrix.stored_names.items() if not part]
        self.stored_names = [name.removesuffix(".weight") for name in whole or matrix.stored_names]
        self.is_head = matrix.name == "lm_head.weight"
        self.is_expert = bool(re.search(r"\.experts\.\d+\.", matrix.name))

    @property
    def name(self) -> str:
        return next(filter(self._suffixes, self.stored_names), self.stored_names[0])

    @property
    def suffixes(self) -> set[str]:
        return self._suffixes(self.name)

    @property
    def matrix_name(self) -> str:
        """Equal only for modules that hold the same matrix."""
        return self.tensor_name("weight")

    def tensor_name(self, suffix: str) -> str:
        return f"{self.name}.{suffix}"

    @property
    def quantized(self) -> bool:
        """A router in floats may have other tensors beside its weight."""
        return any(map(_OF_A_MATRIX.fullmatch, self.suffixes))

    def map(self, suffix: str, dtypes: Sequence[str], *shapes: tuple[int, ...]) -> torch.Tensor:
        self.require({suffix})
        return self.tensors.map(self.tensor_name(suffix), dtypes, shapes)

    def require(self, suffixes: set[str]) -> None:
        if missing := suffixes - self.suffixes:
            raise self.refusal(f"lacks its {min(missing)}; the weights do not fit config.json")

    def refusal(self, reason: str) -> StartupError:
        return StartupError(f"cannot run {self.tensors.source.name}: {self.name} {reason}")

    def _suffixes(self, name: str) -> set[str]:
        return self.tensors.suffixes(f"{name}.") - _NOT_OF_THE_MATRIX


class StackedModule(StoredModule):
    """One projection of one expert, in tensors such as `gate_up_proj_blocks` that hold all the experts."""

    def __init__(self, tensors: StoredTensors, matrix: TensorSpec, stack: str, part: StoredPart) -> None:
        super().__init__(tensors, matrix)
        self.stored_names, self.part, self._matrix_name = [stack], part, matrix.name

    @property
    def matrix_name(self) -> str:
        return self._matrix_name

    @property
    def quantized(self) -> bool:
        return bool(self.suffixes - {""})

    def tensor_name(self, suffix: str) -> str:
        return self.name + suffix

    def unsupported(self) -> StartupError:
        return StartupError(
            f"cannot run {self.tensors.source.name}: its quantised experts are stacked, as in "
            f'"{self.tensor_name(min(self.suffixes - {""}))}"; choose a checkpoint with tensors for each expert'
        )

    def _suffixes(self, name: str) -> set[str]:
        return self.tensors.suffixes(name) - {"_bias", "_activation_scale", "_input_scale"}
