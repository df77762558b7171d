"""`surface.py list` prints the public names with their arguments; `check` reads that and prints each break."""

import ast
import importlib
import inspect
import json
import pkgutil
import sys

PACKAGES = ("petalgate", "petalgate_proto", "petalgate_worker")


def defined_names(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        if isinstance(node, ast.ClassDef):
            methods = [each for each in node.body if not isinstance(each, ast.AnnAssign)]
            yield from (f"{node.name}.{name}" for name in defined_names(methods))
        targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
        yield from (target.id for target in targets if isinstance(target, ast.Name))


def is_public(name):
    return not any(part.startswith("_") for part in name.split("."))


def parameters(name):
    """Each one's name, kind and whether it is required. None for what is not called."""
    try:
        found = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[p.name, p.kind.name, p.default is p.empty and "VAR" not in p.kind.name] for p in found]


def public_names():
    for package in PACKAGES:
        modules = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
        for module in filter(is_public, [package, *(each.name for each in modules)]):
            source = inspect.getsource(importlib.import_module(module))
            yield from (
                f"{module}:{name}" for name in defined_names(ast.parse(source).body) if is_public(name)
            )


def find_break(name, old):
    try:
        new = parameters(name)
    except (ImportError, AttributeError):
        return "is gone"
    before, now = ({each[0]: each for each in side or []} for side in (old, new))
    positional = [[each[0] for each in side.values() if "POSITIONAL" in each[1]] for side in (before, now)]
    if before.keys() - now.keys() or positional[0] != positional[1][: len(positional[0])]:
        return f"took {list(before)} and takes {list(now)}"
    if required := [key for key, each in now.items() if each[2] and not before.get(key, [False])[-1]]:
        return f"now requires {required}"
    return None


if __name__ == "__main__":
    if sys.argv[1] == "list":
        print(json.dumps({name: parameters(name) for name in public_names()}))
    else:
        breaks = {name: find_break(name, old) for name, old in json.load(sys.stdin).items()}
        print(json.dumps({name: what for name, what in breaks.items() if what}))
