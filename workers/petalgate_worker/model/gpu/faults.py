"""Tells a fatal CUDA error from one that a process can outlive."""

import torch

from petalgate_common.errors import StartupError


class DeviceLostError(StartupError):
    """After an error such as an illegal address, every CUDA call of the process fails. Only a new one can go on."""


class FatalKernelError(DeviceLostError):
    """The check of a kernel lost the device. The next process leaves that kernel out."""


def require_working_device() -> None:
    """Call this after any failure, on the thread that computed."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise DeviceLostError(f"the GPU failed ({cause})") from error
