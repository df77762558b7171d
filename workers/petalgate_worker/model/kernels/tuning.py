"""Times the ways to launch a kernel on the real card, once, and keeps the choice."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from petalgate_worker.model.gpu.cards import card_of
from petalgate_worker.model.gpu.graphs import GraphRecorder
from petalgate_worker.model.kernels.checks import library_versions
from petalgate_worker.model.kernels.result_cache import GPU_RESULTS, recall, remember, result_path

_T = TypeVar("_T")

_ROUNDS = 5
# More than any card's L2 cache. A step finds none of its weights there.
_FLUSH_BYTES = 128 * 2**20

_choices: dict[object, int] = {}
_recorder = functools.cache(GraphRecorder)


def fastest(candidates: Sequence[_T], run: Callable[[_T], object], device: torch.device, job: object) -> _T:
    """`job` is what is being timed, and must have a lasting `repr`. The first call for it waits for the device."""
    if (device, job) not in _choices:
        path = result_path(GPU_RESULTS, card_of(device), library_versions(), repr((job, candidates)))
        with contextlib.suppress(KeyError):
            _choices[device, job] = recall(path)
        if (device, job) not in _choices:
            times = [_milliseconds(functools.partial(run, each), device) for each in candidates]
            _choices[device, job] = times.index(min(times))
            remember(path, _choices[device, job])
    return candidates[_choices[device, job]]


def _milliseconds(function: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        # The interpreter's speed says nothing, so the first candidate wins.
        return math.inf
    # As a graph, since launching from Python takes longer than these kernels do.
    (recorder := _recorder(device)).renew()
    replay, flush = recorder.record(function), torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
    rounds = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_ROUNDS)]
    for start, end in rounds:
        flush.zero_()
        start.record()
        replay()
        end.record()
    torch.cuda.synchronize(device)
    return float(min(start.elapsed_time(end) for start, end in rounds))
