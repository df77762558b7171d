"""Which device and type to compute on, and how much memory there is."""

import contextlib
import ctypes
import functools
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch

from petalgate_common.config.settings import ModelSettings
from petalgate_common.config.values import format_size
from petalgate_common.errors import StartupError
from petalgate_worker.model.cores import CoreShare
from petalgate_worker.model.gpu.cards import card_of, why_no_triton, why_unusable

_log = logging.getLogger(__name__)

# Their activations outgrow float16.
_NEEDS_WIDE_RANGE = ("gemma", "vaultgemma")
# The KV cache's share of the memory that the weights leave. The rest is for other programs, and for resizing.
KV_SHARE = {"cuda": 0.8, "cpu": 0.5}
_CGROUP_FILES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


@dataclass(frozen=True)
class Placement:
    """The device, the types and the share of the cores with which a process runs its model."""

    device: torch.device
    dtype: torch.dtype
    cores: CoreShare | None = None
    quantize: str = "none"
    kv_dtype: str = "auto"

    @classmethod
    def choose(cls, settings: ModelSettings, *, packed: bool = False, model_type: str = "") -> Self:
        device = list_devices(settings.device, packed=packed)[0]
        if settings.threads:
            torch.set_num_threads(settings.threads)
        cores = CoreShare() if device.type == "cpu" and not settings.threads else None
        return cls(
            device,
            choose_dtype(settings.dtype, device, model_type),
            cores,
            settings.quantize,
            settings.kv_dtype,
        )

    def __str__(self) -> str:
        return f"{self.device}, {str(self.dtype).removeprefix('torch.')}, quantize {self.quantize}"


def list_devices(asked: str, *, packed: bool = False) -> list[torch.device]:
    """The devices that `--device` allows. `packed` weights are too slow for `auto` on a card without kernels."""
    counted = [] if asked == "cpu" else [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    problems = {gpu: why_unusable(gpu) for gpu in counted if asked in ("auto", "cuda", str(gpu))}
    if asked == "auto" and packed:
        problems = {gpu: problem or why_no_triton(gpu) for gpu, problem in problems.items()}
    gpus = [gpu for gpu, problem in problems.items() if not problem]
    if gpus or asked in ("auto", "cpu"):
        for gpu in problems.keys() - gpus:
            _warn_once(f"{gpu} is not used: {problems[gpu]}; see `petalgate doctor`")
        return gpus or [torch.device("cpu")]
    cause = f"torch sees {len(counted)} GPUs" if torch.version.cuda else "this torch was built without CUDA"
    cause = next(filter(None, problems.values()), cause)
    raise StartupError(
        f"--device {asked} is missing: {cause}; fix that as `petalgate doctor` shows, or use --device cpu"
    )


@functools.cache
def _warn_once(message: str) -> None:
    _log.warning("%s", message)


def choose_dtype(asked: str, device: torch.device, model_type: str = "") -> torch.dtype:
    if asked != "auto":
        dtype: torch.dtype = getattr(torch, asked)
        return dtype
    if device.type != "cuda":
        return torch.float32
    # GPUs before Ampere only emulate bfloat16.
    if card_of(device).capability >= (8, 0):
        return torch.bfloat16
    return torch.float32 if model_type.startswith(_NEEDS_WIDE_RANGE) else torch.float16


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0])
    free = psutil.virtual_memory().available
    # A container sees the whole machine's memory but may use only its own.
    root = Path("/sys/fs/cgroup")
    for limit, used in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError):
            text = (root / limit).with_name("memory.stat").read_text()
            stat = dict(line.split() for line in text.splitlines())
            cached = int(stat.get("inactive_file", 0)) + int(stat.get("active_file", 0))
            free = min(free, int((root / limit).read_text()) - int((root / used).read_text()) + cached)
    return free


def return_freed_memory() -> None:
    """glibc keeps what a burst has freed until it is asked; other allocators give it back by themselves."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def usable_bytes(settings: ModelSettings, device: torch.device) -> int:
    return settings.max_memory or free_bytes(device)


def require_memory(needed: int, usable: int, device: torch.device) -> None:
    if needed > usable:
        raise StartupError(
            f"too little memory on {device}: {format_size(needed)} is needed and {format_size(max(usable, 0))} "
            "can be used; hold fewer blocks here, or choose a smaller model or a 16-bit --dtype, or --quantize"
            + ", or --device cpu"
            * (device.type == "cuda")
        )
