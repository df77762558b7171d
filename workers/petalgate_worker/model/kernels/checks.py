"""The check at start of GPU kernels and graphs, and the record of which kernels this process uses.

Each is compared with its plain twin on the real device, in the type and the sizes that it is compiled for.
"""

import contextlib
import functools
import importlib.metadata
import logging
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from petalgate_worker.model.gpu.cards import card_of, why_no_triton
from petalgate_worker.model.gpu.faults import DeviceLostError, FatalKernelError, require_working_device
from petalgate_worker.model.kernels.result_cache import GPU_RESULTS, recall, remember, result_path

_log = logging.getLogger(__name__)

# As a share of the twin's largest value.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}

_FATAL = "its check caused a fatal CUDA error"

# Runs small random cases, and gives the kernel's result and the twin's for each.
Cases = Callable[[], Iterable[tuple[Tensor, Tensor]]]


class KernelName(NamedTuple):
    # What --without-kernel calls it.
    kind: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.detail}".strip()


class KernelRegistry:
    """The verdicts of one process. The compute thread adds to it, and any thread may read it."""

    def __init__(self) -> None:
        self.excluded: Collection[str] = ()
        # By name: why the kernel is left out, or None. Replaced whole, since other threads read it.
        self.problems: dict[str, str | None] = {}
        self._verdicts: dict[object, bool] = {}

    @property
    def in_use(self) -> list[str]:
        return sorted(name for name, problem in self.problems.items() if not problem)

    @property
    def left_out(self) -> list[str]:
        return sorted(name for name, problem in self.problems.items() if problem)

    def record(self, name: str, problem: str | None) -> None:
        """A name counts as left out if any of its variants is."""
        self.problems = {**self.problems, name: self.problems.get(name) or problem}

    def passes(
        self,
        name: KernelName,
        device: torch.device,
        variant: object,
        cases: Cases,
        tolerance: float,
        *,
        cached: bool = True,
    ) -> bool:
        """`variant` is all else that decides which code is compiled. It must have a lasting `repr`.

        Unless `cached`, the cases run at every call, as those of a graph must.
        """
        key = name, device, variant
        if key not in self._verdicts or not cached:
            if name.kind in self.excluded:
                problem: str | None = "--without-kernel names it"
            else:
                problem = why_no_triton(device) or self._check(
                    name, device, variant, cases, tolerance, cached
                )
            if problem and self.problems.get(str(name)) != problem:
                _log.warning("the GPU kernel %s is left out, and its plain form serves: %s", name, problem)
            elif str(name) not in self.problems:
                _log.info("the GPU kernel %s is in use", name)
            self.record(str(name), problem)
            self._verdicts[key] = not problem
        return self._verdicts[key]

    def _check(
        self,
        name: KernelName,
        device: torch.device,
        variant: object,
        cases: Cases,
        tolerance: float,
        cached: bool,
    ) -> str | None:
        path = result_path(GPU_RESULTS, card_of(device), library_versions(), name, repr(variant))
        try:
            with contextlib.suppress(KeyError):
                known: str | None = recall(path)
                if cached or known == _FATAL:
                    return known
            with torch.inference_mode():
                error = largest_error(cases())
        except Exception as cause:
            try:
                require_working_device()
            except DeviceLostError as lost:
                remember(path, _FATAL)
                raise FatalKernelError(
                    f"start again, which leaves out the kernel {name}: in its check {lost}"
                ) from cause
            # Not kept, since the cause may be the machine's, such as a missing compiler.
            _log.debug("the check of %s failed", name, exc_info=True)
            return f"{type(cause).__name__}: {' '.join(str(cause).split())[-300:]}"
        problem = None if error <= tolerance else f"it differs from the plain form by {error:.2g}"
        remember(path, problem)
        return problem


def largest_error(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """NaN if any result has one."""
    errors = [(fast.float() - plain.float()).abs().max() / plain.float().abs().max() for fast, plain in pairs]
    return float(torch.stack([error.cpu() for error in errors]).max())


@functools.cache
def library_versions() -> dict[str, str]:
    names = ("triton", "fla-core", "transformers")
    return {name: each.version for name in names for each in importlib.metadata.distributions(name=name)}


KERNELS = KernelRegistry()
