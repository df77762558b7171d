"""The constraint that makes a reply JSON, or JSON of a schema."""

import contextlib
import functools
import json
from typing import Any

from petalgate.chat.grammar.checks import schema_error
from petalgate.chat.schema.nodes import to_schema
from petalgate.chat.schema.normalize import normalize
from petalgate.chat.schema.string_formats import INEXACT_FORMATS
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.request import Constraint

Schema = dict[str, Any]

# With free whitespace a small model can go on writing it for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}
_SUBSCHEMA_MAPS = ("properties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "anyOf", "additionalProperties")
_ALLOW_UNLISTED = ("additionalProperties", "patternProperties", "minProperties")
_CACHED_SCHEMAS = 32


class _ComposedSchemaError(Exception):
    """An object's properties are spread over several schemas, so closing one would change its meaning."""


def json_constraint(schema: Schema, param: str, *, strict: bool = False, closed: bool = False) -> Constraint:
    """Properties come in the schema's order. It can take seconds, so call it off the event loop.

    With `closed`, objects that the schema combines get no unlisted properties either.
    """
    text, problem = _enforced(json.dumps(schema), strict, closed)
    if problem:
        raise InvalidRequestError(f"cannot compile the schema: {problem}", param)
    # Some schemas prove too complex only with the model's vocabulary.
    fallback = "" if strict else f"start: %json {styled({})}"
    return Constraint("json_schema", text, uncut=True, fallback_grammar=fallback)


@functools.lru_cache(_CACHED_SCHEMAS)
def _enforced(given: str, strict: bool, closed: bool) -> tuple[str, str]:
    """The schema for llguidance, and why there is none."""
    whole = schema_text(json.loads(given))
    compiles = not schema_error(whole)
    if compiles and not closed and not any(f'"format": "{name}"' in given for name in INEXACT_FORMATS):
        return whole, ""
    normalized = normalize(json.loads(given), strict=strict)
    text = styled(to_schema(normalized.node))
    error = normalized.fault or schema_error(text)
    if compiles and (error or normalized.unenforced):
        return whole, ""
    if normalized.fault or (strict and (error or normalized.unenforced)):
        return "", error or strict_refusal(normalized.unenforced)
    return styled({}) if error else text, ""


def strict_refusal(unenforced: tuple[str, ...]) -> str:
    return f"strict is set, and a grammar cannot enforce {'; '.join(unenforced)} as it is used here"


def styled(schema: Schema, *, compact: bool = False) -> str:
    separators = {"item_separator": ",", "key_separator": ":"} if compact else {}
    return json.dumps({**schema, "x-guidance": _STYLE | separators})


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
