"""A removal deletes what was fetched for one model, and nothing that anyone else has or uses."""

import filelock
import pytest

from petalgate_common.errors import StartupError
from petalgate_common.model_store.download_log import DownloadLog, record_files_in
from petalgate_common.model_store.downloader import ModelDownloader
from petalgate_common.model_store.hashes import file_digest
from petalgate_common.model_store.store import FileInfo, Manifest, ModelStore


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


def test_another_programs_download_into_the_same_repository_is_left_alone(tmp_path, log_of):
    ours, theirs = (written(tmp_path / f"repository/blobs/{etag}.0f.incomplete") for etag in "12")
    with filelock.FileLock(written(tmp_path / ".locks/repository/2.lock")):
        log_of("model", [tmp_path / "repository/snapshots/c/weights"]).remove()
    assert (ours.exists(), theirs.exists()) == (False, True)


@pytest.mark.parametrize("order", [("hub", "folder"), ("folder", "hub")])
def test_a_model_keeps_a_file_whose_content_a_removed_model_had_too(tmp_path, log_of, order):
    stores = {}
    for model in order:
        copy = written(tmp_path / model / "tokenizer.json")
        texts = {copy.name: FileInfo(sha256=file_digest(copy), size=10)}
        store = stores[model] = ModelStore(folder=tmp_path / "stores" / model, blobs=tmp_path / "blobs")
        store.set_manifest(Manifest(model=model, revision=None, num_blocks=1, texts=texts, shards={}))
        record_files_in(log_of(model, [copy] if model == "hub" else []).path)
        ModelDownloader(store, None).add_local_copy(copy.parent)
        record_files_in(None)
    log_of("hub").remove()
    assert (stores["folder"].folder / "tokenizer.json").read_bytes() == b"x" * 10
