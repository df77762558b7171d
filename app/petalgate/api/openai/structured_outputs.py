"""The ways in which a request asks for structured output, and the one constraint that they come to."""

import contextlib
import json
from typing import Any, ClassVar, Literal

from pydantic import Field

from petalgate.api.options import SamplingOptions, Shape, StreamOptions, Texts
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.request import Constraint
from petalgate_proto.limits import MAX_CHOICES

Schema = dict[str, Any]

# With free whitespace a small model can go on writing it for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}
_MAPS_OF_SCHEMAS = ("properties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "anyOf", "additionalProperties")
_OPENERS = ("additionalProperties", "patternProperties", "minProperties")


class _CombinedError(Exception):
    """An object's properties are spread over several schemas, so closing one would change its meaning."""


def schema_text(schema: Schema, *, lenient: bool = False) -> str:
    with contextlib.suppress(_CombinedError):
        schema = _closed(schema)
    return json.dumps({**schema, "x-guidance": _STYLE | _LENIENT if lenient else _STYLE})


def _json_constraint(schema: Schema) -> Constraint:
    return Constraint("json_schema", schema_text(schema), uncut=True)


def _closed(schema: Any) -> Any:
    """Where an object lists its properties and says nothing of others, the model may invent none."""
    if isinstance(schema, list):
        return [_closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.keys() & {"allOf", "oneOf"} or (
        schema.keys() & {"anyOf", "$ref"} and schema.keys() & {"properties", "required"}
    ):
        raise _CombinedError
    result = dict(schema)
    for key, value in schema.items():
        if key in _SCHEMAS:
            result[key] = _closed(value)
        elif key in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            result[key] = {name: _closed(inner) for name, inner in value.items()}
    listed, required = schema.get("properties"), schema.get("required", [])
    closable = (
        listed
        and isinstance(listed, dict)
        and isinstance(required, list)
        and schema.keys().isdisjoint(_OPENERS)
    )
    if closable and all(str(name) in schema["properties"] for name in required):
        result["additionalProperties"] = False
    return result


class JsonSchema(Shape):
    name: str = ""
    schema_: Schema | None = Field(default=None, alias="schema")


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema = JsonSchema()


def format_constraint(kind: str, schema: Schema | None, param: str) -> Constraint | None:
    if kind == "json_schema" and schema is None:
        raise InvalidRequestError(f"{param} of type json_schema needs a schema", param)
    if kind == "text":
        return None
    return _json_constraint({"type": "object"} if kind == "json_object" else schema or {})


class StructuredOutputs(Shape):
    refused: ClassVar[dict[str, tuple[object, ...]]] = {"json_object": (False,), "structural_tag": ()}

    json_: Schema | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Texts | None = Field(default=None, min_length=1)
    grammar: str | None = None
    """Lark or GBNF."""


class ChoicesOptions(SamplingOptions):
    """The options of the two routes that answer with `choices`."""

    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = Field(default=None, min_length=1)
    guided_grammar: str | None = None
    """The `guided_` fields are other names for those of `structured_outputs`."""

    def constraint(self) -> Constraint | None:
        given, asked = self.structured_outputs, self.response_format
        found = [format_constraint(asked.type, asked.json_schema.schema_, "response_format")]
        found += [_json_constraint(s) for s in (given.json_, self.guided_json) if s is not None]
        found += [Constraint("regex", text) for text in (given.regex, self.guided_regex) if text is not None]
        found += [
            Constraint("grammar", text) for text in (given.grammar, self.guided_grammar) if text is not None
        ]
        found += [
            Constraint("grammar", "start: " + " | ".join(map(literal, options)))
            for options in (given.choice, self.guided_choice)
            if options
        ]
        constraints = [constraint for constraint in found if constraint]
        if len(constraints) > 1:
            raise InvalidRequestError("give only one of response_format, structured_outputs and guided_*")
        return constraints[0] if constraints else None


def literal(text: str) -> str:
    """A Lark string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
