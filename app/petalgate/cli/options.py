"""Makes a command of a settings class: a flag, a `PETALGATE_*` variable and a config key for each field."""

import difflib
import json
import os
import re
import tomllib
import types
import typing
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from petalgate_proto.process import StartupError
from petalgate_proto.settings import POSITIONAL, Settings

_S = TypeVar("_S", bound=Settings)

_PREFIX = "PETALGATE_"
_MAX_CONFIG_BYTES = 2**20


def command(
    name: str, kind: type[_S], run: Callable[[_S], None], known_keys: Collection[str]
) -> click.Command:
    """One file can serve several commands: a key in `known_keys` that `kind` lacks is passed over."""

    def callback(config: Path | None, **given: Any) -> None:
        run(_resolve(kind, config, given, known_keys))

    config = click.Option(
        ["--config"],
        envvar=f"{_PREFIX}CONFIG",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="TOML file of options. A flag beats a PETALGATE_* variable, which beats the file.",
    )
    fields = kind.model_fields
    options: list[click.Parameter] = [
        click.Argument([key], required=False) for key in fields if POSITIONAL in fields[key].metadata
    ]
    options += [_option(key, fields[key]) for key in sorted(fields) if POSITIONAL not in fields[key].metadata]
    return click.Command(name, callback=callback, params=[config, *options], help=run.__doc__)


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _spelling(kind: type[Settings], key: str) -> str:
    return key.upper() if POSITIONAL in kind.model_fields[key].metadata else flag(key)


def describe(field: FieldInfo) -> str:
    text = field.description or ""
    if field.default_factory or field.is_required() or field.default in (None, ()) or field.default is False:
        return text
    whole_mebibytes = isinstance(field.default, int) and field.default and not field.default % 2**20
    return f"{text} Default: {f'{field.default // 2**20}M' if whole_mebibytes else field.default}."


def _repeats(field: FieldInfo) -> bool:
    return typing.get_origin(field.annotation) is tuple and ... in typing.get_args(field.annotation)


def _option(key: str, field: FieldInfo) -> click.Option:
    if field.annotation is bool:
        return click.Option(
            [f"{flag(key)}/{flag('no_' + key)}" if field.default else flag(key)],
            is_flag=True,
            help=describe(field),
        )
    return click.Option(
        [flag(key)], multiple=_repeats(field), metavar=_metavar(key, field), help=describe(field)
    )


def _metavar(key: str, field: FieldInfo) -> str:
    plain = _plain_type(field.annotation)
    if typing.get_origin(plain) is typing.Literal:
        return "|".join(typing.get_args(plain))
    noun = key.rpartition("_")[2].upper()
    if (field.description or "").startswith("Seconds"):
        return "SECONDS"
    if noun in ("MEMORY", "PORT", "DIR", "LOGDIR", "FOLDER"):
        return noun
    return {int: "N", float: "NUMBER", Path: "FILE"}.get(plain, noun)


def _plain_type(annotation: Any) -> Any:
    """Without `| None` and `Annotated`."""
    wrapped = typing.get_origin(annotation) in (typing.Union, types.UnionType, typing.Annotated)
    return _plain_type(typing.get_args(annotation)[0]) if wrapped else annotation


def _resolve(kind: type[_S], config: Path | None, flags: dict[str, Any], known_keys: Collection[str]) -> _S:
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    from_file = match_keys(read_toml(config), known_keys, str(config)) if config else {}
    context = click.get_current_context()
    for key, field in kind.model_fields.items():
        variable = _PREFIX + key.upper()
        if context.get_parameter_source(key) is ParameterSource.COMMANDLINE:
            values[key], origins[key] = flags[key], _spelling(kind, key)
        elif text := os.environ.get(variable):
            # A key may hold a comma, and must not fall into short ones.
            words = (text.replace(",", " ") if field.repr else text).split()
            values[key], origins[key] = words if _repeats(field) else text, variable
        elif key in from_file:
            written, value = from_file[key]
            origins[key] = f"{config}: {written}"
            values[key] = file_value(kind, key, value, origins[key])
    return validate(kind, values, origins)


def file_value(kind: type[Settings], key: str, value: Any, origin: str) -> Any:
    field = kind.model_fields[key]
    if isinstance(value, bool) and field.annotation is not bool:
        raise StartupError(f"{origin}: true or false is no value for this option")
    return [value] if _repeats(field) and isinstance(value, str) else value


def validate(kind: type[_S], values: dict[str, Any], origins: dict[str, str]) -> _S:
    """An error names where the wrong value came from."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        hidden = any(not kind.model_fields[str(key)].repr for key in problem["loc"][:1])
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] != "value_error" and problem["type"] != "missing" and not hidden:
            message += f", got {problem['input']!r}"
        if problem["type"] == "literal_error":
            choices = typing.get_args(_plain_type(kind.model_fields[str(problem["loc"][0])].annotation))
            message += _suggestion(str(problem["input"]), choices)
        where = [origins.get(str(key), _spelling(kind, str(key))) for key in problem["loc"][:1]]
        raise StartupError(": ".join([*where, message])) from error


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_CONFIG_BYTES + 1)
        if len(data) > _MAX_CONFIG_BYTES:
            raise ValueError("it is larger than 1 MiB")
        # Windows editors write a BOM, and PowerShell writes UTF-16.
        text = data.decode(json.detect_encoding(data))
        # Text pasted from a web page can have no-break spaces around its equals signs.
        text = re.sub(r"(?m)^[\w \xa0-]+=[ \xa0]*", lambda match: match[0].replace("\xa0", " "), text)
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except (OSError, ValueError, RecursionError) as error:
        raise StartupError(f"cannot read the config file {path}: {error}") from error


def match_keys(
    table: Mapping[str, Any], known_keys: Collection[str], where: str
) -> dict[str, tuple[str, Any]]:
    """For each option, its key as written and its value."""
    found: dict[str, tuple[str, Any]] = {}
    for written, value in table.items():
        key = written.replace("-", "_").lower()
        if key not in known_keys:
            spellings = [known.replace("_", "-") for known in known_keys]
            raise StartupError(
                f"{where}: unknown key {written!r}{_suggestion(key.replace('_', '-'), spellings)}"
            )
        if key in found:
            raise StartupError(f"{where}: {found[key][0]!r} and {written!r} are the same option; keep one")
        found[key] = (written, value)
    return found


def _suggestion(wrong: str, choices: Collection[str]) -> str:
    nearest = difflib.get_close_matches(wrong.lower(), choices, n=1, cutoff=0.5)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
