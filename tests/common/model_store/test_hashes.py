"""When a file is read for its hash, and when a known hash is taken."""

import hashlib
import os
import shutil

import psutil
import pytest

from petalgate_common.model_store.hashes import file_digest
from petalgate_common.model_store.store import FileInfo, ModelStore

DATA = bytes(range(256)) * 2**14
INFO = FileInfo(sha256=hashlib.sha256(DATA).hexdigest(), size=len(DATA))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def store(tmp_path):
    return ModelStore(folder=tmp_path / "model", blobs=tmp_path / "blobs")


def times_read(store, path):
    """How often the store reads the file to accept it."""
    before = psutil.Process().io_counters().read_chars
    assert store.put_if_matches("a", path, INFO)
    return round((psutil.Process().io_counters().read_chars - before) / len(DATA))


def write(path, data=DATA):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


@pytest.mark.parametrize("shared_between_repositories", [False, True])
def test_a_file_in_the_hubs_cache_is_never_read(store, tmp_path, shared_between_repositories):
    blob = tmp_path / "hub/models--org--m/blobs" / INFO.sha256
    if shared_between_repositories:
        link(blob, write(tmp_path / "hub/blobs/ab" / ("ab" * 32)))
    else:
        write(blob)
    snapshot = link(tmp_path / "hub/models--org--m/snapshots/commit/a", blob)
    assert [times_read(store, path) for path in (snapshot, store.folder / "a")] == [0, 0]
    assert file_digest(store.blobs / INFO.sha256) == INFO.sha256


def test_a_file_of_the_users_is_read_once(store, tmp_path):
    path = write(tmp_path / "mine/a")
    assert [times_read(store, each) for each in (path, path, store.folder / "a")] == [1, 0, 0]


def test_an_earlier_runs_download_is_not_read_even_without_the_cache_of_hashes(store, cache):
    assert times_read(store, write(store.blobs / INFO.sha256)) == 1
    shutil.rmtree(cache)
    assert times_read(store, store.folder / "a") == 0


@pytest.mark.parametrize(
    ("where", "seconds_later"),
    [(f"blobs/{INFO.sha256}", 1), ("mine/a", 1), ("mine/a", -60), ("mine/blobs/model/a", -60)],
)
def test_a_file_that_was_written_over_is_noticed(store, tmp_path, where, seconds_later):
    store.put("a", INFO.sha256, path := write(tmp_path / where))
    write(path, DATA[::-1])
    os.utime(path, (0, (store.folder / "a").lstat().st_mtime + seconds_later))
    assert not store.put_if_matches("a", store.folder / "a", INFO)
