"""A removal deletes what was fetched for one model, and nothing that anyone else has or uses."""

import pytest

from petalgate_common.errors import StartupError
from petalgate_common.model_store.download_log import DownloadLog


@pytest.fixture
def log_of(tmp_path):
    def log_of(model, fetched=(), used=()):
        log = DownloadLog.of(tmp_path, model)
        with log.in_use(model):
            for path in (*fetched, *used):
                log.add(path, fetched=path in fetched)
        return log

    return log_of


def written(path, size=10):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"x" * size)
    return path


def in_hub_cache(repository, commit, name, blob):
    link = repository / "snapshots" / commit / name
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(f"../../blobs/{written(repository / 'blobs' / blob).name}")
    return link


def test_a_file_of_two_models_goes_with_the_last(tmp_path, log_of):
    shared, own, users = (written(tmp_path / name) for name in ("shared", "own", "users"))
    first, second = log_of("first", [shared, own], [users]), log_of("second", used=[shared])
    assert dict(first.disk_use()) == {"total_bytes": 30, "fetched_bytes": 20}
    first.remove()
    assert [path.exists() for path in (shared, own, users)] == [True, False, True]
    second.remove()
    assert (shared.exists(), DownloadLog.all_in(tmp_path)) == (False, [])


def test_a_blob_that_another_revision_links_to_stays(tmp_path, log_of):
    ours = [in_hub_cache(tmp_path, "new", name, name) for name in ("same", "changed")]
    users = in_hub_cache(tmp_path, "old", "same", "same")
    log_of("model", ours).remove()
    assert (users.exists(), [path.name for path in (tmp_path / "blobs").iterdir()]) == (True, ["same"])


def test_an_interrupted_download_is_counted_and_removed(tmp_path, log_of):
    partial = [
        written(tmp_path / name) for name in ("hub/blobs/1.incomplete", "blob.part", "shard-unfinished")
    ]
    log = log_of("model", [tmp_path / name for name in ("hub/snapshots/c/weights", "blob", "shard")])
    assert log.disk_use().fetched_bytes == 30
    log.remove()
    assert not any(path.exists() for path in partial)


def test_nothing_is_removed_while_any_command_uses_the_model(tmp_path, log_of):
    log = log_of("model", [path := written(tmp_path / "weights")])
    with log.in_use("model"), pytest.raises(StartupError, match="another command"):
        log.remove()
    assert path.exists()
