"""Writes tool calls as a model would."""

import json
import re
from collections.abc import Sequence
from string import Template
from typing import Any

from petalgate_common.chat_formats.spec import (
    Json,
    JsonArguments,
    QuotedArguments,
    TaggedArguments,
    ToolFormat,
)

_JSON_TYPES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_BARE_KEY = re.compile(r"[^\s:,{}\[\]<]+")


def json_type(value: Any) -> str:
    return next((name for kind, name in _JSON_TYPES.items() if isinstance(value, kind)), "number")


def fill(text: str, **fields: object) -> str:
    return Template(text).safe_substitute(fields)


def write_calls(tool_format: ToolFormat, functions: Sequence[Json]) -> str:
    """Each of `functions` has a `name` and `arguments`."""
    calls = [
        fill(tool_format.call_start, name=function["name"], index=index, id=f"{index:09}")
        + write_arguments(tool_format, function["arguments"])
        + tool_format.call_end
        for index, function in enumerate(functions)
    ]
    separator = "\n" if tool_format.separator is None else tool_format.separator
    return tool_format.opening + separator.join(calls) + tool_format.closing


def write_arguments(tool_format: ToolFormat, arguments: Any) -> str:
    match tool_format.arguments:
        case JsonArguments(compact):
            return json.dumps(arguments, ensure_ascii=False, separators=(",", ":") if compact else None)
        case syntax:
            return write_value(syntax, arguments if isinstance(arguments, dict) else {"arguments": arguments})


def write_value(syntax: QuotedArguments | TaggedArguments, value: Any) -> str:
    """In tags, an object or an array is written as its elements."""
    if isinstance(syntax, TaggedArguments):
        items = value.items() if isinstance(value, dict) else [(syntax.item_key, item) for item in value]
        return "".join(_element(syntax, key, item) for key, item in items)
    if isinstance(value, dict):
        members = (f"{write_key(syntax, key)}:{write_value(syntax, item)}" for key, item in value.items())
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(write_value(syntax, item) for item in value) + "]"
    return syntax.quote + value + syntax.quote if isinstance(value, str) else json.dumps(value)


def write_key(syntax: QuotedArguments, key: str) -> str:
    return key if _BARE_KEY.fullmatch(key) else write_value(syntax, key)


def _element(tags: TaggedArguments, key: str, value: Any) -> str:
    if tags.item_key and isinstance(value, dict | list):
        text = write_value(tags, value)
    else:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    pad = "\n" * tags.padded
    start = fill(tags.start, key=key, type=tags.types.get(json_type(value)))
    return start + pad + text + pad + fill(tags.end, key=key) + tags.after
