"""Finds out whether one tensor of a forward pass came from another through nothing but calls of modules."""

import functools
from typing import Any

from torch import Tensor, nn

# Equal for a tensor and a view of all of it, until either is changed in place.
_Identity = tuple[int, tuple[int, ...], tuple[int, ...], int]


def identify(tensor: Tensor) -> _Identity:
    """It holds only while the tensor is alive."""
    return tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor._version


class ModuleCalls:
    """Records the calls of a model's modules that take one tensor and give one."""

    def __init__(self, model: nn.Module) -> None:
        # By a result: the module's path and its input.
        self._calls: dict[_Identity, tuple[str, _Identity]] = {}
        self._alive: list[Tensor] = []
        for path, module in model.named_modules():
            module.register_forward_hook(functools.partial(self._record, path), with_kwargs=True)

    def chain(self, first: _Identity, last: _Identity) -> list[str] | None:
        paths: list[str] = []
        while last != first:
            if last not in self._calls:
                return None
            path, last = self._calls[last]
            paths.insert(0, path)
        return paths

    def _record(self, path: str, _: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and isinstance(result, Tensor):
            given, made = identify(args[0]), identify(result)
            if given[0] != made[0]:
                self._alive += args[0], result
                self._calls[made] = path, given
