"""Brings many small arrays to a GPU in one copy, for which the CPU does not wait."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from petalgate_worker.model.gpu.cards import on_gpu

HostArray = NDArray[Any] | torch.Tensor

# Triton compiles a kernel anew for a pointer that is not aligned so.
_ALIGNMENT = 16


def upload(
    arrays: Sequence[HostArray], device: torch.device, into: torch.Tensor | None = None
) -> list[torch.Tensor]:
    """The arrays on `device`. With `into`, they are views of those bytes, at places that only their sizes decide.

    The first may be on the device already.
    """
    tensors = [torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in arrays]
    if not on_gpu(device):
        return [each.to(device) for each in tensors]
    if into is None and not _is_on_host(tensors[0]):
        return [tensors[0], *upload(tensors[1:], device)]
    *starts, size = itertools.accumulate(
        (-(-t.nbytes // _ALIGNMENT) * _ALIGNMENT for t in tensors), initial=0
    )

    def views(buffer: torch.Tensor) -> list[torch.Tensor]:
        places = zip(tensors, starts, strict=True)
        return [buffer[at : at + each.nbytes].view(each.dtype).view(each.shape) for each, at in places]

    # torch reuses pinned memory only once the copy from it has ended.
    staging = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    skipped = int(not _is_on_host(tensors[0]))
    for view, tensor in list(zip(views(staging), tensors, strict=True))[skipped:]:
        view.copy_(tensor)
    target = torch.empty(size, dtype=torch.uint8, device=device) if into is None else into[:size]
    target[starts[skipped] :].copy_(staging[starts[skipped] :], non_blocking=True)
    results = views(target)
    if skipped:
        results[0].copy_(tensors[0])
    return results


def to_device(array: HostArray, device: torch.device) -> torch.Tensor:
    if isinstance(array, torch.Tensor) and not _is_on_host(array):
        return array.to(device)
    return upload([array], device)[0]


def take_rows(tensor: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
    """`tensor[rows]` would wait for the device while it copies the list."""
    index = np.array(rows, dtype=np.int64)
    return tensor.index_select(
        0, torch.from_numpy(index) if _is_on_host(tensor) else upload([index], tensor.device)[0]
    )


def download(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor on the CPU. This waits for the device."""
    if _is_on_host(tensor):
        return tensor.contiguous()
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda).copy_(tensor)


def _is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu
