"""Writes JSON schemas and strings as llguidance, the workers' grammar engine, takes them."""

import contextlib
import json
from typing import Any

Schema = dict[str, Any]

# With free whitespace a small model can go on writing it for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}
_SUBSCHEMA_MAPS = ("properties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "anyOf", "additionalProperties")
_ALLOW_UNLISTED = ("additionalProperties", "patternProperties", "minProperties")


class _ComposedSchemaError(Exception):
    """An object's properties are spread over several schemas, so closing one would change its meaning."""


def schema_text(schema: Schema, *, lenient: bool = False) -> str:
    with contextlib.suppress(_ComposedSchemaError):
        schema = _closed(schema)
    return json.dumps({**schema, "x-guidance": _STYLE | _LENIENT if lenient else _STYLE})


def _closed(schema: Any) -> Any:
    """Sets `additionalProperties` to false where a schema is silent on it, so that the model invents none."""
    if isinstance(schema, list):
        return [_closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    keys = schema.keys()
    if keys & {"allOf", "oneOf"} or (keys & {"anyOf", "$ref"} and keys & {"properties", "required"}):
        raise _ComposedSchemaError
    result = dict(schema)
    for key, value in schema.items():
        if key in _SUBSCHEMAS:
            result[key] = _closed(value)
        elif key in _SUBSCHEMA_MAPS and isinstance(value, dict):
            result[key] = {name: _closed(inner) for name, inner in value.items()}
    listed, required = schema.get("properties", {}), schema.get("required", [])
    closable = listed and isinstance(listed, dict) and keys.isdisjoint(_ALLOW_UNLISTED)
    if closable and isinstance(required, list) and listed.keys() >= set(map(str, required)):
        result["additionalProperties"] = False
    return result


def lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
