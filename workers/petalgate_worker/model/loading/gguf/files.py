"""The files of a GGUF model: their headers, and each tensor's bytes."""

import mmap
import re
from collections.abc import Iterable
from pathlib import Path

from petalgate_proto.process import StartupError
from petalgate_proto.shelf import Manifest
from petalgate_worker.model.loading.digests import file_digest
from petalgate_worker.model.loading.gguf.header import TensorInfo, parse_header

__all__ = ["GgufFiles", "TensorInfo", "open_gguf"]


class GgufFiles:
    def __init__(self, name: str, paths: list[Path]) -> None:
        self.name = name
        self.revision: str | None = None
        self.folder = paths[0].parent
        self.tensors: dict[str, TensorInfo] = {}
        self._paths = {path.name: path for path in paths}
        self._views: dict[str, memoryview] = {}
        self._shards: dict[str, str] = {}
        for path in reversed(paths):
            try:
                with path.open("rb") as file:
                    view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            except (OSError, ValueError) as error:
                raise StartupError(f"cannot read {path}: {error}") from error
            header = parse_header(
                str(path), lambda at, size, view=view: bytes(view[at : at + size]), len(view)
            )  # type: ignore[misc]
            self.metadata = header.metadata
            self.tensors = header.tensors | self.tensors
            self._views[path.name] = view
            self._shards |= dict.fromkeys(header.tensors, path.name)

    def buffer(self, tensor_name: str) -> memoryview:
        tensor = self.tensors[tensor_name]
        return self._views[self.shard_of(tensor_name)][tensor.offset : tensor.offset + tensor.size]

    def shard_of(self, tensor_name: str) -> str:
        return self._shards[tensor_name]

    def header_files(self) -> list[str]:
        return self.shards[:1]

    @property
    def shards(self) -> list[str]:
        return list(self._paths)

    def require(self, name: str) -> Path:
        return self._paths[name]

    def digests(self, shards: Iterable[str] | None = None) -> dict[str, str]:
        return {name: file_digest(self._paths[name]) for name in shards or self.shards}

    def describe(self, num_blocks: int, earlier: Manifest | None) -> Manifest:
        raise StartupError(f"cannot share {self.name} with other machines")


def open_gguf(model: str, revision: str | None = None, folder: Path | None = None) -> GgufFiles | None:
    """None if --model does not name a GGUF model."""
    path = folder or Path(model).expanduser()
    if path.suffix != ".gguf":
        return None
    if split := re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", path.name):
        names = [f"{split[1]}-{n:05}-of-{split[2]}.gguf" for n in range(1, int(split[2]) + 1)]
        return GgufFiles(model, [path.with_name(name) for name in names])
    return GgufFiles(model, [path])
