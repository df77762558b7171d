"""This machine's NVIDIA cards, as the driver lists them. It needs no torch, and sees cards that torch cannot use."""

import csv
import importlib.metadata
import os
import subprocess
from typing import NamedTuple

_TIMEOUT_SECONDS = 20


class DriverCard(NamedTuple):
    name: str
    capability: tuple[int, ...]
    driver: str

    @property
    def torch_build(self) -> str | None:
        """The build of torch that suits it, as scripts/install_torch.sh chooses. None if the driver is too old."""
        driver = int(self.driver.partition(".")[0])
        if self.capability >= (7, 5) and driver >= 580:
            return "cu130"
        # CUDA 13 has dropped the cards before Turing, and CUDA 12.6 does not know Blackwell.
        return "cu126" if self.capability < (10, 0) and driver >= 525 else None


def driver_cards() -> list[DriverCard]:
    """Empty without a driver."""
    command = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        text = subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL, timeout=_TIMEOUT_SECONDS
        )
        rows = csv.reader(text.splitlines(), skipinitialspace=True)
        return [DriverCard(name, tuple(map(int, cap.split("."))), driver) for name, cap, driver in rows]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []


def count_cards(device: str) -> int:
    """How many cards that --device may use with the installed torch. Importing that would take seconds."""
    torch = next(iter(importlib.metadata.distributions(name="torch")), None)
    if device == "cpu" or not torch or torch.version.endswith("+cpu"):
        return 0
    cuda_13 = any("cu13" in name for name in torch.requires or ())
    count = sum(card.torch_build == "cu130" or not cuda_13 for card in driver_cards())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        count = min(count, sum(name.strip() not in ("", "-1") for name in visible.split(",")))
    return min(count, 1) if device.startswith("cuda:") else count
