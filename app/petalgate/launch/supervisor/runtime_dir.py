"""A private folder for sockets and addresses, which is removed however this process ends."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Its input closes even if we get a SIGKILL. It pauses so that the children, which notice likewise, exit first.
_CLEANUP_SCRIPT = 'read line; sleep 1; rm -rf -- "$0"'


@contextlib.contextmanager
def temporary_runtime_dir() -> Iterator[Path]:
    # A socket's path has about 100 bytes, which a long TMPDIR would use up.
    short = len(tempfile.gettempdir()) < 60
    with (
        tempfile.TemporaryDirectory(prefix="petalgate-", dir=None if short else "/tmp") as folder,
        subprocess.Popen(
            ["/bin/sh", "-c", _CLEANUP_SCRIPT, folder],
            env={"PATH": os.defpath},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as cleaner,
    ):
        try:
            yield Path(folder)
        finally:
            cleaner.kill()
