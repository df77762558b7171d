"""Finds whole copies of a cluster's GGUF files on this machine, and shelves their shards without copying them."""

from pathlib import Path

from petalgate_proto.shelf import Content, Shelf, Slice
from petalgate_worker.model.loading.gguf.layout import Part, hash_part
from petalgate_worker.model.loading.gguf.variants import gguf_sizes, part_names


def gguf_files_at(path: Path) -> list[Path]:
    """Those in a folder, or a file and its other parts."""
    if path.is_dir():
        return [path / name for name in sorted(gguf_sizes(path))]
    return [path.with_name(name) for name in part_names(path.name)] if path.is_file() else []


def shelve_whole(shelf: Shelf, part: Part, candidates: list[Path]) -> Path | None:
    """Takes the first that is the file. If none is, the shelf forgets any copy that it had."""
    for path in candidates:
        if path.is_file() and path.stat().st_size == part.size:
            hashes = hash_part(part, path)
            if hashes[part.file_key] == part.sha256:
                shelf.put(part.file_key, hashes[part.file_key], path)
                for shard, ranges in part.shards.items():
                    content = Content(sha256=hashes[shard], size=part.shard_size(shard))
                    shelf.put_slice(shard, Slice(content=content, file=part.file_key, ranges=ranges))
                return path
    shelf.drop(part.file_key)
    return None
