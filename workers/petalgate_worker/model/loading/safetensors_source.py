"""A model in transformers' format, in a folder or on the hub. A file is downloaded only when it is asked for."""

import contextlib
import functools
import json
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch

from petalgate_common.errors import StartupError
from petalgate_common.model_store.download_log import record_file
from petalgate_common.model_store.hashes import file_digest
from petalgate_common.model_store.store import FileInfo, Manifest, read_manifest
from petalgate_worker.model.loading import hub
from petalgate_worker.model.loading.gguf.download import offer_repo_variants
from petalgate_worker.model.loading.quantization.registry import QuantizedWeights, read_quantization
from petalgate_worker.model.loading.quantization.stored import StoredTensors
from petalgate_worker.model.loading.source import (
    Conversion,
    LinearMethod,
    StoredPart,
    TensorSpec,
    WeightSource,
)
from petalgate_worker.model.loading.tensor_files import TensorFiles

_SINGLE_FILE = "model.safetensors"
# In transformers' order. Each may be cut into shards, with an index named after it.
_WEIGHT_FILES = (_SINGLE_FILE, "pytorch_model.bin")
_INDEX_SUFFIX = ".index.json"
_TOKENIZER_EXTRAS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
# Where multimodal models used to keep their template.
_PROCESSOR_TEMPLATE = "chat_template.json"
# transformers converts any of these where there is no tokenizer.json.
_VOCABULARIES = ("tokenizer.model", "vocab.json", "spiece.model", "tiktoken.model", "tekken.json")
_OLD_TOKENIZER_FILES = (*_VOCABULARIES, "merges.txt", "added_tokens.json")


class NoConfigError(StartupError):
    """The hub says that the repository has no config.json. It may hold GGUF files."""


