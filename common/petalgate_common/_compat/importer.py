"""The import hook that serves the modules of earlier releases, and adds old names to the modules that remain."""

import importlib
import pkgutil
import warnings
from collections.abc import Sequence
from functools import partial
from importlib.abc import InspectLoader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from petalgate_common._compat.aliases import add_aliases, warn
from petalgate_common._compat.table import read_table

_OLD_MODULES, _ALIASES = read_table()
_PACKAGES = {name.rpartition(".")[0] for name in _OLD_MODULES}


class OldNameFinder(MetaPathFinder):
    """Answers only for the modules that the table names, on either side of a row."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        old = _OLD_MODULES.get(fullname)
        if old and old.moved_to:
            return ModuleSpec(fullname, _MovedModuleLoader(old.moved_to), is_package=fullname in _PACKAGES)
        if not old and fullname not in _ALIASES:
            return None
        if spec := PathFinder.find_spec(fullname, path):
            loader: Any = spec.loader
            loader.exec_module = partial(_execute_with_aliases, loader)
        return spec


class _MovedModuleLoader(InspectLoader):
    """Makes a module that has no file. Its names are looked up where they are today."""

    def __init__(self, moved_to: str) -> None:
        self._moved_to = moved_to

    def exec_module(self, module: ModuleType) -> None:
        warnings.warn(f"{module.__name__} is now {self._moved_to}", DeprecationWarning, stacklevel=2)
        current = importlib.import_module(self._moved_to)
        # A package's names would be today's submodules, which lack the old names.
        if module.__name__ not in _PACKAGES:
            names = {name: value for name, value in vars(current).items() if not name.startswith("__")}
            renamed = _OLD_MODULES[module.__name__].names
            vars(module).update(names | {old: pkgutil.resolve_name(new) for old, new in renamed.items()})

    def get_source(self, fullname: str) -> str:
        """What `python -m` runs."""
        return f"import runpy; runpy.run_module({self._moved_to!r}, run_name='__main__', alter_sys=True)"


def _execute_with_aliases(loader: Any, module: ModuleType) -> None:
    type(loader).exec_module(loader, module)
    for name, aliases in _ALIASES.get(module.__name__, {}).items():
        add_aliases(module, name, aliases)
    if old := _OLD_MODULES.get(module.__name__):

        def get_old_name(name: str) -> Any:
            if name not in old.names:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            warn(f"{module.__name__}.{name}", old.names[name])
            return pkgutil.resolve_name(old.names[name])

        vars(module)["__getattr__"] = get_old_name
