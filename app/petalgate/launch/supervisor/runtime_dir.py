"""A private folder for sockets and addresses, which goes however this process ends."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Its input closes even at a SIGKILL. The pause lets the children, which end the same way, go first.
_SWEEPER = 'read line; sleep 1; rm -rf -- "$0"'


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    # A socket's path has about 100 bytes, which a long TMPDIR would use up.
    short = len(tempfile.gettempdir()) < 60
    with (
        tempfile.TemporaryDirectory(prefix="petalgate-", dir=None if short else "/tmp") as folder,
        subprocess.Popen(
            ["/bin/sh", "-c", _SWEEPER, folder],
            env={"PATH": os.defpath},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as sweeper,
    ):
        try:
            yield Path(folder)
        finally:
            sweeper.send_signal(signal.SIGKILL)
