"""Counts what passes between the host and a GPU. It also does so where a CPU stands in for the GPU."""

import contextlib
from collections import Counter
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

from petalgate_worker.model.gpu import transfer

# These give Python a value, or a tensor whose size depends on values.
WAITING = {
    *("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *("nonzero", "argwhere", "unique", "unique_consecutive", "bincount", "masked_select", "one_hot"),
}


class Traffic(TorchFunctionMode):
    """A tensor is on the host if it was made here without a device, or from such tensors alone."""

    def __init__(self, *on_host):
        super().__init__()
        self.counts, self._host, self._launching = Counter(), {}, False
        self._mark(on_host)

    @contextlib.contextmanager
    def watching(self):
        from_numpy, launch = torch.from_numpy, GridExecutor.__call__

        def launching(executor, *args, **kwargs):
            self._launching = True
            try:
                assert not any(map(self._on_host, _tensors(args))), f"{executor.fn.__name__} got host memory"
                return launch(executor, *args, **kwargs)
            finally:
                self._launching = False

        with (
            mock.patch.object(torch, "from_numpy", lambda array: self._mark(from_numpy(array))),
            mock.patch.object(transfer, "_is_on_host", self._on_host),
            mock.patch.object(GridExecutor, "__call__", launching),
            self,
        ):
            yield self.counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if self._launching or name in ("__get__", "untyped_storage"):
            return function(*args, **kwargs)
        tensors = _tensors((args, kwargs))
        host = [each for each in tensors if self._on_host(each)]
        named = any(isinstance(each, torch.device) for each in tree_leaves((args, kwargs)))
        result = function(*args, **kwargs)
        if name == "copy_" and len(host) == 1:
            self._copy("in" if host[0] is args[1] else "out", kwargs)
        elif name in ("tensor", "as_tensor", "new_tensor", "to") and len(host) == len(tensors) and named:
            self._copy("in", kwargs)
            return result.clone()
        elif len(host) == len(tensors):
            return result if named else self._mark(result)
        elif name in WAITING or (name == "repeat_interleave" and len(tensors) > 1) or _is_masking(name, args):
            self._copy("out", {})
            return self._mark(result.clone()) if name == "cpu" else result
        elif name == "new_tensor" or any(each.dim() for each in host) or _has_list_index(name, args):
            self._copy("in", {})
        return result

    def _copy(self, direction, kwargs):
        self.counts[f"copies {direction}"] += 1
        self.counts["waits"] += not kwargs.get("non_blocking")

    def _mark(self, result):
        # The entry keeps the memory from being used again.
        self._host |= {each.untyped_storage().data_ptr(): each for each in _tensors(result) if each.is_cpu}
        return result

    def _on_host(self, tensor):
        return tensor.is_cpu and tensor.untyped_storage().data_ptr() in self._host


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _is_masking(name, args):
    return name in ("__getitem__", "__setitem__") and any(
        each.dtype == torch.bool for each in _tensors(args[1])
    )


def _has_list_index(name, args):
    indexes = () if name not in ("__getitem__", "__setitem__") else args[1]
    return any(isinstance(each, list) for each in (indexes if isinstance(indexes, tuple) else [indexes]))
