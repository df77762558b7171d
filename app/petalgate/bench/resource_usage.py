"""The CPU, memory and GPU use of a process tree."""

import contextlib
import time
from collections.abc import Collection
from typing import Any

import psutil
import pynvml  # type: ignore[import-untyped]

_MIB = 2**20


class ResourceMonitor:
    """Samples a process tree's CPU, memory and GPU use. Only `TensorBoardWriter`'s sampling thread calls it."""

    def __init__(self) -> None:
        self._cpu_seconds: dict[psutil.Process, float] = {}
        self._sampled_at = time.monotonic()
        self._gpus: list[Any] = []
        # A machine without NVIDIA's driver has no GPU figures.
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._gpus = list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))

    def sample(self, tree: Collection[psutil.Process]) -> dict[str, float]:
        """CPU use is that since the last sample; 100 is one core."""
        cpu_seconds, resident_bytes = {}, 0
        for process in tree:
            with contextlib.suppress(psutil.Error), process.oneshot():
                cpu_seconds[process] = sum(process.cpu_times()[:2])
                resident_bytes += process.memory_info().rss
        used = sum(total - self._cpu_seconds.get(process, 0) for process, total in cpu_seconds.items())
        now = time.monotonic()
        elapsed, self._sampled_at, self._cpu_seconds = now - self._sampled_at, now, cpu_seconds
        return {
            "server/cpu_percent": 100 * used / elapsed,
            "server/memory_mib": resident_bytes / _MIB,
            "server/processes": len(cpu_seconds),
            **self._sample_gpus({process.pid for process in tree}),
        }

    def _sample_gpus(self, pids: set[int]) -> dict[str, float]:
        figures: dict[str, float] = {}
        for index, gpu in enumerate(self._gpus):
            # Each query is unsupported on some GPUs.
            with contextlib.suppress(pynvml.NVMLError):
                figures[f"gpu{index}/busy_percent"] = pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu
            with contextlib.suppress(pynvml.NVMLError):
                figures[f"gpu{index}/memory_mib"] = pynvml.nvmlDeviceGetMemoryInfo(gpu).used / _MIB
            with contextlib.suppress(pynvml.NVMLError):
                # In a container the driver gives the host's process ids, and none is ours.
                users = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
                if held := [user.usedGpuMemory or 0 for user in users if user.pid in pids]:
                    figures[f"gpu{index}/server_memory_mib"] = sum(held) / _MIB
        return figures
