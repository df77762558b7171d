"""The two interfaces between a model's files and its modules: the weight source and the linear method."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from petalgate_common.model_store.store import Manifest
from petalgate_worker.model.block_formats import PackedWeight

# Saving a model again rewrites these and changes nothing about it.
_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version", "use_cache")


class StoredPart(NamedTuple):
    """Some rows of a stored tensor: one projection of one expert, or one of Q, K and V."""

    # Of the stored tensor.
    shape: tuple[int, ...]
    # The index into its first dimension, if it stacks experts.
    expert: int | None
    rows: slice
    # Whether a matrix is stored as [in, out].
    transposed: bool = False
    # Whether files may also have the last two dimensions swapped, so that only their shape tells.
    swappable: bool = False

    def fitted(self, shape: tuple[int, ...]) -> "StoredPart":
        """For the shape that the file has."""
        swapped = (*self.shape[:-2], *reversed(self.shape[-2:]))
        if self.swappable and shape != self.shape and shape == swapped:
            return self._replace(shape=swapped, transposed=not self.transposed)
        return self

    def select(self, stored: torch.Tensor) -> torch.Tensor:
        """A view, so that only its pages of a mapped file are read."""
        one = stored if self.expert is None else stored[self.expert]
        return (one.T if self.transposed else one)[self.rows]


class Conversion(NamedTuple):
    """A tensor that transformers computes from whole stored tensors."""

    inputs: tuple[str, ...]
    apply: Callable[[Mapping[str, torch.Tensor]], torch.Tensor]


# None is a whole tensor. A plain pair is an expert and its rows.
Selection = StoredPart | Conversion | tuple[int, slice] | None


class TensorSpec(NamedTuple):
    """A tensor that the model needs, as transformers names and shapes it. Each expert has tensors of its own."""

    name: str
    shape: torch.Size
    # The names that safetensors files may give it, best first, each with the part of a stacked tensor meant.
    stored_names: Mapping[str, Selection]
    # Whether the model holds it as integers or booleans, as it does a table of token ids.
    integer: bool = False
    # Whether the model holds this matrix as [in, out], as GPT-2 does. Quantisers store it as [out, in].
    transposed: bool = False


class LinearMethod(ABC):
    """How one matrix is stored and stays packed. Only `load` reads weights."""

    # Equal for two matrices that are one in memory, such as an embedding and its tied head.
    stored_name: str
    memory_bytes: int
    # Whether it is used in place in a mapped file, so that the processes of a machine share it.
    mapped: bool = False

    @property
    @abstractmethod
    def shards(self) -> set[str]:
        """The shards that hold its codes and scales."""

    @abstractmethod
    def load(self) -> PackedWeight:
        """On the CPU. It has the shape of its `TensorSpec`, or a `StartupError` says why not."""


class WeightSource(ABC):
    """A model's config, tokenizer and tensors. A *shard* is the unit in which weights are fetched and hashed.

    Opening a source reads no weights. Any thread may call it, one at a time.
    """

    # What --model says.
    name: str
    # The commit on the hub; None for a local model.
    revision: str | None
    folder: Path
    # As transformers' config.json has it.
    config: dict[str, Any]

    @property
    @abstractmethod
    def quantized(self) -> bool:
        """Whether some matrices are stored in fewer than 16 bits a weight."""

    @abstractmethod
    def generation_config(self) -> dict[str, Any]:
        """As transformers' generation_config.json has it: the end tokens and the default sampling."""

    @abstractmethod
    def fetch_tokenizer(self) -> list[str]:
        """Makes sure that the tokenizer is on this machine, and gives the names of its files."""

    @abstractmethod
    def load_tokenizer(self) -> Any:
        """A tokenizer of transformers, or a `GgufTokenizer`: a `backend_tokenizer` and the chat template."""

    @abstractmethod
    def linear_method(self, matrix: TensorSpec) -> LinearMethod | None:
        """None in an unquantised checkpoint: `read` gives its matrices, held as --dtype and --quantize say."""

    @abstractmethod
    def read(self, tensor: TensorSpec) -> torch.Tensor:
        """In floats, on the CPU, with the shape asked for. The caller copies it."""

    @abstractmethod
    def shard_for(self, tensor: TensorSpec) -> str:
        """The shard that `read` takes this tensor from."""

    def shards_for(self, tensor: TensorSpec) -> set[str]:
        """All that `read` needs: scales, or the other inputs of a conversion, may lie in another shard."""
        return {self.shard_for(tensor)}

    def tensor_names(self) -> Collection[str] | None:
        """The stored names, which transformers' rules map. None if they are not known yet, or are not of that kind."""
        return None

    def fetch_tensor_names(self) -> Collection[str] | None:
        """As `tensor_names`, after asking the hub for the header of a file that has no index."""
        return self.tensor_names()

    @property
    @abstractmethod
    def shards(self) -> list[str]: ...

    @abstractmethod
    def require(self, name: str) -> Path:
        """Makes sure that a shard is on this machine, and gives the file that holds it."""

    def shard_bytes(self, name: str) -> int:
        """0 if its size cannot be had without a download."""
        return 0

    @abstractmethod
    def digests(self, shards: Iterable[str] | None = None) -> dict[str, str]:
        """The SHA-256 of these shards, or of all, without those whose hash cannot be had."""

    @abstractmethod
    def describe(self, num_blocks: int, earlier: Manifest | None) -> Manifest:
        """The manifest for other machines. An `earlier` one of the same commit spares asking the hub."""

    @cached_property
    def config_fingerprint(self) -> str:
        return _hash({key: value for key, value in self.config.items() if key not in _INCIDENTAL_KEYS})

    def fingerprint(self) -> str:
        return _hash([self.config_fingerprint, self.file_digests()])

    def file_digests(self) -> dict[str, str]:
        """The SHA-256 of the files of weights, whichever of them this machine holds."""
        return self.digests()


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
