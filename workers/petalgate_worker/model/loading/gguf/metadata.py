"""Typed reads of a GGUF file's metadata, whose values may be of any type."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

_T = TypeVar("_T")
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
# No size of a real model comes near this.
_MAX_SIZE = 2**26


class UnsupportedError(Exception):
    """Why a GGUF model cannot be run. The source adds the file's name."""


class Metadata:
    """The keys under one prefix. It records those that were read, so that the rest can be refused."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values, self._prefix = values, prefix
        self._read_keys: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._values

    def get(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        """Without a default, the key is required."""
        value = self.raw(key, default)
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise self.invalid(key, _KINDS[kind])
        return value

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.raw(key, default)
        # A size may be given for each block.
        if isinstance(value, list) and len(set(value)) == 1:
            value = value[0]
        if type(value) is not int or not least <= value <= _MAX_SIZE:
            raise self.invalid(key, f"one whole number from {least} to {_MAX_SIZE:,}")
        return value

    def sizes(self, key: str, count: int, default: int | None = None) -> list[int]:
        """One for each of `count` blocks. Where the file lists them, 0 stands for a block without that part."""
        if not isinstance(self.raw(key, default), list):
            return [self.size(key, default)] * count
        values = self.array(key, (int,), count)
        if not all(0 <= value <= _MAX_SIZE for value in values):
            raise self.invalid(key, f"a list of whole numbers from 0 to {_MAX_SIZE:,}")
        return values

    def positive(self, key: str, default: float | None = None) -> float:
        if (value := self.get(key, float, default)) <= 0:
            raise self.invalid(key, "above 0")
        return value

    def array(self, key: str, kinds: tuple[type, ...], length: int | None = None) -> list[Any]:
        """All items of a GGUF array have one type."""
        value = self.raw(key)
        if not isinstance(value, list) or (value and type(value[0]) not in kinds):
            raise self.invalid(key, f"a list in which each item is {_KINDS[kinds[0]]}")
        if length not in (None, len(value)):
            raise UnsupportedError(f"its {self._prefix}{key} has {len(value):,} items instead of {length:,}")
        return value

    def raw(self, key: str, default: object = None) -> Any:
        self._read_keys.add(key)
        if (value := self._values.get(self._prefix + key, default)) is None:
            raise UnsupportedError(f"it lacks the key {self._prefix}{key}")
        return value

    def ignore(self, *keys: str) -> None:
        """For keys that cannot change this model's logits."""
        self._read_keys.update(keys)

    def unread_keys(self) -> list[str]:
        keys = (key.removeprefix(self._prefix) for key in self._values if key.startswith(self._prefix))
        return [key for key in keys if key not in self._read_keys]

    def invalid(self, key: str, expected: str) -> UnsupportedError:
        return UnsupportedError(f"its {self._prefix}{key} is {self.raw(key)!r:.60}, and must be {expected}")

    def unsupported(self, key: str) -> UnsupportedError:
        return UnsupportedError(
            f"it sets {self._prefix}{key} to {self.raw(key)!r:.60}, "
            "which could change the model's output and is not supported"
        )
