"""CUDA graphs. Under emulation a replay calls the function again, so CPU tests run all the code around it."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator

import torch


class GraphRecorder:
    """Its graphs share one pool of memory, so one runs at a time. It belongs to the compute thread."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # torch's own stream for captures belongs to the first card. And with any graph it frees the cuBLAS
        # workspace of that graph's stream, which the graphs of another recorder must not be using.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.renew()

    def renew(self) -> None:
        """Call this once the graphs so far are no longer used. Their pool ends with them."""
        self._pool = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None

    @torch.inference_mode()
    def record(self, function: Callable[[], object]) -> Callable[[], object]:
        """`function` reads and writes tensors that outlive it, and may be run a few times here."""
        # Compiling and tuning wait for the device, so they must be over.
        function()
        if self._device.type != "cuda":
            return function
        with _no_waits():
            function()
        graph = torch.cuda.CUDAGraph()
        with (
            _no_collection(),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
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


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Destroying an earlier graph would void the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
