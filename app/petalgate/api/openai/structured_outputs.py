"""The request fields that ask for structured output, and the one constraint that they become."""

from typing import Annotated, Any, ClassVar, Literal

import orjson
from pydantic import BeforeValidator, Field

from petalgate.api.request_schema import RequestSchema
from petalgate.api.sampling_options import CONSTRAINT_FIELDS, SamplingOptions, StreamOptions, Texts
from petalgate.chat.grammar.json_output import Schema, json_constraint
from petalgate.chat.grammar.lark import lark_string
from petalgate.json_values import check_depth
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.request import Constraint
from petalgate_common.rpc.limits import MAX_CHOICES

_MAX_SCHEMA_DEPTH = 100


def _from_text(value: Any) -> Any:
    """vLLM and SGLang also take a schema as a string."""
    if not isinstance(value, str) or not value:
        return None if value == "" else value
    check_depth(schema := orjson.loads(value), "the schema", _MAX_SCHEMA_DEPTH)
    return schema


_SchemaOrText = Annotated[Schema | None, BeforeValidator(_from_text)]


class JsonSchema(RequestSchema):
    name: str = ""
    schema_: Schema | None = Field(default=None, alias="schema")
    strict: bool | None = None
    """A keyword that cannot be enforced is then a 400."""


class ResponseFormat(RequestSchema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema = JsonSchema()
    schema_: _SchemaOrText = Field(default=None, alias="schema")
    """llama.cpp's place for the schema."""
    strict: bool = False


def format_constraint(
    kind: str, schema: Schema | None, param: str, *, strict: bool = False
) -> Constraint | None:
    if kind == "json_schema" and schema is None:
        raise InvalidRequestError(f"{param} of type json_schema needs a schema", param)
    if kind == "text":
        return None
    return json_constraint({"type": "object"} if schema is None else schema, param, strict=strict)


class StructuredOutputs(RequestSchema):
    refused: ClassVar[dict[str, tuple[object, ...]]] = {"structural_tag": (), "whitespace_pattern": ()}

    json_: _SchemaOrText = Field(default=None, alias="json")
    json_object: bool = False
    disable_additional_properties: bool = False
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
    guided_json: _SchemaOrText = None
    guided_regex: str | None = None
    guided_choice: Texts | None = Field(default=None, min_length=1)
    guided_grammar: str | None = None
    """The `guided_` fields are other names for those of `structured_outputs`."""
    json_schema: _SchemaOrText = None
    grammar: str = ""
    regex: str = ""
    ebnf: str = ""
    """These four are llama.cpp's and SGLang's names for them."""

    def constraint(self) -> Constraint | None:
        found = self._json_constraints()
        given = self.structured_outputs
        regexes = given.regex, self.guided_regex, self.regex or None
        found += [Constraint("regex", text) for text in regexes if text is not None]
        grammars = [given.grammar, self.guided_grammar, self.grammar or None, self.ebnf or None]
        for options in filter(None, (given.choice, self.guided_choice)):
            grammars.append("start: " + " | ".join(map(lark_string, options)))
        found += [Constraint("grammar", text) for text in grammars if text is not None]
        if len(set(found)) > 1:
            raise InvalidRequestError(f"give only one of {', '.join(CONSTRAINT_FIELDS)}")
        return found[0] if found else None

    def _json_constraints(self) -> list[Constraint]:
        """A plain request for a JSON object gives way to a schema in another field."""
        given, asked = self.structured_outputs, self.response_format
        nested = asked.json_schema.schema_ if asked.type == "json_schema" else None
        schemas = {
            "response_format": None if asked.type == "text" else asked.schema_ if nested is None else nested,
            "structured_outputs.json": given.json_,
            "guided_json": self.guided_json,
            "json_schema": self.json_schema,
        }
        strict, closed = bool(asked.strict or asked.json_schema.strict), given.disable_additional_properties
        found = [
            json_constraint(each, param, strict=strict, closed=closed)
            for param, each in schemas.items()
            if each is not None
        ]
        kind = "json_object" if given.json_object else asked.type
        return found or list(filter(None, [format_constraint(kind, None, "response_format")]))
