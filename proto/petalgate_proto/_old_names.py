"""The modules and names of earlier releases that have moved. Each still imports, with a `DeprecationWarning`."""

import importlib
import sys
import warnings
from collections.abc import Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple


class _Move(NamedTuple):
    module: str
    # Old name to new name. A name that went to another module is given as MODULE:NAME.
    names: Mapping[str, str] = {}


_MODEL = "petalgate_worker.model"
_MOVES = {
    f"{_MODEL}.blocks": _Move(f"{_MODEL}.runner", {"Blocks": "ModelRunner"}),
    f"{_MODEL}.checkpoint": _Move(f"{_MODEL}.loading.checkpoint"),
    f"{_MODEL}.digests": _Move(f"{_MODEL}.loading.digests"),
    f"{_MODEL}.ends": _Move(f"{_MODEL}.embedding_and_head", {"Ends": "EmbeddingAndHead"}),
    f"{_MODEL}.experts": _Move(f"{_MODEL}.layers.experts"),
    f"{_MODEL}.fusion": _Move(f"{_MODEL}.layers.fusion"),
    f"{_MODEL}.kv": _Move(f"{_MODEL}.kv_cache.store"),
    f"{_MODEL}.linear": _Move(f"{_MODEL}.layers.dense"),
    f"{_MODEL}.native": _Move(f"{_MODEL}.kernels.native"),
    f"{_MODEL}.pages": _Move(f"{_MODEL}.kv_cache.manager", {"PageTable": "KVCacheManager"}),
    f"{_MODEL}.quantized": _Move(f"{_MODEL}.layers.quantized"),
    f"{_MODEL}.rotary": _Move(f"{_MODEL}.layers.rotary"),
    f"{_MODEL}.weights": _Move(f"{_MODEL}.loading.weights"),
}


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in _MOVES else None

    def exec_module(self, module: ModuleType) -> None:
        move = _MOVES[module.__name__]
        warnings.warn(f"{module.__name__} is now {move.module}", DeprecationWarning, stacklevel=2)
        current = vars(importlib.import_module(move.module))
        vars(module).update({name: value for name, value in current.items() if not name.startswith("__")})
        vars(module).update({old: _resolve(move.module, new) for old, new in move.names.items()})


def _resolve(module: str, name: str) -> Any:
    elsewhere, _, name = name.rpartition(":")
    return getattr(importlib.import_module(elsewhere or module), name)


def install() -> None:
    sys.meta_path.append(_MovedModules())
