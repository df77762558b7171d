"""CUDA graphs. Under emulation a replay calls the function again, so CPU tests run all the code around it."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

import torch


class GraphRecorder:
    """Its graphs share one pool of memory, so one runs at a time. It belongs to the compute thread."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def record(self, function: Callable[[], object]) -> Callable[[], object]:
        """`function` reads and writes tensors that outlive it, and may be run a few times here."""
        # Compiling and tuning wait for the device, so they must be over.
        function()
        if self._device.type != "cuda":
            return function
        with _no_waits():
            function()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            function()
        return graph.replay


@contextlib.contextmanager
def _no_waits() -> Iterator[None]:
    """A wait raises here, where that is harmless. During a capture it would leave torch's state in doubt."""
    # torch warns that the mode is a prototype.
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
