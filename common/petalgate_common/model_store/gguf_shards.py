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

from petalgate_proto.process import StartupError
from petalgate_proto.shelf import ByteRanges, FileName
from petalgate_proto.stored import Stored
from petalgate_worker.model.loading.digests import remembered

INDEX = "gguf-index.json"
# The rope factors are part of the config, so every machine takes them with the headers.
ROPE_SHARD = "rope-factors"
_CHUNK_BYTES = 4 * 2**20


class Part(BaseModel):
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
        """Names the whole file, among digests and on a shelf."""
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

    def divided(self, tensor_offsets: Mapping[str, int]) -> "Part":
        """With its shards. A tensor takes the padding after it along, which keeps the next one aligned."""
        starts = sorted((offset, self.shard_for(name)) for name, offset in tensor_offsets.items())
        starts.insert(0, (0, self.header_shard))
        runs = [next(run) for _, run in itertools.groupby(starts, key=lambda start: start[1])]
        shards: dict[str, ByteRanges] = {}
        for (start, shard), (stop, _) in itertools.pairwise([*runs, (self.size, "")]):
            shards[shard] = (*shards.get(shard, ()), (start, stop))
        return self.model_copy(update={"shards": shards})


class Index(Stored):
    """Tells the machines of a cluster where each shard is in the model's files."""

    parts: tuple[Part, ...]

    def part_with(self, shard: str) -> Part | None:
        return next((part for part in self.parts if shard in part.shards), None)


def hash_part(part: Part, source: Path) -> dict[str, str]:
    """The SHA-256 of each shard, and of the file under `file_key`, from one pass that is remembered.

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

    try:
        found: dict[str, str] = json.loads(remembered(sorted(set(paths.values())), compute, ranges))
    except OSError as error:
        raise StartupError(f"cannot read {error.filename or source}: {error.strerror}") from error
    return found
