"""A private folder for sockets and addresses, which is removed however this process ends."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from petalgate_common.security.runtime_dir import runtime_subfolder

# Its input closes even if we get a SIGKILL. It pauses so that the children, which notice likewise, exit first.
_CLEANUP_SCRIPT = 'read line; sleep 1; rm -rf -- "$0"'


@contextlib.contextmanager
def temporary_runtime_dir() -> Iterator[Path]:
    with (
        runtime_subfolder() as folder,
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
            yield folder
        finally:
            cleaner.kill()
