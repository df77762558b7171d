"""The files of a GGUF model: which ones --model names, and each tensor's bytes and hash."""

import contextlib
import hashlib
import mmap
from collections.abc import Iterable, Sequence
from pathlib import Path

from petalgate_common.errors import StartupError
from petalgate_common.model_store import gguf_shards, gguf_variants
from petalgate_common.model_store.download_log import record_file
from petalgate_common.model_store.gguf_shards import INDEX, ROPE_SHARD, GgufIndex, GgufPart
from petalgate_common.model_store.gguf_variants import choose_variant, find_variants, is_gguf_name
from petalgate_common.model_store.hashes import file_digest
from petalgate_common.model_store.store import FileInfo, Manifest, read_manifest
from petalgate_worker.model.loading.gguf.download import cached_listing, cached_snapshot, list_repo
from petalgate_worker.model.loading.gguf.parts import (
    OpenPart,
    check_parts,
    open_hub_part,
    open_local_part,
    open_stored_part,
)


class GgufFiles:
    """A model's headers, and its tensors mapped read-only from whole files or from shards.

    A shard of a hub model is downloaded when it is first asked for. Any thread may call it, one at a time.
    """

    def __init__(
        self,
        name: str,
        parts: Sequence[OpenPart],
        revision: str | None = None,
        manifest: Manifest | None = None,
    ) -> None:
        """A `manifest` has the hashes that the cluster expects."""
        check_parts(parts)
        self.name = name
        self.revision = revision
        self.folder = parts[0].folder
        # The first part of a model that is not from the hub.
        self.path = None if revision else parts[0].whole
        self.metadata = parts[0].header.metadata
        self.tensors = {key: tensor for part in parts for key, tensor in part.header.tensors.items()}
        self._parts = parts
        self._listed = {
            key: each.sha256 for key, each in (manifest.files if manifest else {}).items() if each
        }
        self._shard_of = {key: part.layout.shard_for(key) for part in parts for key in part.header.tensors}
        self._part_of = {key: part for part in parts for key in (part.layout.file_key, *part.layout.shards)}
        self._views: dict[Path, memoryview] = {}

    def buffer(self, tensor_name: str) -> memoryview:
        tensor, shard = self.tensors[tensor_name], self.shard_of(tensor_name)
        part, path = self._part_of[shard], self.require(shard)
        if path not in self._views:
            self._views[path] = _map(path, part.layout.size if part.whole else part.layout.shard_size(shard))
        start = tensor.offset if part.whole else part.layout.offset_in(shard, tensor.offset)
        return self._views[path][start : start + tensor.size]

    def shard_of(self, tensor_name: str) -> str:
        return self._shard_of[tensor_name]

    def header_files(self) -> list[str]:
        return [part.layout.header_shard for part in self._parts]

    @property
    def shards(self) -> list[str]:
        """Those that hold tensors, and a name for each whole file, under which `digests` gives its hash."""
        headers = self.header_files()
        return [name for name in self._part_of if name not in headers]

    def require(self, name: str) -> Path:
        """The file that holds a shard. For the name of a whole file, that which holds its header."""
        part = self._part_of[name]
        shard = part.layout.header_shard if name == part.layout.file_key else name
        if part.whole:
            record_file(part.whole, fetched=False)
            return part.whole
        if part.hub_file:
            return part.hub_file.download(shard, part.layout.shards[shard])
        if not (part.folder / shard).is_file():
            raise StartupError(f"this machine does not hold {shard} of {self.name}; restart Petalgate here")
        return part.folder / shard

    def shard_bytes(self, name: str) -> int:
        layout = self._part_of[name].layout
        return layout.shard_size(layout.header_shard if name == layout.file_key else name)

    def digests(self, shards: Iterable[str] | None = None) -> dict[str, str]:
        """The SHA-256 of these shards, or of all, and of the files that they are from.

        It leaves out a shard that is not here and whose hash no machine with the whole file has supplied.
        """
        wanted = set(shards or self.shards)
        found: dict[str, str] = {}
        for part in self._parts:
            if names := [name for name in (part.layout.file_key, *part.layout.shards) if name in wanted]:
                known = self._listed | self._hashes(part, names)
                found |= {name: known[name] for name in (part.layout.file_key, *names) if name in known}
        return found

    def file_digests(self) -> dict[str, str]:
        """The SHA-256 of each whole file. Unlike `digests`, it is the same whichever shards a machine holds."""
        return {part.file_key: part.sha256 or "" for part in self.index().parts}

    def index(self) -> GgufIndex:
        def hashed(part: OpenPart) -> GgufPart:
            sha256 = part.layout.sha256 or self._hashes(part, [])[part.layout.file_key]
            return part.layout.model_copy(update={"sha256": sha256})

        return GgufIndex(parts=tuple(map(hashed, self._parts)))

    def describe(self, num_blocks: int, earlier: Manifest | None) -> Manifest:
        """The manifest: it lists the shards, with their hashes where this machine has all of the file."""
        index = self.index().model_dump_json().encode()
        texts = {INDEX: FileInfo(sha256=hashlib.sha256(index).hexdigest(), size=len(index))}
        shards: dict[str, FileInfo | None] = {}
        for part in self._parts:
            layout = part.layout
            shared = [n for n in layout.shards if n == layout.header_shard or n.startswith(ROPE_SHARD)]
            for name in shared:
                self.require(name)
            known = {
                name: FileInfo(sha256=digest, size=layout.shard_size(name))
                for name, digest in self._hashes(part, shared).items()
                if name != layout.file_key
            }
            texts |= {name: known[name] for name in shared}
            shards |= {name: known.get(name) for name in layout.shards if name not in shared}
        # Another manifest makes every machine of the cluster join anew, which only the whole file is worth.
        same = earlier and (earlier.model, earlier.revision) == (self.name, self.revision)
        if earlier and same and earlier.texts == texts and not any(part.whole for part in self._parts):
            shards = earlier.shards
        return Manifest.build(
            self.name, revision=self.revision, num_blocks=num_blocks, texts=texts, shards=shards
        )

    def _hashes(self, part: OpenPart, shards: Iterable[str]) -> dict[str, str]:
        """Of the file, and of those of `shards` that are here. With all of the file here, of every shard."""
        layout = part.layout
        held = {name: path for name in layout.shards if (path := part.folder / name).is_file()}
        # A manifest lists every shard's hash only after they were checked against the file's.
        if part.whole or (len(held) == len(layout.shards) and not held.keys() <= self._listed.keys()):
            found = gguf_shards.hash_part(layout, part.whole or part.folder)
        else:
            found = {name: file_digest(held[name]) for name in shards if name in held}
        for name, digest in found.items():
            if self._listed.get(name, digest) != digest:
                path = part.whole or held[name].resolve()
                raise StartupError(f"{path} has changed since the start; restart Petalgate here")
        if layout.sha256 and found.setdefault(layout.file_key, layout.sha256) != layout.sha256:
            if part.whole:
                raise StartupError(f"{part.whole} does not have the SHA-256 of {part.label}; delete it")
            # The hash of the file cannot tell which shard is wrong.
            for path in held.values():
                with contextlib.suppress(OSError):
                    path.resolve().unlink()
            raise StartupError(
                f"what was downloaded does not have the SHA-256 of {part.label}; start again to download it anew"
            )
        return found


