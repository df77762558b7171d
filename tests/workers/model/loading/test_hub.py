"""Models from a stand-in hub: variants, byte ranges, broken transfers and files that are absent."""

import contextlib
import hashlib
import json
import shutil

import huggingface_hub
import pytest

from petalgate_common.errors import StartupError
from petalgate_worker.model.loading.gguf import download
from petalgate_worker.model.loading.gguf.files import open_gguf
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from tests.support.gguf import as_gguf
from tests.support.hub import StandInHub
from tests.support.raw_gguf import flipping, of_block, read_all, write_random_gguf

MODEL = "org/m-GGUF:Q8_0"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "_RETRY_SECONDS", 0)
    with contextlib.closing(StandInHub(tmp_path / "repositories")) as hub:
        hub.use(monkeypatch, tmp_path / "hf")
        yield hub


@pytest.fixture
def tensors(hub):
    return write_random_gguf(hub.root / "m-GGUF/m-Q8_0.gguf")


def size_of(tensors):
    """With the padding after each."""
    return sum(-(-len(data) // 32) * 32 for data in tensors.values())


@pytest.mark.parametrize("mirror", [False, True])
def test_variants_are_listed_with_their_sizes_and_chosen_by_name(hub, tensors, mirror):
    hub.mirror = mirror
    split = write_random_gguf(hub.root / "m-GGUF/Q4_K_M/m-Q4_K_M.gguf", 1, rows=256, split_max_tensors=4)
    write_random_gguf(hub.root / "m-GGUF/mmproj-m-F16.gguf", rows=1)
    (hub.root / "m-GGUF/config.json").write_text("{}")
    for model, problem in {"org/m-GGUF": "has 2 variants", "org/m-GGUF:F16": "has no variant F16"}.items():
        with pytest.raises(StartupError) as raised:
            open_gguf(model)
        assert str(raised.value) == (
            f"org/m-GGUF {problem}; choose one as org/m-GGUF:VARIANT, from Q4_K_M (580.1 KiB), Q8_0 (1.1 MiB)"
        )
    assert hub.sent_bytes == 0
    assert read_all(open_gguf("org/m-GGUF:q4_k_m"), split) == split
    assert read_all(open_gguf(MODEL), tensors) == tensors


def test_only_the_header_and_the_blocks_asked_for_are_fetched_and_kept(hub, tensors, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    files, block = open_gguf("org/m-GGUF"), of_block(tensors, 2)
    assert (files.revision, hub.sent_bytes) == (hub.commit, 8 + 2**18)
    hub.sent_bytes = 0
    assert read_all(files, block) == block
    assert (hub.sent_bytes, hub.storage_tokens) == (size_of(block), [])
    kept = sum(path.stat().st_size for path in (tmp_path / "hf").rglob("*") if path.is_file())
    assert size_of(block) < kept < size_of(block) + 2048
    whole = open_gguf(str(hub.root / "m-GGUF"))
    assert files.digests() == whole.digests(["blk.2"]) == {n: whole.digests()[n] for n in files.digests()}
    assert files.file_digests() == whole.file_digests()


def test_a_transfer_that_keeps_breaking_off_sends_no_byte_twice(hub, tensors):
    files, block = open_gguf(MODEL), of_block(tensors, 1)
    hub.sent_bytes, hub.cut_after = 0, 30_000
    assert read_all(files, block) == block
    assert hub.sent_bytes == size_of(block)


@pytest.mark.parametrize("budget", [1000, 200_000])
def test_the_next_start_goes_on_from_where_the_last_ended(hub, tensors, budget):
    files, block = open_gguf(MODEL), of_block(tensors, 1)
    hub.sent_bytes, hub.budget = 0, budget
    with pytest.raises(StartupError, match=r"cannot get m-Q8_0\.gguf of org/m-GGUF from the hub"):
        files.require("blk.1")
    hub.budget = 2**60
    assert read_all(open_gguf(MODEL), block) == block
    assert hub.sent_bytes == size_of(block)


def test_a_cached_model_starts_without_the_hub_and_outlasts_its_commit(hub, tensors):
    read_all(files := open_gguf(MODEL), tensors)
    digests, hub.sent_bytes = files.digests(), 0
    hub.requests.clear()
    assert (open_gguf(MODEL, hub.commit).digests(), hub.requests) == (digests, [])
    hub.commit = "b" * 40
    for change in (lambda: None, lambda: hub.statuses.update(listing=503), hub.close):
        change()
        files = open_gguf(MODEL)
        assert (read_all(files, tensors), files.digests(), files.revision) == (tensors, digests, hub.commit)
    assert hub.sent_bytes == 0
    with pytest.raises(StartupError, match="not in the cache and the hub is out of reach"):
        open_gguf("org/other:Q8_0")


@pytest.mark.parametrize("away", [False, True])
def test_a_file_that_another_tool_downloaded_is_used(hub, tensors, away):
    huggingface_hub.hf_hub_download("org/m-GGUF", "m-Q8_0.gguf")
    hub.sent_bytes = 0
    if away:
        hub.close()
    assert (read_all(open_gguf(MODEL), tensors), hub.sent_bytes) == (tensors, 0)


def test_wrong_bytes_fail_the_files_hash_and_are_fetched_anew(hub, tensors):
    hub.alter = flipping(tensors["blk.3.attn_q.weight"])
    read_all(files := open_gguf(MODEL), tensors)
    with pytest.raises(StartupError, match=r"does not have the SHA-256 of m-Q8_0\.gguf"):
        files.digests()
    hub.alter = bytes
    files = open_gguf(MODEL)
    assert read_all(files, tensors) == tensors
    assert files.digests() == open_gguf(str(hub.root / "m-GGUF")).digests()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda hub: setattr(hub, "serves_ranges", False), "does not serve byte ranges"),
        (lambda hub: setattr(hub, "alter", lambda data: data + b"more"), "a file of another size"),
        (lambda hub: write_random_gguf(hub.root / "m-GGUF/m-Q8_0.gguf", seed=1), "another SHA-256"),
        (lambda hub: hub.statuses.update({"m-Q8_0.gguf": 503}), "it answered 503"),
    ],
)
def test_an_answer_that_is_not_the_range_of_the_pinned_file_is_not_kept(hub, tensors, fault, cause):
    files = open_gguf(MODEL)
    fault(hub)
    with pytest.raises(StartupError, match=cause):
        files.require("blk.0")
    assert not any(path.stat().st_size for path in files.folder.glob("blk.*"))


