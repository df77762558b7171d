import os
import socket
import stat
import tempfile
from pathlib import Path

import pytest

from petalgate_common.errors import StartupError
from petalgate_common.security import runtime_dir
from petalgate_common.security.runtime_dir import RestorableFolder, runtime_root, runtime_subfolder


@pytest.fixture
def base(monkeypatch):
    """Holds every candidate but /tmp itself. pytest's folders are too long for sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        for variable, folder in {
            "XDG_RUNTIME_DIR": "run",
            "XDG_STATE_HOME": "state",
            "TMPDIR": "tmp",
        }.items():
            monkeypatch.setenv(variable, f"{name}/{folder}")
        yield Path(name)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_root_is_private_even_if_it_was_not(base):
    (base / "run/petalgate").mkdir(parents=True, mode=0o755)
    assert (runtime_root(), mode(runtime_root())) == (base / "run/petalgate", 0o700)
    assert not list(runtime_root().iterdir())


@pytest.mark.parametrize(
    "given", ["", "relative", "{}/" + "x" * 60, "{}/a b", "{}/50%", "{}/file", "{}/link"]
)
def test_a_candidate_that_cannot_hold_private_sockets_is_passed_over(base, monkeypatch, given):
    (base / "file").touch()
    (base / "link").mkdir()
    (base / "link/petalgate").symlink_to(base)
    monkeypatch.setenv("XDG_RUNTIME_DIR", given.format(base))
    assert runtime_root().parent == base / "state/petalgate"
    monkeypatch.setenv("XDG_STATE_HOME", f"{base}/file")
    assert runtime_root().parent == base / "tmp"


def test_the_longest_root_has_room_for_the_longest_socket(base, monkeypatch):
    longest = f"{base}/".ljust(64 - len("/petalgate"), "x")
    monkeypatch.setenv("XDG_RUNTIME_DIR", longest)
    with runtime_subfolder() as folder, socket.socket(socket.AF_UNIX) as trial:
        trial.bind(path := f"{folder}/p2pclient-12345678901.sock")
        assert path.startswith(longest)
        assert len(path) <= 103


def test_folders_of_another_user_are_refused_by_name(base, monkeypatch):
    other = os.geteuid() + 1
    monkeypatch.setattr(runtime_dir, "_candidates", lambda: [base / "run"])
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.raises(StartupError, match=f"{base}/run: .*another user.*set XDG_RUNTIME_DIR"):
        runtime_root()


def test_only_folders_from_before_the_boot_are_swept(base):
    with runtime_subfolder() as running, runtime_subfolder() as left:
        os.utime(left, (0, 0))
        with runtime_subfolder() as new:
            assert set(runtime_root().iterdir()) == {running, new}
    assert not list(runtime_root().iterdir())


def test_a_folder_is_made_again_with_the_modes_that_it_had(base):
    (inner := base / "outer/inner").mkdir(parents=True)
    inner.chmod(0o770)
    inner.parent.chmod(0o711)
    restorable = RestorableFolder(inner)
    inner.rmdir()
    inner.parent.rmdir()
    restorable.restore()
    assert (mode(inner.parent), mode(inner)) == (0o711, 0o770)