def open_gguf(model: str, revision: str | None = None, folder: Path | None = None) -> GgufFiles | None:
    """None if --model does not name a GGUF model, as far as can be told without delaying a safetensors model.

    With a `folder`, which may also be a GGUF file, `model` is only a name and a choice of variant.
    """
    base, variant = gguf_variants.split_variant(model)
    path = folder or Path(base).expanduser()
    if path.is_dir():
        return _open_folder(model, path, variant)
    if path.is_file():
        return _open_file(model, path) if is_gguf_name(path.name) or _has_magic(path) else None
    if folder or base.startswith(("/", ".", "~")) or base.count("/") != 1 or path.parent.is_dir():
        if is_gguf_name(path.name):
            raise StartupError(f"there is no file {path}; check {'--model-folder' if folder else '--model'}")
        if folder or base.startswith(("/", ".", "~")):
            return None
    if variant:
        return open_gguf_repo(model, revision)
    listing, snapshot = cached_listing(base, revision), cached_snapshot(base, revision)
    if listing.has_safetensors if listing else snapshot and any(snapshot.glob("*.safetensors*")):
        return None
    # Many GGUF repositories have a config.json. Those with another name are found by its absence.
    return open_gguf_repo(model, revision) if listing or "gguf" in base.lower() else None


def open_gguf_repo(model: str, revision: str | None) -> GgufFiles | None:
    """Asks the hub. Without a choice of variant, None unless it lists a GGUF model and no safetensors."""
    repo, variant = gguf_variants.split_variant(model)
    try:
        listing = list_repo(repo, revision)
    except StartupError:
        snapshot = cached_snapshot(repo, revision)
        if snapshot and (files := _open_folder(model, snapshot, variant)):
            return files
        if variant:
            raise
        return None
    if not variant and (listing.has_safetensors or not find_variants(listing.sizes)):
        return None
    parts = (
        GgufPart(number=number, name=name, **dict(listing.files[name]))
        for number, name in enumerate(choose_variant(repo, listing.sizes, variant), 1)
    )
    return GgufFiles(model, [open_hub_part(repo, listing.commit, part) for part in parts], listing.commit)


def _open_folder(model: str, folder: Path, variant: str | None) -> GgufFiles | None:
    if manifest := read_manifest(folder):
        if INDEX not in manifest.texts:
            return None
        parts = [open_stored_part(part, folder) for part in gguf_shards.read_index(folder).parts]
        return GgufFiles(model, parts, manifest=manifest)
    # A folder of safetensors may hold only some shards, or none of them.
    if not variant and (folder / "config.json").exists() and any(folder.glob("*.safetensors*")):
        return None
    sizes = gguf_variants.gguf_sizes(folder)
    if not sizes or (not variant and (folder / "config.json").exists() and not find_variants(sizes)):
        return None
    return _open_file(model, folder / choose_variant(str(folder), sizes, variant)[0])


def _open_file(model: str, path: Path) -> GgufFiles:
    paths = [path.with_name(name) for name in gguf_variants.part_names(path.name)]
    if path != paths[0]:
        raise StartupError(f"{path} is a later part of a split file; give the first, {paths[0].name}")
    if missing := [each for each in paths if not each.is_file()]:
        raise StartupError(f"there is no file {missing[0]}, one of the {len(paths)} parts of {path.name}")
    return GgufFiles(model, [open_local_part(number, each) for number, each in enumerate(paths, 1)])


def _has_magic(path: Path) -> bool:
    """Some tools name a model's file by its hash."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def _map(path: Path, size: int) -> memoryview:
    try:
        with path.open("rb") as file:
            view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    if len(view) != size:
        raise StartupError(f"{path} has {len(view):,} bytes, and should have {size:,}; get a fresh copy")
    return view
