"""Reads config files and validates settings, with errors that name where a wrong value came from."""

import difflib
import io
import json
import re
import tomllib
import types
import typing
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from petalgate_common.config.settings import POSITIONAL, Settings
from petalgate_common.errors import StartupError

_S = TypeVar("_S", bound=Settings)

_MAX_CONFIG_BYTES = 2**20


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_CONFIG_BYTES + 1)
        if len(data) > _MAX_CONFIG_BYTES:
            raise ValueError("it is larger than 1 MiB")
        # Windows editors write a BOM, and PowerShell writes UTF-16.
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        # Text pasted from a web page can have no-break spaces around its equals signs, which TOML forbids.
        return tomllib.loads(re.sub(r"(?m)^[\w \xa0-]+=[ \xa0]*", lambda m: m[0].replace("\xa0", " "), text))
    except (OSError, ValueError, RecursionError) as error:
        raise StartupError(f"cannot read the config file {path}: {error}") from error


def match_keys(
    table: Mapping[str, Any], known_keys: Collection[str], where: str
) -> dict[str, tuple[str, Any]]:
    """Maps each option's field name to its key as the file spells it, and its value."""
    found: dict[str, tuple[str, Any]] = {}
    for written, value in table.items():
        key = written.replace("-", "_").lower()
        if key not in known_keys:
            hint = _suggestion(key.replace("_", "-"), [known.replace("_", "-") for known in known_keys])
            raise StartupError(f"{where}: unknown key {written!r}{hint}")
        if key in found:
            raise StartupError(f"{where}: {found[key][0]!r} and {written!r} are the same option; keep one")
        found[key] = (written, value)
    return found


def file_value(kind: type[Settings], key: str, value: Any, origin: str) -> Any:
    field = kind.model_fields[key]
    if isinstance(value, bool) and field.annotation is not bool:
        raise StartupError(f"{origin}: true or false is no value for this option")
    return [value] if is_repeated(field) and isinstance(value, str) else value


def validate_settings(kind: type[_S], values: dict[str, Any], origins: dict[str, str]) -> _S:
    """`origins` has, for each value, the flag, variable or config key that an error should name."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        keys = [str(key) for key in problem["loc"][:1]]
        secret = any(not kind.model_fields[key].repr for key in keys)
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] not in ("value_error", "missing") and not secret:
            message += f", got {problem['input']!r}"
        if problem["type"] == "literal_error":
            field = kind.model_fields[keys[0]]
            one_value = typing.get_args(field.annotation)[0] if is_repeated(field) else field.annotation
            choices = typing.get_args(plain_type(one_value))
            message += _suggestion(str(problem["input"]), choices)
        where = [origins.get(key, cli_name(kind, key)) for key in keys]
        raise StartupError(": ".join([*where, message])) from error


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def cli_name(kind: type[Settings], key: str) -> str:
    return key.upper() if POSITIONAL in kind.model_fields[key].metadata else flag(key)


def is_repeated(field: FieldInfo) -> bool:
    return typing.get_origin(field.annotation) is tuple and ... in typing.get_args(field.annotation)


def plain_type(annotation: Any) -> Any:
    """The type without `| None` and `Annotated`."""
    wrapped = typing.get_origin(annotation) in (typing.Union, types.UnionType, typing.Annotated)
    return plain_type(typing.get_args(annotation)[0]) if wrapped else annotation


def _suggestion(wrong: str, choices: Collection[str]) -> str:
    nearest = difflib.get_close_matches(wrong.lower(), choices, n=1, cutoff=0.5)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
