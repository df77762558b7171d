"""GGUF files on this machine: the parser, split files, folders and hashes."""

import hashlib
import random
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import psutil
import pytest

from petalgate_common.errors import StartupError
from petalgate_common.model_store.gguf_variants import choose_variant, find_variants
from petalgate_worker.model.loading.gguf.files import open_gguf
from petalgate_worker.model.loading.gguf.header import parse_header
from tests.support.raw_gguf import flipping, read_all, write_random_gguf


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def refusal(model):
    with pytest.raises(StartupError) as raised:
        open_gguf(str(model))
    assert str(raised.value).isprintable()
    return str(raised.value)


def parse(data):
    return parse_header("x.gguf", lambda at, size: data[at : at + size], len(data))


def test_the_parser_agrees_with_the_gguf_package(tmp_path):
    write_random_gguf(path := tmp_path / "m.gguf", rows=4)
    files = open_gguf(str(path))
    assert {
        tensor.name: (tensor.shape, tensor.format.name, tensor.offset, tensor.size)
        for tensor in files.tensors.values()
    } == {
        tensor.name: (tuple(tensor.shape[::-1]), tensor.tensor_type.name, tensor.data_offset, tensor.n_bytes)
        for tensor in gguf.GGUFReader(path).tensors
    }
    assert files.buffer("token_embd.weight").readonly


def test_a_large_vocabulary_is_decoded_only_when_it_is_asked_for(tmp_path):
    words = [f"wörd{index}" for index in range(150_000)]
    write_random_gguf(path := tmp_path / "m.gguf", rows=4, vocabulary=words)
    open_gguf(str(path))
    tracemalloc.start()
    files = open_gguf(str(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20 < path.stat().st_size
    assert files.metadata["tokenizer.ggml.tokens"] == words


def after(data, marker, skip, code, value):
    at = data.index(marker) + len(marker) + skip
    return data[:at] + struct.pack(code, value) + data[at + struct.calcsize(code) :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "is not a GGUF file: it is empty"),
        (lambda data: b"<!doctype html>", "it is a web page"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda data: b"tjgg" + data[4:], "GGML format"),
        (lambda data: data[:100], "is cut short: it ends within its header"),
        (lambda data: data[:-100], "is cut short: it has"),
        (lambda data: data + bytes(2**22), "its header describes only"),
        (lambda data: after(data, b"GGUF", 0, ">I", 3), "big-endian"),
        (lambda data: after(data, b"GGUF", 0, "<I", 9), "GGUF version 9"),
        (lambda data: after(data, b"GGUF", 4, "<Q", 2**60), "1,152,921,504,606,846,976 tensors"),
        (lambda data: after(data, b"ggml.tokens", 8, "<Q", 2**40), "items in an array"),
        (lambda data: after(data, b"ggml.tokens", 16, "<Q", 2**50), "claims to be larger than"),
        (lambda data: after(data, b"token_embd.weight", 12, "<Q", 2**50), "claims the shape"),
        (lambda data: after(data, b"token_embd.weight", 20, "<I", 99), "unknown tensor type 99"),
        (lambda data: after(data, b"blk.3.ffn_up.weight", 24, "<Q", 2**50), "blk.3.ffn_up.weight starts at"),
        (lambda data: data.replace(b"blk.1.attn_q", b"blk.0.attn_q"), "the same name"),
        (lambda data: data.replace(b"blk.1.attn_q", b"blk.1\nattn_q"), "has the name"),
    ],
)
def test_a_bad_file_gets_one_line_with_its_name_and_the_cause(tmp_path, damage, cause):
    write_random_gguf(path := tmp_path / "m.gguf", rows=4)
    path.write_bytes(damage(path.read_bytes()))
    assert (message := refusal(path)).startswith(str(path))
    assert cause in message


def test_a_damaged_header_is_refused_or_describes_tensors_within_the_file(tmp_path):
    write_random_gguf(path := tmp_path / "m.gguf", rows=1, vocabulary=["a" * 500] * 9)
    sound, generator, accepted = path.read_bytes(), random.Random(0), 0
    # Not the text of the tokens, where any bytes will do.
    places = [at for at in range(parse(sound).size) if sound[at : at + 2] != b"aa"]
    for _ in range(3000):
        data = bytearray(sound)
        for at in generator.sample(places, generator.randint(1, 3)):
            number = generator.choice([0, 1, 8, 9, 2**31, 2**63, 2**64 - 1, generator.getrandbits(20)])
            new = generator.choice([generator.randbytes(1), struct.pack("<Q", number), b""])
            data[at : at + (len(new) or 1)] = new
        if generator.random() < 0.1:
            del data[generator.randrange(len(data)) :]
        try:
            header = parse(bytes(data))
        except StartupError as error:
            assert str(error).startswith("x.gguf ") and str(error).isprintable()
            continue
        accepted += 1
        assert len(dict(header.metadata)) == len(header.metadata)
        assert all(header.size <= t.offset < t.offset + t.size <= len(data) for t in header.tensors.values())
    assert 100 < accepted < 2000


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_file_opens_by_its_first_part_or_its_folder(tmp_path, small_first_shard):
    tensors = write_random_gguf(
        tmp_path / "m/m.gguf", rows=4, split_max_tensors=4, small_first_shard=small_first_shard
    )
    for model in (min((tmp_path / "m").iterdir()), tmp_path / "m"):
        assert read_all(open_gguf(str(model)), tensors) == tensors


