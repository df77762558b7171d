"""Shares the CPU's cores among our processes on one machine, from moment to moment.

OpenMP threads wait for each other at every operator, so more threads than cores halves the speed of all.
A fixed split would instead leave a lone request one share of the cores at each hop. So each process writes
to a shared file when it last computed, and takes the cores that the others leave.
"""

import contextlib
import fcntl
import mmap
import os
import time
from pathlib import Path

import torch

from petalgate_common.errors import StartupError
from petalgate_common.security.runtime_dir import runtime_root

_SLOTS = 64
_SLOT_BYTES = 8
# A process that was killed or stopped in mid-step counts as busy for this long.
_STALE_SECONDS = 1.0
# How often a busy process checks that the file has not been deleted.
_CHECK_SECONDS = 1.0


class CoreShare:
    """Owns this process's slot in the shared file, and sets torch's thread count. The compute thread calls it."""

    def __init__(self, path: Path | None = None) -> None:
        self._all = self._taken = torch.get_num_threads()
        self._times = memoryview(bytearray(_SLOTS * _SLOT_BYTES)).cast("d")
        self._slot = 0
        self._given_path = self._path = path
        self._descriptor: int | None = None
        self._stay_joined()

    def take(self) -> None:
        """Call it before each piece of work, on the thread that does it."""
        if time.monotonic() - self._checked_at > _CHECK_SECONDS:
            self._stay_joined()
        now = self._times[self._slot] = time.time()
        busy = len([at for at in self._times if at and abs(now - at) < _STALE_SECONDS])
        share = max(self._all // max(busy, 1), 1)
        if share != self._taken:
            self._taken = share
            torch.set_num_threads(share)

    def leave(self) -> None:
        self._times[self._slot] = 0.0

    def _stay_joined(self) -> None:
        """A process that starts after the file was deleted makes a new one, so the others must move there."""
        self._checked_at = time.monotonic()
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                if self._path and os.path.samestat(self._path.stat(), os.fstat(self._descriptor)):
                    return
            os.close(self._descriptor)
            self._descriptor = None
        # Without the file, this process simply takes every core.
        with contextlib.suppress(OSError, StartupError):
            self._path = self._given_path or runtime_root() / "cores"
            self._join(self._path)

    def _join(self, path: Path) -> None:
        # Stays open, since the slot is a lock on its bytes. (filelock can lock only a whole file.)
        descriptor = self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        if os.fstat(descriptor).st_uid != os.getuid():
            raise PermissionError(path)
        os.ftruncate(descriptor, _SLOTS * _SLOT_BYTES)
        for slot in range(_SLOTS):
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, _SLOT_BYTES, slot * _SLOT_BYTES)
                self._times, self._slot = memoryview(mmap.mmap(descriptor, 0)).cast("d"), slot
                return
