"""A safetensors model, in a folder or on the hub. A file is downloaded only when it is asked for."""

import functools
import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
from huggingface_hub import errors as hub_errors
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from petalgate_proto.process import StartupError
from petalgate_proto.shelf import Content, Manifest, read_manifest
from petalgate_worker.model.loading.digests import SHA256, file_digest, hub_content
from petalgate_worker.model.loading.gguf.download import offer_repo_variants
from petalgate_worker.model.loading.hub import http_status, hub_failure, is_absent, note_absent, noted_absent
from petalgate_worker.model.loading.quantization.registry import QuantizedWeights, read_quantization
from petalgate_worker.model.loading.source import LinearMethod, TensorSpec, WeightSource

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_TOKENIZER_EXTRAS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
# transformers reads these too, where a folder has them.
_OLD_TOKENIZER_FILES = ("tokenizer.model", "added_tokens.json", "vocab.json", "merges.txt")


class NoConfigError(StartupError):
    """The hub says that the repository has no config.json. It may hold GGUF files."""


class Checkpoint(WeightSource):
    def __init__(self, model: str, revision: str | None = None, folder: Path | None = None) -> None:
        """With a `folder`, `model` is only a name."""
        if folder and not folder.is_dir():
            raise StartupError(f"there is no folder {folder}; check --model-folder")
        self.name = model
        folder = folder or Path(model).expanduser()
        self._on_hub = not folder.is_dir()
        self.revision = revision if self._on_hub else None
        if self._on_hub:
            folder = self._fetch_config().parent
            # Every later file comes from the same commit, even if the branch moves.
            self.revision = folder.name
        self.folder = folder
        # A machine of a cluster holds only some shards, and has the hashes of all.
        self._manifest = read_manifest(folder)
        self._content = functools.cache(self._find_content)
        self.config = self._parse(self.require("config.json"))

    def find(self, name: str) -> Path | None:
        """The path of a file that a model may lack."""
        path = self.folder / name
        if path.is_file():
            return path
        if not self._on_hub:
            return None
        assert self.revision
        # Asking again would wait out the retries of a hub that is down.
        if noted_absent(self.name, self.revision, name):
            return None
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self.revision))
        except Exception as error:
            if is_absent(error):
                note_absent(self.name, self.revision, name)
                return None
            if not isinstance(error, hub_errors.LocalEntryNotFoundError):
                raise hub_failure(self.name, self.revision, error) from error
            # With HF_HUB_OFFLINE, the user has said that the cache is the whole model.
            if hub.constants.HF_HUB_OFFLINE:
                return None
            cause = f"answered {status}" if (status := http_status(error)) else "is out of reach"
            raise StartupError(
                f"cannot get {name} of {self.name}: the hub {cause}; try again later, or set "
                "HF_HUB_OFFLINE=1 if the cache holds all of the model"
            ) from error

    def require(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            advice = "check that the hub is in reach" if self._on_hub else "give the folder of a whole model"
            if self._on_hub and (variants := offer_repo_variants(self.name, self.revision)):
                advice = f"it has GGUF files: {variants}"
            elif name == _SINGLE_FILE:
                advice += "; weights in formats other than safetensors and GGUF, such as .bin, are not read"
            raise StartupError(f"{self.name} has no {name}; {advice}")
        return path

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.find(name)
        return self._parse(path) if path else {}

    def fetch_tokenizer(self) -> list[str]:
        """The names of its files."""
        names = [name for name in _TOKENIZER_EXTRAS if self.find(name)]
        main = self.find("tokenizer.json") or self.find("tokenizer.model") or self.require("tokenizer.json")
        return [*names, main.name]

    def shard_of(self, tensor: str, *other_spellings: str) -> str:
        if not self._index:
            return _SINGLE_FILE
        for name in (tensor, *other_spellings):
            if name in self._index:
                return self._index[name]
        raise self.lacks(tensor)

    def lacks(self, tensor: str) -> StartupError:
        return StartupError(f"{self.name} lacks the tensor {tensor}; its weights do not fit its config.json")

    @property
    def quantized(self) -> bool:
        return self._quantized_weights is not None

    @cached_property
    def _quantized_weights(self) -> QuantizedWeights | None:
        config = read_quantization(self.name, self.config)
        return QuantizedWeights(self, config, self._index) if config else None

    def generation_config(self) -> dict[str, Any]:
        return self.read_json("generation_config.json")

    def load_tokenizer(self) -> Any:
        import transformers

        return transformers.AutoTokenizer.from_pretrained(
            self.folder, local_files_only=True, trust_remote_code=False
        )

    def linear_method(self, matrix: TensorSpec) -> LinearMethod | None:
        return self._quantized_weights.linear_method(matrix) if self._quantized_weights else None

    def shard_for(self, tensor: TensorSpec) -> str:
        return self.shard_of(*tensor.spellings)

    def read(self, tensor: TensorSpec) -> torch.Tensor:
        name, shape, spellings = tensor
        path = self.require(self.shard_for(tensor))
        try:
            # The file is mapped anew for each tensor, so the pages that were read do not pile up.
            with safe_open(path, framework="pt") as file:
                stored = min(spellings.keys() & file.keys(), key=list(spellings).index, default=None)
                if stored is None:
                    raise self.lacks(name)
                part = spellings[stored]
                found: torch.Tensor = file.get_slice(stored)[part] if part else file.get_tensor(stored)
        except (SafetensorError, OSError) as error:
            raise StartupError(
                f"cannot read {name} from {path}: {error}; get a fresh copy of the file"
            ) from error
        if not found.is_floating_point() or found.itemsize < 2:
            raise StartupError(
                f"cannot run {self.name}: its weights are already quantised ({stored} is {found.dtype}), "
                "and its config.json does not say how"
            )
        if found.shape != shape:
            raise StartupError(
                f"{name} in {path} has the shape {list(found.shape)}, but config.json implies {list(shape)}"
            )
        return found

    def digests(self, shards: Iterable[str] | None = None) -> dict[str, str]:
        """The SHA-256 of these shards, or of all, without those that are neither here nor on the hub."""
        names = sorted(set(shards)) if shards else self.shards
        return {name: content.sha256 for name in names if (content := self._content(name))}

    def describe(self, num_blocks: int, earlier: Manifest | None) -> Manifest:
        """Lists the model's files for other machines. An `earlier` list of the same commit spares asking the hub."""
        same = earlier and self._on_hub and (earlier.model, earlier.revision) == (self.name, self.revision)
        known = earlier.shards if earlier and same else {}
        texts = {"config.json", *self.fetch_tokenizer(), *([_INDEX] if self._index else [])}
        texts.update(
            filter(self.find, ["generation_config.json", *(() if self._on_hub else _OLD_TOKENIZER_FILES)])
        )
        if not self._index and not self._on_hub:
            self.require(_SINGLE_FILE)
        try:
            return Manifest(
                model=self.name,
                revision=self.revision,
                num_blocks=num_blocks,
                texts={name: _read_content(self.require(name)) for name in sorted(texts)},
                shards={name: known.get(name) or self._content(name) for name in self.shards},
            )
        except ValidationError as error:
            problem = error.errors()[0]
            raise StartupError(f"cannot share {self.name}: {problem['loc'][:2]}: {problem['msg']}") from error

    @property
    def shards(self) -> list[str]:
        return sorted(set(self._index.values())) or [_SINGLE_FILE]

    @cached_property
    def _index(self) -> dict[str, str]:
        if (self.folder / _SINGLE_FILE).is_file():
            return {}
        index: dict[str, str] = self.read_json(_INDEX).get("weight_map", {})
        for name in index.values():
            if Path(name).name != name:
                raise StartupError(f"{_INDEX} of {self.name} names a file outside the model's folder: {name}")
        return index

    def _find_content(self, name: str) -> Content | None:
        if self._manifest:
            listed, path = self._manifest.shards.get(name), self.folder / name
            # The shelf links to the user's own files, which may have been written over since.
            if listed and path.is_file() and _read_content(path).sha256 != listed.sha256:
                raise StartupError(f"{path.resolve()} has changed since the start; restart Petalgate here")
            return listed
        if (self.folder / name).is_file():
            return _read_content(self.folder / name)
        if not self._on_hub:
            return None
        assert self.revision
        return hub_content(self.name, self.revision, name)

    def _fetch_config(self) -> Path:
        if self.name.startswith(("/", ".", "~")):
            raise StartupError(f"there is no folder {self.name}; give --model a folder or a hub id")
        try:
            return Path(hub.hf_hub_download(self.name, "config.json", revision=self.revision))
        except Exception as error:
            failure = hub_failure(self.name, self.revision, error)
            raise (NoConfigError(str(failure)) if is_absent(error) else failure) from error

    @staticmethod
    def _parse(path: Path) -> dict[str, Any]:
        try:
            value = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {path}: {error}; get a fresh copy of it") from error
        if not isinstance(value, dict):
            raise StartupError(f"{path} is not a JSON object; get a fresh copy of it")
        return value


def _read_content(path: Path) -> Content:
    # The hub's cache names a large file by its hash.
    blob = path.resolve()
    named = blob.parent.name == "blobs" and SHA256.fullmatch(blob.name)
    return Content(sha256=blob.name if named else file_digest(blob), size=blob.stat().st_size)
