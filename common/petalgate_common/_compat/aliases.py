"""Adds the old names of members and arguments to today's classes and functions."""

import functools
import inspect
import pkgutil
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from petalgate_common._compat.table import Aliases


def warn(old: str, new: str) -> None:
    """Blames the caller of the function that calls this."""
    advice = "will not be developed further" if "._compat." in new else f"is now {new}"
    warnings.warn(f"{old} {advice}", DeprecationWarning, stacklevel=3)


def add_aliases(module: ModuleType, name: str, aliases: Aliases) -> None:
    target = getattr(module, name)
    for method, renamed in aliases.arguments.items():
        if not inspect.isclass(target):
            setattr(module, name, _accepting(renamed, target))
            continue
        attribute = method or ("__new__" if issubclass(target, tuple) else "__init__")
        function = inspect.getattr_static(target, attribute)
        if isinstance(function, staticmethod | classmethod):
            setattr(target, attribute, type(function)(_accepting(renamed, function.__func__)))
        else:
            setattr(target, attribute, _accepting(renamed, function))
    for old, new in aliases.members.items():
        setattr(target, old, _OldMember(target, old, new))
    if aliases.members:
        _follow_overrides(target, aliases.members)


def _accepting(renamed: Mapping[str, str], function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which also takes the old names of its arguments."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            for old in renamed.keys() & kwargs.keys():
                warn(f"{function.__qualname__}({old})", renamed[old])
                kwargs[renamed[old]] = kwargs.pop(old)
        return function(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    wrapper = functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)
    vars(wrapper)["old_arguments"] = renamed
    return wrapper


class _OldMember:
    """A descriptor that reads and writes a member under its new name, or through its adapter."""

    def __init__(self, owner: type, old: str, new: str) -> None:
        self._owner, self._old, self._new = owner, old, new

    def __get__(self, instance: object, owner: type) -> Any:
        warn(f"{owner.__name__}.{self._old}", self._new)
        if ":" in self._new:
            return pkgutil.resolve_name(self._new).__get__(instance, owner)
        if inspect.getattr_static(owner, self._old) is not self:
            # A subclass overrides the old name and calls `super()`. Its own new name would lead back to it.
            return inspect.getattr_static(self._owner, self._new).__get__(instance, owner)
        return getattr(owner if instance is None else instance, self._new)

    def __set__(self, instance: object, value: object) -> None:
        warn(f"{type(instance).__name__}.{self._old}", self._new)
        if ":" in self._new:
            pkgutil.resolve_name(self._new).__set__(instance, value)
        else:
            setattr(instance, self._new, value)


def _follow_overrides(base: type[Any], members: Mapping[str, str]) -> None:
    """Today's code calls the new names, so a subclass that overrides an old name must override the new one too."""
    previous = vars(base).get("__init_subclass__")

    def init_subclass(cls: type[Any], /, **options: Any) -> None:
        (previous.__get__(None, cls) if previous else super(base, cls).__init_subclass__)(**options)
        for old, new in members.items():
            if old in vars(cls) and ":" not in new and new not in vars(cls):
                setattr(cls, new, vars(cls)[old])

    base.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment]
