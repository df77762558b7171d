"""Makes a command of a settings class: a flag, a `PETALGATE_*` variable and a config key for each field."""

import os
import typing
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource
from pydantic.fields import FieldInfo

from petalgate_common.config import loading
from petalgate_common.config.settings import FLAG_ONLY, POSITIONAL, REPEATABLE, Settings
from petalgate_common.config.values import SIZE_PARSER

_S = TypeVar("_S", bound=Settings)
# By command name: its options, and the function that runs it, whose docstring is its help.
CommandTable = dict[str, tuple[type[Settings], Callable[[Any], None]]]

_PREFIX = "PETALGATE_"


def command(
    name: str, kind: type[_S], run: Callable[[_S], None], known_keys: Collection[str]
) -> click.Command:
    """One file can serve several commands: a key in `known_keys` that `kind` lacks is ignored."""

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


def describe(field: FieldInfo) -> str:
    text = field.description or ""
    if field.default_factory or field.is_required() or field.default in (None, ()) or field.default is False:
        return text
    whole_mebibytes = SIZE_PARSER in field.metadata and field.default and not field.default % 2**20
    return f"{text} Default: {f'{field.default // 2**20}M' if whole_mebibytes else field.default}."


def _option(key: str, field: FieldInfo) -> click.Option:
    name, text = loading.flag(key), describe(field)
    if field.annotation is bool:
        return click.Option([f"{name}/--no-{name[2:]}" if field.default else name], is_flag=True, help=text)
    multiple = loading.is_repeated(field) or REPEATABLE in field.metadata
    return click.Option([name], multiple=multiple, metavar=_metavar(key, field), help=text)


def _metavar(key: str, field: FieldInfo) -> str:
    plain = loading.plain_type(field.annotation)
    if typing.get_origin(plain) is typing.Literal:
        return "|".join(typing.get_args(plain))
    noun = key.rpartition("_")[2].upper()
    if (field.description or "").startswith("Seconds"):
        return "SECONDS"
    if key == "database":
        return "URL"
    if noun in ("MEMORY", "PORT", "DIR", "LOGDIR", "FOLDER"):
        return noun
    return {int: "N", float: "NUMBER", Path: "FILE"}.get(plain, noun)


def _resolve(kind: type[_S], config: Path | None, flags: dict[str, Any], known_keys: Collection[str]) -> _S:
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    from_file = loading.match_keys(loading.read_toml(config), known_keys, str(config)) if config else {}
    context = click.get_current_context()
    for key, field in kind.model_fields.items():
        variable = _PREFIX + key.upper()
        if context.get_parameter_source(key) is ParameterSource.COMMANDLINE:
            values[key], origins[key] = flags[key], loading.cli_name(kind, key)
        elif FLAG_ONLY in field.metadata:
            continue
        elif text := os.environ.get(variable):
            # Secret fields (`repr=False`) are not split at commas: that would turn one API key into weak ones.
            words = (text.replace(",", " ") if field.repr else text).split()
            values[key], origins[key] = words if loading.is_repeated(field) else text, variable
        elif key in from_file:
            written, value = from_file[key]
            origins[key] = f"{config}: {written}"
            values[key] = loading.file_value(kind, key, value, origins[key])
    return loading.validate_settings(kind, values, origins)
