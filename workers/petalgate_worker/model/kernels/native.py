"""Builds `kernels.c` where there is a C compiler. Without one, torch does the same work in many more calls."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch
from platformdirs import user_cache_path

_log = logging.getLogger(__name__)

# The kernels work on this many values at a time.
LANES = 8
_SOURCE = Path(__file__).with_name("kernels.c")
_FLAGS = ("-O3", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-fPIC", "-shared")
_BUILD_SECONDS = 60
_POINTER, _COUNT, _REAL = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float
_ARGUMENTS: dict[str, list[type]] = {
    "rms_norm": [*[_POINTER] * 3, _COUNT, _COUNT, _REAL],
    "silu_gate": [*[_POINTER] * 2, _COUNT, _COUNT],
    "spread": [*[_POINTER] * 3, *[_COUNT] * 3],
    "attend": [*[_POINTER] * 7, *[_COUNT] * 5, _REAL],
}


def kernels_for(tensor: torch.Tensor) -> ctypes.CDLL | None:
    """The kernels, if they can work on tensors like this one."""
    return _kernels() if tensor.is_cpu and tensor.dtype == torch.float32 else None


@functools.cache
def _kernels() -> ctypes.CDLL | None:
    vectors = ("-mavx2", "-mfma") if torch.backends.cpu.get_cpu_capability().startswith("AVX") else ()
    try:
        library = ctypes.CDLL(str(_build([*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *vectors])))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        cause = getattr(error, "stderr", None) or error
        _log.warning("small steps will be slower, since no C compiler built the CPU kernels: %.500s", cause)
        return None
    for name, arguments in _ARGUMENTS.items():
        function = getattr(library, name)
        function.argtypes, function.restype = arguments, None
    return library


def _build(command: list[str]) -> Path:
    key = hashlib.sha256(repr((command, platform.machine(), _SOURCE.read_bytes())).encode()).hexdigest()
    built = user_cache_path("petalgate") / "kernels" / f"{key[:32]}.so"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        # Processes that start together each build their own, and none loads half a file.
        with tempfile.TemporaryDirectory(dir=built.parent) as folder:
            draft = Path(folder, built.name)
            subprocess.run(
                [*command, _SOURCE, "-o", draft, "-lm"],
                check=True,
                capture_output=True,
                timeout=_BUILD_SECONDS,
            )
            draft.replace(built)
    return built
