"""How a GGUF file divides into shards: its header, each block's tensors, and each tensor outside the blocks.

A shard is some byte ranges of one file, and is stored as those ranges joined. Every byte of a file is in
exactly one shard, so the shards together can be checked against the hash of the whole file.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from petalgate_common.errors import StartupError
from petalgate_common.files import StoredRecord, read_record, reading, write_private, writing
from petalgate_common.model_store.hashes import cached_digest
from petalgate_common.model_store.store import ByteRanges, FileInfo, FileName, ModelStore, ShardSlice

INDEX = "gguf-index.json"
# The rope factors are part of the config, so every machine takes them with the headers.
ROPE_SHARD = "rope-factors"
_CHUNK_BYTES = 4 * 2**20


class GgufPart(BaseModel):
    """One file of a model. A model that is not split has one part."""

    model_config = ConfigDict(frozen=True)

    # From 1.
    number: int
    # Its path in the hub's repository, or its file's name.
    name: str
    size: int
    # None for a local file that has not been hashed.
    sha256: str | None = None
    shards: dict[FileName, ByteRanges] = {}

    @property
    def header_shard(self) -> str:
        return f"gguf-header-{self.number}"

    @property
    def file_key(self) -> str:
        """Names the whole file, among digests and in a `ModelStore`."""
        return f"gguf-file-{self.number}"

    def shard_size(self, shard: str) -> int:
        return sum(stop - start for start, stop in self.shards[shard])

    def offset_in(self, shard: str, file_offset: int) -> int:
        """Where a byte of the file is in the shard that has it."""
        return sum(
            min(stop, file_offset) - start for start, stop in self.shards[shard] if start < file_offset
        )

    def shard_for(self, tensor_name: str) -> str:
        if block := re.match(r"blk\.[0-9]{1,4}(?=\.)", tensor_name):
            group = block[0]
        elif tensor_name.startswith("rope_"):
            group = ROPE_SHARD
        else:
            group = tensor_name if re.fullmatch(r"\w[\w.]{0,99}", tensor_name, re.ASCII) else "other-tensors"
        return group if self.number == 1 else f"{group}-{self.number}"

    def divided(self, tensor_offsets: Mapping[str, int]) -> "GgufPart":
        """With its shards. A tensor takes the padding after it along, which keeps the next one aligned."""
        starts = sorted((offset, self.shard_for(name)) for name, offset in tensor_offsets.items())
        starts.insert(0, (0, self.header_shard))
        runs = [next(run) for _, run in itertools.groupby(starts, key=lambda start: start[1])]
        shards: dict[str, ByteRanges] = {}
        for (start, shard), (stop, _) in itertools.pairwise([*runs, (self.size, "")]):
            shards[shard] = (*shards.get(shard, ()), (start, stop))
        return self.model_copy(update={"shards": shards})


class GgufIndex(StoredRecord):
    """Tells the machines of a cluster where each shard is in the model's files."""

    parts: tuple[GgufPart, ...]

    def part_with(self, shard: str) -> GgufPart | None:
        return next((part for part in self.parts if shard in part.shards), None)


def read_index(folder: Path) -> GgufIndex:
    if index := read_record(folder / INDEX, GgufIndex):
        return index
    raise StartupError(f"{folder} has lost its {INDEX}; start again")


def put_index(store: ModelStore, index: GgufIndex) -> None:
    """The gateway's machine makes the index, so no folder or repository has it to download."""
    write_private(store.blobs / store.manifest().texts[INDEX].sha256, index.model_dump_json())


def hash_part(part: GgufPart, source: Path) -> dict[str, str]:
    """The SHA-256 of each shard, and of the file under `file_key`, from one pass whose result is cached.

    `source` is the whole file, or a folder that has all its shards.
    """
    whole = not source.is_dir()
    paths = {shard: (source if whole else source / shard).resolve() for shard in part.shards}
    ranges = sorted((start, stop, shard) for shard in part.shards for start, stop in part.shards[shard])

    def compute() -> str:
        hashes = {name: hashlib.sha256() for name in (part.file_key, *part.shards)}
        # Read and not mapped, so that other blocks' pages do not count as this process's memory.
        buffer = memoryview(bytearray(_CHUNK_BYTES))
        with ThreadPoolExecutor(1) as second_thread:
            for start, stop, shard in ranges:
                with paths[shard].open("rb") as file:
                    file.seek(start if whole else part.offset_in(shard, start))
                    for at in range(start, stop, _CHUNK_BYTES):
                        chunk = buffer[: min(_CHUNK_BYTES, stop - at)]
                        if file.readinto(chunk) < len(chunk):
                            raise StartupError(f"{paths[shard]} was cut short after it was opened")
                        updated = second_thread.submit(hashes[part.file_key].update, chunk)
                        hashes[shard].update(chunk)
                        updated.result()
        return json.dumps({name: each.hexdigest() for name, each in hashes.items()})

    with reading(source):
        found: dict[str, str] = json.loads(cached_digest(sorted(set(paths.values())), compute, ranges))
    return found


def add_whole_file(store: ModelStore, part: GgufPart, candidates: list[Path]) -> Path | None:
    """Adds the shards of the first candidate that is this file, in place. If none is, an earlier one is dropped."""
    with writing(store.folder):
        for path in candidates:
            if not path.is_file() or path.stat().st_size != part.size:
                continue
            if (hashes := hash_part(part, path))[part.file_key] == part.sha256:
                store.put(part.file_key, hashes[part.file_key], path)
                for shard, ranges in part.shards.items():
                    info = FileInfo(sha256=hashes[shard], size=part.shard_size(shard))
                    store.put_slice(shard, ShardSlice(content=info, file=part.file_key, ranges=ranges))
                return path
        store.drop(part.file_key)
    return None
