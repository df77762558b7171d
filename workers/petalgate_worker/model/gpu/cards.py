"""Which devices take the GPU's code path, what they offer, and whether this torch can use them."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

# Triton compiles for nothing before Volta.
_MIN_TRITON_CAPABILITY = (7, 0)

# In Triton's interpreter a CPU takes the GPU's code path. That is how the tests run it without a card.
_emulating = os.environ.get("TRITON_INTERPRET") == "1"


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    # The most that one block of threads can have.
    shared_memory_bytes: int


_INTERPRETER = Card("Triton's interpreter", (8, 0), 2, 99 * 1024)


def on_gpu(device: torch.device) -> bool:
    return device.type == "cuda" or (_emulating and device.type == "cpu")


def on_cpu(device: torch.device) -> bool:
    """Whether the CPU's own kernels and layouts apply. Neither this nor `on_gpu` holds for `meta`."""
    return device.type == "cpu" and not _emulating


@contextlib.contextmanager
def no_emulation() -> Iterator[None]:
    """For work that belongs on the CPU even where there is a GPU."""
    global _emulating  # noqa: PLW0603
    before, _emulating = _emulating, False
    try:
        yield
    finally:
        _emulating = before


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return _INTERPRETER
    found: Any = torch.cuda.get_device_properties(device)
    capability = found.major, found.minor
    return Card(found.name, capability, found.multi_processor_count, found.shared_memory_per_block_optin)


def why_no_triton(device: torch.device) -> str | None:
    if card_of(device).capability < _MIN_TRITON_CAPABILITY:
        return "Triton needs a Volta card or a newer one"
    return _start_triton() if device.type == "cuda" else None


@functools.cache
def _start_triton() -> str | None:
    """Triton compiles a C module to reach the driver."""
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        return f"Triton cannot start; it needs a C compiler and Python's headers ({error!r:.200})"
    return None


def why_unusable(device: torch.device) -> str | None:
    """torch also counts the cards that its build has no code for."""
    if not torch.cuda.is_available():
        return f"the driver cannot run CUDA {torch.version.cuda}, for which this torch was built"
    card, built = card_of(device), torch.cuda.get_arch_list()
    if _has_code_for(card.capability, built):
        return None
    return "this torch has no code for the {} (sm_{}{})".format(card.name, *card.capability)


def _has_code_for(capability: tuple[int, int], built: Sequence[str]) -> bool:
    """Machine code (`sm_80`) runs on later cards of its generation, and PTX (`compute_80`) on all later ones."""
    targets = [
        (found[1], divmod(int(found[2]), 10)) for name in built if (found := re.match(r"(\w+)_(\d+)", name))
    ]
    # A ROCm build names no such targets.
    return not targets or any(
        target <= capability and (kind == "compute" or target[0] == capability[0]) for kind, target in targets
    )


def use_device(device: torch.device) -> None:
    """Call this on each thread that computes. Triton and CUDA graphs work on the thread's current card."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # cuDNN's attention builds a plan for each new length, which can take hundreds of milliseconds.
        torch.backends.cuda.enable_cudnn_sdp(False)