class SafetensorsSource(WeightSource):
    """The weight source for safetensors and .bin files. It has a `revision` exactly if they come from the hub."""

    def __init__(self, model: str, revision: str | None = None, folder: Path | None = None) -> None:
        """With a `folder`, `model` is only a name."""
        if folder and not folder.is_dir():
            raise StartupError(f"there is no folder {folder}; check --model-folder")
        self.name = model
        folder = folder or Path(model).expanduser()
        self.revision = None
        if not folder.is_dir():
            folder = self._fetch_config(revision).parent
            # Every later file comes from the same commit, even if the branch moves.
            self.revision = folder.name
        self.folder = folder
        # A machine of a cluster holds only some shards, and has the hashes of all.
        self._manifest = read_manifest(folder)
        self._hub_names: list[str] | None = None
        self._files = TensorFiles()
        self._shard_info = functools.cache(self._find_shard_info)
        self.config = self._parse(self.require("config.json"))

    def find(self, name: str) -> Path | None:
        """The path of a file that a model may lack."""
        path = self.folder / name
        if path.is_file():
            record_file(path, fetched=False)
            return path
        if not self.revision:
            return None
        # Asking again would wait out the retries of a hub that is down.
        if hub.is_marked_absent(self.name, self.revision, name):
            return None
        try:
            return hub.download_file(self.name, self.revision, name)
        except Exception as error:
            if hub.is_absent(error):
                hub.mark_absent(self.name, self.revision, name)
                return None
            if not isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError):
                raise hub.hub_failure(self.name, self.revision, error) from error
            # With HF_HUB_OFFLINE, the user has said that the cache is the whole model.
            if huggingface_hub.constants.HF_HUB_OFFLINE:
                return None
            cause = f"answered {status}" if (status := hub.http_status(error)) else "is out of reach"
            raise StartupError(
                f"cannot get {name} of {self.name}: the hub {cause}; try again later, or set "
                "HF_HUB_OFFLINE=1 if the cache holds all of the model"
            ) from error

    def require(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            advice = "check that the hub is in reach" if self.revision else "give the folder of a whole model"
            if self.revision and (variants := offer_repo_variants(self.name, self.revision)):
                advice = f"it has GGUF files: {variants}"
            elif name == _SINGLE_FILE:
                advice += "; only safetensors, pytorch_model.bin and GGUF files are read"
            raise StartupError(f"{self.name} has no {name}; {advice}")
        return path

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.find(name)
        return self._parse(path) if path else {}

    def fetch_tokenizer(self) -> list[str]:
        names = [name for name in _TOKENIZER_EXTRAS if self.find(name)]
        templated = "chat_template.jinja" in names or self.read_json("tokenizer_config.json").get(
            "chat_template"
        )
        if not templated and self.find(_PROCESSOR_TEMPLATE):
            names.append(_PROCESSOR_TEMPLATE)
        if not self.find("tokenizer.json"):
            old = [name for name in _OLD_TOKENIZER_FILES if self.find(name)]
            if set(old) & set(_VOCABULARIES):
                return [*names, *old]
        return [*names, self.require("tokenizer.json").name]

    def shard_of(self, tensor: str, *other_spellings: str) -> str:
        if not self._index:
            return self._weights_file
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
        return QuantizedWeights(StoredTensors(self, self._files, self._index), config) if config else None

    def generation_config(self) -> dict[str, Any]:
        return self.read_json("generation_config.json")

    def load_tokenizer(self) -> Any:
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(
            self.folder, local_files_only=True, trust_remote_code=False
        )
        if not tokenizer.chat_template and (path := self.folder / _PROCESSOR_TEMPLATE).is_file():
            tokenizer.chat_template = self._parse(path).get("chat_template")
        return tokenizer

    def linear_method(self, matrix: TensorSpec) -> LinearMethod | None:
        return self._quantized_weights.linear_method(matrix) if self._quantized_weights else None

    def shard_for(self, tensor: TensorSpec) -> str:
        listed = not self._index or any(name in self._index for name in tensor.stored_names)
        if listed or not (method := self._packed(tensor)):
            return self.shard_of(*tensor.stored_names)
        return min(method.shards)

    def shards_for(self, tensor: TensorSpec) -> set[str]:
        if method := self._packed(tensor):
            return method.shards
        conversions = [each for each in tensor.stored_names.values() if isinstance(each, Conversion)]
        return {
            self.shard_for(tensor),
            *(self.shard_of(name) for each in conversions for name in each.inputs),
        }

    def tensor_names(self) -> Collection[str] | None:
        if self._index:
            return self._index.keys()
        path = self.folder / self.shards[0]
        return self._files.names(path) if path.is_file() else self._hub_names

    def fetch_tensor_names(self) -> Collection[str] | None:
        if self.tensor_names() is None and self.revision and self._weights_file.endswith(".safetensors"):
            self._hub_names = hub.hub_tensor_names(self.name, self.revision, self._weights_file)
        return self.tensor_names()

    def read(self, tensor: TensorSpec) -> torch.Tensor:
        path = self.require(self.shard_for(tensor))
        if method := self._packed(tensor):
            matrix = method.load().dequantize()
            return matrix.T if tensor.transposed else matrix
        stored = next((name for name in tensor.stored_names if name in self._files.names(path)), None)
        if stored is None:
            raise self.lacks(tensor.name)
        part, found = tensor.stored_names[stored], self._map_plain(stored, tensor)
        if isinstance(part, Conversion):
            found = part.apply({name: self._map_plain(name, tensor) for name in part.inputs})
        elif isinstance(part, StoredPart):
            part = part.fitted(tuple(found.shape))
            _check_shape(stored, path, found.shape, part.shape)
            found = part.select(found)
        elif part:
            found = found[part]
        _check_shape(tensor.name, path, found.shape, tensor.shape)
        return found

    def _packed(self, tensor: TensorSpec) -> LinearMethod | None:
        """None unless it is a matrix that is stored quantised."""
        if not self._quantized_weights or len(tensor.shape) != 2:
            return None
        shape = torch.Size(reversed(tensor.shape)) if tensor.transposed else tensor.shape
        return self._quantized_weights.quantized_method(tensor._replace(shape=shape))

    def _map_plain(self, name: str, tensor: TensorSpec) -> torch.Tensor:
        found = self._files.map(self.require(self.shard_of(name)), name)
        if not tensor.integer and (not found.is_floating_point() or found.itemsize < 2):
            raise StartupError(
                f"cannot run {self.name}: its weights are already quantised ({name} is {found.dtype}), "
                "and its config.json does not say how"
            )
        return found

    def shard_bytes(self, name: str) -> int:
        if (path := self.folder / name).is_file():
            return path.stat().st_size
        return info.size if (info := self._shard_info(name)) else 0

    def digests(self, shards: Iterable[str] | None = None) -> dict[str, str]:
        names = sorted(set(shards)) if shards else self.shards
        return {name: info.sha256 for name in names if (info := self._shard_info(name))}

    def describe(self, num_blocks: int, earlier: Manifest | None) -> Manifest:
        same = earlier and self.revision and (earlier.model, earlier.revision) == (self.name, self.revision)
        known = earlier.shards if earlier and same else {}
        texts = {"config.json", *self.fetch_tokenizer(), *([self._weights_file] if self._index else [])}
        optional = ["generation_config.json", *(() if self.revision else _OLD_TOKENIZER_FILES)]
        texts.update(filter(self.find, optional))
        if not self._index and not self.revision:
            self.require(self._weights_file)
        return Manifest.build(
            self.name,
            revision=self.revision,
            num_blocks=num_blocks,
            texts={name: _read_info(self.require(name)) for name in sorted(texts)},
            shards={name: known.get(name) or self._shard_info(name) for name in self.shards},
        )

    @property
    def shards(self) -> list[str]:
        return sorted(set(self._index.values())) or [self._weights_file]

    @cached_property
    def _weights_file(self) -> str:
        """The name of the one file of weights, or of the index."""
        if chosen := self.config.get("transformers_weights"):
            return self._in_folder(chosen, "config.json")
        for name in _WEIGHT_FILES:
            if (self.folder / name).is_file() or (self._manifest and name in self._manifest.shards):
                return name
            if self.find(name + _INDEX_SUFFIX):
                return name + _INDEX_SUFFIX
            if self.revision and hub.may_have(self.name, self.revision, name):
                return name
        return _SINGLE_FILE

    @cached_property
    def _index(self) -> dict[str, str]:
        name = self._weights_file
        if not name.endswith(_INDEX_SUFFIX):
            return {}
        listed = self._parse(self.require(name)).get("weight_map")
        if not listed or not isinstance(listed, dict):
            raise StartupError(f"{name} of {self.name} has no weight_map; get a fresh copy of it")
        shards = {shard: self._in_folder(shard, name) for shard in set(map(str, listed.values()))}
        index = {tensor: shards[str(shard)] for tensor, shard in listed.items()}
        # transformers takes only the names of the shards from an index, so a stale one goes unnoticed there.
        paths = [self.folder / shard for shard in sorted(shards.values())]
        if all(path.suffix == ".safetensors" and path.is_file() for path in paths):
            with contextlib.suppress(StartupError):
                return {tensor: path.name for path in paths for tensor in self._files.names(path)} or index
        return index

    def _in_folder(self, name: object, listed_in: str) -> str:
        if not isinstance(name, str) or len(Path(name).parts) != 1 or Path(name).name in ("", ".."):
            raise StartupError(f"{listed_in} of {self.name} names a file outside the model's folder: {name}")
        return Path(name).name

    def _find_shard_info(self, name: str) -> FileInfo | None:
        if self._manifest:
            listed, path = self._manifest.shards.get(name), self.folder / name
            # The store links to the user's own files, which may have been written over since.
            if listed and path.is_file() and _read_info(path).sha256 != listed.sha256:
                raise StartupError(f"{path.resolve()} has changed since the start; restart Petalgate here")
            return listed
        if (self.folder / name).is_file():
            return _read_info(self.folder / name)
        return hub.hub_file_info(self.name, self.revision, name) if self.revision else None

    def _fetch_config(self, revision: str | None) -> Path:
        if self.name.startswith(("/", ".", "~")):
            raise StartupError(f"there is no folder {self.name}; give --model a folder or a hub id")
        try:
            cached = huggingface_hub.try_to_load_from_cache(self.name, "config.json", revision=revision)
            path = Path(huggingface_hub.hf_hub_download(self.name, "config.json", revision=revision))
        except Exception as error:
            failure = hub.hub_failure(self.name, revision, error)
            raise (NoConfigError(str(failure)) if hub.is_absent(error) else failure) from error
        record_file(path, fetched=cached != str(path))
        return path

    @staticmethod
    def _parse(path: Path) -> dict[str, Any]:
        try:
            value = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {path}: {error}; get a fresh copy of it") from error
        if not isinstance(value, dict):
            raise StartupError(f"{path} is not a JSON object; get a fresh copy of it")
        return value


def _read_info(path: Path) -> FileInfo:
    return FileInfo(sha256=file_digest(path), size=path.stat().st_size)


def _check_shape(name: str, path: Path, found: Sequence[int], implied: Sequence[int]) -> None:
    if tuple(found) != tuple(implied):
        raise StartupError(
            f"{name} in {path} has the shape {list(found)}, but config.json implies {list(implied)}"
        )
