"""`surface.py list` prints the public names with their arguments; `check` reads that and prints each break."""

import ast
import functools
import importlib
import inspect
import json
import pkgutil
import sys
import textwrap

PACKAGES = ("petalgate", "petalgate_proto", "petalgate_worker")
ATTRIBUTE = "attribute"


def defined_names(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        if isinstance(node, ast.ClassDef):
            methods = [each for each in node.body if not isinstance(each, ast.AnnAssign)]
            yield from (f"{node.name}.{name}" for name in defined_names(methods))
        targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
        yield from (target.id for target in targets if isinstance(target, ast.Name))


def instance_attributes(definition):
    """The fields of a class, and what its methods assign to `self`."""
    yield from (node.target.id for node in definition.body if isinstance(node, ast.AnnAssign))
    for node in ast.walk(definition):
        if (
            isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and ast.unparse(node.value) == "self"
        ):
            yield node.attr


@functools.cache
def attributes_of(cls):
    if not cls.__module__.startswith(PACKAGES):
        return set(vars(cls))
    return {*vars(cls), *instance_attributes(ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0])}


def has_attribute(name):
    owner, _, attribute = name.rpartition(".")
    return any(attribute in attributes_of(base) for base in pkgutil.resolve_name(owner).__mro__)


def is_public(name):
    return not any(part.startswith("_") for part in name.split("."))


def parameters(name):
    """Each one's name, kind and whether it is required. None for what is not called."""
    try:
        target = pkgutil.resolve_name(name)
        found = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):
        return None
    # An argument that was renamed counts under its old name, if the function says that it takes that too.
    functions = (target.__init__, target.__new__) if inspect.isclass(target) else (target,)
    old = {new: old for each in functions for old, new in getattr(each, "old_arguments", {}).items()}
    return [
        [old.get(p.name, p.name), p.kind.name, p.default is p.empty and "VAR" not in p.kind.name]
        for p in found
    ]


def public_names():
    """Each with its parameters, or with ATTRIBUTE."""
    for package in PACKAGES:
        modules = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
        for module in filter(is_public, [package, *(each.name for each in modules)]):
            body = ast.parse(inspect.getsource(importlib.import_module(module))).body
            yield f"{module}:", None
            for definition in body:
                if isinstance(definition, ast.ClassDef):
                    names = (f"{definition.name}.{name}" for name in instance_attributes(definition))
                    yield from ((f"{module}:{name}", ATTRIBUTE) for name in names if is_public(name))
            for name in filter(is_public, defined_names(body)):
                yield f"{module}:{name}", parameters(f"{module}:{name}")


def find_break(name, old):
    try:
        if old == ATTRIBUTE:
            return None if has_attribute(name) else "is gone"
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
        print(json.dumps(dict(public_names())))
    else:
        breaks = {name: find_break(name, old) for name, old in json.load(sys.stdin).items()}
        print(json.dumps({name: what for name, what in breaks.items() if what}))
