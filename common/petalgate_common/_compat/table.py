"""Reads `old_names.toml`, whose head describes the rows."""

import tomllib
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class OldModule:
    """What became of a module of a release."""

    # The module that has the names which are not in `names`. None if this module still exists.
    moved_to: str | None
    # Old top-level name to "MODULE:NAME".
    names: dict[str, str] = field(default_factory=dict)


@dataclass
class Aliases:
    """What a class or function of today must also answer to."""

    # Old member to its new name, or to the "MODULE:NAME" of an adapter.
    members: dict[str, str] = field(default_factory=dict)
    # By today's method, old argument to new. The key is "" for the function or constructor itself.
    arguments: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))


def read_table() -> tuple[dict[str, OldModule], dict[str, dict[str, Aliases]]]:
    """The old modules by their names, and the aliases by today's module and top-level name."""
    sections = tomllib.loads(Path(__file__).with_name("old_names.toml").read_text(encoding="utf-8"))
    old_modules = {}
    aliases: dict[str, dict[str, Aliases]] = defaultdict(lambda: defaultdict(Aliases))
    for section, rows in sections.items():
        old = old_modules[section] = OldModule(rows.pop("moved_to", None))
        default_module = old.moved_to or section
        for key, new in rows.items():
            path, _, argument = key.removesuffix(")").partition("(")
            name, _, member = path.partition(".")
            module, _, new_name = rows.get(name, name).rpartition(":")
            module = module or default_module
            if argument:
                aliases[module][new_name].arguments[member and rows.get(path, member)][argument] = new
            elif member:
                aliases[module][new_name].members[member] = new
            else:
                old.names[name] = f"{module}:{new_name}"
    return old_modules, dict(aliases)