def test_parts_that_do_not_make_one_model_are_refused(tmp_path):
    write_random_gguf(tmp_path / "m.gguf", rows=4, split_max_tensors=4)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    assert f"give the first, {first.name}" in refusal(second)
    assert "is part 1 of 3 by its header" in refusal(first.rename(tmp_path / "renamed.gguf"))
    (tmp_path / "renamed.gguf").rename(first)
    second.write_bytes(third.read_bytes())
    assert f"{second} is part 3 of 3 by its header" in refusal(first)
    second.unlink()
    assert f"there is no file {second}, one of the 3 parts" in refusal(first)
    assert f"lacks {second.name}" in refusal(tmp_path)
    assert "there is no file" in refusal(tmp_path / "absent.gguf")


def test_a_folder_with_several_variants_needs_a_choice(tmp_path):
    write_random_gguf(tmp_path / "m-Q8_0.gguf", rows=8)
    tensors = write_random_gguf(tmp_path / "small/m-Q4_K_M.gguf", rows=4)
    write_random_gguf(tmp_path / "mmproj-m-F16.gguf", rows=1)
    assert refusal(tmp_path).endswith(":VARIANT, from Q4_K_M (10.9 KiB), Q8_0 (19.8 KiB)")
    assert read_all(open_gguf(f"{tmp_path}:q4_k_m"), tensors) == tensors
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).touch()
    assert open_gguf(str(tmp_path)) is None


def test_variants_are_named_as_publishers_name_them():
    names = {
        "Q4_K_M": "Qwen3-0.6B-Q4_K_M.gguf",
        "Q4_K": "model.Q4_K.gguf",
        "IQ4_XS": "model-IQ4_XS-imatrix.gguf",
        "Q4_0": "gemma-3-1b-it-q4_0.gguf",
        "BF16": "BF16/model-00001-of-00001.gguf",
        "F16": "ggml-model-f16.gguf",
        "UD-Q2_K_XL": "model-UD-Q2_K_XL.gguf",
        "MXFP4": "gpt-oss-20b-mxfp4.gguf",
        "plain": "plain.gguf",
        "a-Q6_K.gguf": "a-Q6_K.gguf",
        "b-Q6_K.gguf": "b-Q6_K.gguf",
    }
    sizes = dict.fromkeys([*names.values(), "mmproj-F16.gguf", "model-imatrix.gguf", "README.md"], 1)
    assert find_variants(sizes) == names
    for choice, name in {**names, "q2_k_xl": names["UD-Q2_K_XL"]}.items():
        assert choose_variant("org/m", sizes, choice) == [name]
    with pytest.raises(StartupError, match="has 2 variants named Q6_K"):
        choose_variant("org/m", sizes, "Q6_K")


def test_a_changed_tensor_changes_the_hash_of_its_block_and_of_the_file(tmp_path):
    tensors = write_random_gguf(path := tmp_path / "m.gguf")
    before = open_gguf(str(path)).digests()
    assert before["gguf-file-1"] == hashlib.sha256(path.read_bytes()).hexdigest()
    path.write_bytes(flipping(tensors["blk.2.ffn_up.weight"])(path.read_bytes()))
    assert dict(before.items() - open_gguf(str(path)).digests().items()).keys() == {"blk.2", "gguf-file-1"}


def test_a_file_is_hashed_once_and_without_being_mapped(tmp_path):
    write_random_gguf(path := tmp_path / "m.gguf", rows=8192)
    opened = [open_gguf(str(path)) for _ in range(4)]

    def read_bytes():
        return psutil.Process().io_counters().read_chars

    before = read_bytes()
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda files: files.digests(), opened[:3]))
    assert together == [opened[3].digests()] * 3
    assert 1 <= (read_bytes() - before) / path.stat().st_size < 1.1
    assert str(path) not in Path("/proc/self/maps").read_text()