def test_a_bad_file_on_the_hub_is_refused_by_its_header(hub, tensors):
    path = hub.root / "m-GGUF/m-Q8_0.gguf"
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(StartupError, match=r"m-Q8_0\.gguf of org/m-GGUF is cut short"):
        open_gguf(MODEL)
    assert hub.sent_bytes == 8 + 2**18
    path.rename(path.with_name("m-Q8_0-00002-of-00002.gguf"))
    with pytest.raises(StartupError, match=r"lacks m-Q8_0-00001-of-00002\.gguf"):
        open_gguf(MODEL)


def test_a_repository_without_a_config_is_found_to_hold_gguf(hub, tiny):
    (hub.root / "bare").mkdir(parents=True)
    path = shutil.copy(as_gguf(tiny), hub.root / "bare")
    source = open_source("org/bare")
    # Its fingerprint does not depend on which shards a machine holds.
    assert source.fingerprint() == open_source(path).fingerprint()
    assert source.digests() != open_source(path).digests()
    hub.close()
    assert open_source("org/bare").config == source.config


@pytest.fixture
def plain(hub):
    (folder := hub.root / "plain").mkdir(parents=True)
    for name in ("config.json", "tokenizer.json", "chat_template.jinja"):
        (folder / name).write_text("{}")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"norm": "model.safetensors"}}')
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 2]}))
    return folder


def test_a_safetensors_repository_is_not_listed(hub, plain):
    assert (open_gguf("org/plain"), hub.requests) == (None, [])


def test_a_repository_with_a_config_and_only_gguf_weights_offers_them(hub, plain):
    write_random_gguf(plain / "m-Q8_0.gguf")
    with pytest.raises(StartupError, match=r"choose one as org/plain:VARIANT, from Q8_0 \(1\.1 MiB\)"):
        SafetensorsSource("org/plain").require("model.safetensors")


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("generation_config.json", SafetensorsSource.generation_config),
        ("chat_template.jinja", SafetensorsSource.fetch_tokenizer),
        ("model.safetensors.index.json", lambda checkpoint: checkpoint.shards),
    ],
)
@pytest.mark.parametrize("status", [503, None])
def test_a_file_that_the_hub_fails_to_give_is_not_taken_as_absent(
    hub, plain, monkeypatch, name, read, status
):
    # The client's own retries take 23 s.
    backoff = huggingface_hub.utils._http._http_backoff_base
    monkeypatch.setattr(
        huggingface_hub.utils._http,
        "_http_backoff_base",
        lambda *a, **k: backoff(*a, **k | {"max_retries": 0}),
    )
    checkpoint = SafetensorsSource("org/plain")
    if status:
        hub.statuses[name] = status
    else:
        hub.close()
    with pytest.raises(
        StartupError, match=f"{name} of org/plain: the hub answered 503" if status else "reach"
    ):
        read(checkpoint)
    if status:
        hub.statuses.clear()
        read(checkpoint)
        assert (checkpoint.folder / name).is_file()


def test_a_shards_hash_that_the_hub_fails_to_give_is_not_left_out(hub, plain):
    (plain / "model.safetensors").write_bytes(b"weights")
    hub.statuses["model.safetensors"] = 503
    with pytest.raises(StartupError, match="the hub answered 503"):
        SafetensorsSource("org/plain").digests()
    hub.statuses.clear()
    assert SafetensorsSource("org/plain").digests() == {
        "model.safetensors": hashlib.sha256(b"weights").hexdigest()
    }


@pytest.mark.parametrize("mirror", [False, True])
def test_a_404_means_absent_and_is_remembered_for_a_start_without_the_hub(hub, plain, mirror):
    hub.mirror = mirror
    (plain / "generation_config.json").unlink()
    assert SafetensorsSource("org/plain").generation_config() == {}
    hub.close()
    assert SafetensorsSource("org/plain").generation_config() == {}
