"""This user's private folder for sockets and short-lived files, out of the way of whatever cleans /tmp."""

import contextlib
import hashlib
import os
import re
import shutil
import socket
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from petalgate_common.errors import StartupError

# A socket's path has at most 103 bytes on macOS. A subfolder and the longest name, p2pd's, take 39 of them.
_MAX_PATH_BYTES = 64
# gRPC and libp2p read the path as part of an address, in which other characters have a meaning.
_PLAIN_PATH = re.compile(r"/[A-Za-z0-9_./@+-]+")
_PREFIX = "r-"


def runtime_root() -> Path:
    """The first candidate that is private to this user and can hold a socket. It is made if it is missing."""
    problems = []
    for folder in _candidates():
        try:
            _make_private(folder)
            return folder
        except OSError as error:
            problems.append(f"{folder}: {error.strerror or error}")
    raise StartupError(f"found no folder for sockets ({'; '.join(problems)}); set XDG_RUNTIME_DIR to one")


@contextlib.contextmanager
def runtime_subfolder() -> Iterator[Path]:
    """A new folder in `runtime_root`, removed at the end. Those that a power cut left are removed first."""
    root = runtime_root()
    booted_at = time.time() - time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
    for other in root.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if other.stat().st_mtime < booted_at:
                shutil.rmtree(other)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=root, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


class RestorableFolder:
    """Remembers the owners and modes of a folder and its parents, in order to make them again."""

    def __init__(self, folder: Path) -> None:
        folder = folder.resolve()
        self._parts = [(part, part.lstat()) for part in (*reversed(folder.parents), folder)]

    def restore(self) -> None:
        """Raises `OSError` if it cannot, or if another user has made one of them in the meantime."""
        for part, before in self._parts:
            if not os.path.lexists(part):
                part.mkdir(mode=0o700, exist_ok=True)
                part.chmod(stat.S_IMODE(before.st_mode))
            if part.lstat().st_uid not in (before.st_uid, os.geteuid()):
                raise PermissionError(f"{part} now belongs to another user")


def _candidates() -> Iterator[Path]:
    if given := os.environ.get("XDG_RUNTIME_DIR"):
        yield Path(given, "petalgate")
    # Several machines may share one home folder.
    host = hashlib.sha256(os.fsencode(socket.gethostname())).hexdigest()[:6]
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    yield Path(state, "petalgate", f"run-{host}")
    # The last resort, as in a container whose root is read-only.
    for temporary in dict.fromkeys([os.environ.get("TMPDIR") or "/tmp", "/tmp"]):
        yield Path(temporary, f"petalgate-{os.geteuid()}")


def _make_private(folder: Path) -> None:
    if len(os.fsencode(folder)) > _MAX_PATH_BYTES or not _PLAIN_PATH.fullmatch(str(folder)):
        raise OSError(f"not an absolute path of at most {_MAX_PATH_BYTES} letters, digits and _./@+-")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
        raise OSError("it is a link, or belongs to another user")
    if stat.S_IMODE(found.st_mode) != 0o700:
        folder.chmod(0o700)
    # Some shared and foreign file systems hold files but no sockets.
    probe = folder / f".{os.urandom(6).hex()}"
    with socket.socket(socket.AF_UNIX) as trial:
        trial.bind(str(probe))
    probe.unlink(missing_ok=True)
