"""What the `quantization_config` of every format shares."""

import re
from abc import abstractmethod
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from petalgate_worker.model.loading.quantization.stored import StackedModule, StoredModule
from petalgate_worker.model.loading.source import LinearMethod


def _check_group_size(size: int) -> int:
    if size != -1 and (size <= 0 or size % 32):
        raise ValueError("must be a multiple of 32, or -1 for a whole row")
    return size


def check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError("must be a regular expression") from error
    return pattern


GroupSize = Annotated[int, AfterValidator(_check_group_size)]
BlockShape = tuple[Annotated[int, Field(gt=0)], Annotated[GroupSize, Field(gt=0)]]
SkipList = list[Annotated[str, AfterValidator(check_pattern)]]
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Options(BaseModel):
    """An unknown key that is set is refused, since it might change what the stored codes mean."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    # Keys that record how the weights were made, or that choose another program's kernels.
    ignored_keys: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            key: value
            for key, value in given.items()
            if (value is not None if key in cls.model_fields else value and key not in cls.ignored_keys)
        }


class QuantizationConfig(Options):
    quant_method: str

    @abstractmethod
    def covers(self, module: StoredModule) -> bool:
        """Whether it quantises this linear layer. Asked only where the stored tensors are not yet listed."""

    @abstractmethod
    def linear_method(self, module: StoredModule) -> LinearMethod: ...

    def stacked_method(self, module: StackedModule) -> LinearMethod:
        raise module.unsupported()

    @property
    def rounds_activations(self) -> bool:
        """Whether it also asks for activations or the KV cache in few bits."""
        return False


def is_skipped(module: StoredModule, skip_list: Iterable[str]) -> bool:
    """As in transformers, an entry is the end of a name, or a pattern for the module or for one above it."""
    return any(
        name.endswith(entry) or ((found := re.match(entry, name)) and _is_boundary(name, found.end()))
        for entry in skip_list
        for name in module.stored_names
    )


def _is_boundary(name: str, at: int) -> bool:
    return at == len(name) or "." in name[max(at - 1, 0) : at + 1]
