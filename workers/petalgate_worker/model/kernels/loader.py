"""Loads the best library that this processor can run, and uses it only if it agrees with the torch reference."""

import contextlib
import ctypes
import functools
import logging
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch
from platformdirs import user_cache_path

from petalgate_worker.model.kernels import build
from petalgate_worker.model.kernels.checks import KERNELS

_log = logging.getLogger(__name__)

_POINTER, _COUNT, _REAL = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float
# Each function's result, and then its arguments.
_SIGNATURES: dict[str, dict[str, list[type | None]]] = {
    "elementwise": {
        "rms_norm": [None, *[_POINTER] * 3, _COUNT, _COUNT, _REAL],
        "head_norm": [None, _POINTER, _COUNT, _POINTER, *[_COUNT] * 3, _REAL],
        "silu_gate": [None, *[_POINTER] * 2, _COUNT, _COUNT],
        "gelu_gate": [None, *[_POINTER] * 2, _COUNT, _COUNT],
        "route": [None, *[_POINTER] * 3, *[_COUNT] * 4],
        "combine": [None, *[_POINTER] * 3, *[_COUNT] * 4],
        "spread": [None, *[_POINTER] * 3, *[_COUNT] * 3],
    },
    "attention": {"attend": [None, *[_POINTER] * 8, _COUNT]},
    "recurrent": {
        "convolve": [None, *[_POINTER] * 2, _COUNT, _POINTER, _COUNT, *[_POINTER] * 3, *[_COUNT] * 3],
        "scan": [None, *[_POINTER] * 2, _COUNT, *[_POINTER] * 2],
    },
    "matmul": {
        "find_format": [_POINTER, ctypes.c_char_p],
        "matmul": [ctypes.c_int, _POINTER, _COUNT, _POINTER, _COUNT, _POINTER, _POINTER, _COUNT, _COUNT],
        "grouped_matmul": [
            ctypes.c_int,
            _POINTER,
            _COUNT,
            _COUNT,
            _POINTER,
            _COUNT,
            *[_POINTER] * 3,
            _COUNT,
            _COUNT,
        ],
    },
}

# Runs a small random case, and gives the kernel's result and the reference's.
Check = Callable[[ctypes.CDLL], tuple[torch.Tensor, torch.Tensor]]


def load_checked(source: str, purpose: str, check: Check, tolerance: float) -> ctypes.CDLL | None:
    """`tolerance` is a share of the largest reference value."""
    for candidate in runnable(source):
        if not (library := load(candidate)):
            continue
        fast, plain = check(library)
        error = float((fast - plain).abs().max() / plain.abs().max())
        if error <= tolerance:
            _log.info("%s uses the %s kernel", purpose, candidate.instructions.name)
            KERNELS.record(f"{purpose} ({candidate.instructions.name})", None)
            return library
        _log.warning(
            "the %s kernel for %s is left out: it differs from the plain form by %.2g",
            *(candidate.instructions.name, purpose, error),
        )
    _log.warning("%s will be slower, since no CPU kernel serves it", purpose)
    KERNELS.record(purpose, "no CPU kernel can be built that passes its check")
    return None


def address_of(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def runnable(source: str) -> list[build.Library]:
    """Best first."""
    built = (library for library in build.libraries() if library.source == source)
    return [library for library in built if _features().issuperset(library.instructions.features)]


@functools.cache
def load(library: build.Library) -> ctypes.CDLL | None:
    """The wheel's copy, or else one that is compiled now and kept in the user's cache."""
    try:
        if not (path := build.PREBUILT / library.file_name).exists():
            path = library.build(user_cache_path("petalgate") / "kernels")
        loaded = ctypes.CDLL(str(path))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        name, cause = library.instructions.name, getattr(error, "stderr", None) or error
        _log.warning("cannot build or load the %s %s kernels: %.500s", name, library.source, cause)
        return None
    for name, (result, *arguments) in _SIGNATURES[library.source].items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


@functools.cache
def _features() -> set[str]:
    """The processor's feature flags, less those that ATEN_CPU_CAPABILITY turns off in torch."""
    features: set[str] = set()
    with contextlib.suppress(OSError):
        features = set(Path("/proc/cpuinfo").read_text().split())
    capability = torch.backends.cpu.get_cpu_capability()
    needs = {"avx2": "AVX", "avx512f": "AVX512"}
    return features - {name for name, needed in needs.items() if needed not in capability}
