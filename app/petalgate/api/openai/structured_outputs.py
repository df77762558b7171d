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
    if not isinstance(value, str):
        return value
    check_depth(schema := orjson.loads(value), "the schema", _MAX_SCHEMA_DEPTH)
    return schema


_SchemaOrText = Annotated[Schema, BeforeValidator(_from_text)]


class JsonSchema(RequestSchema):
    name: str = ""
    schema_: Schema | None = Field(default=None, alias="schema")
    strict: bool | None = None
    """A keyword that cannot be enforced is then a 400."""


class ResponseFormat(RequestSchema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema = JsonSchema()
    schema_: Schema | None = Field(default=None, alias="schema")
    """llama.cpp's place for the schema."""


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

    json_: _SchemaOrText | None = Field(default=None, alias="json")
    json_object: bool = False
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
    guided_json: _SchemaOrText | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = Field(default=None, min_length=1)
    guided_grammar: str | None = None
    """The `guided_` fields are other names for those of `structured_outputs`."""
    json_schema: _SchemaOrText | None = None
    grammar: str = ""
    regex: str = ""
    ebnf: str = ""
    """These four are llama.cpp's and SGLang's names for them."""

    @property
    def has_schemas(self) -> bool:
        return not self.model_fields_set.isdisjoint(CONSTRAINT_FIELDS)

    def constraint(self) -> Constraint | None:
        given, asked = self.structured_outputs, self.response_format
        nested = asked.json_schema.schema_ if asked.type == "json_schema" else None
        schema = asked.schema_ if nested is None else nested
        found = [
            format_constraint(asked.type, schema, "response_format", strict=bool(asked.json_schema.strict))
        ]
        schemas = {
            "structured_outputs.json": given.json_,
            "guided_json": self.guided_json,
            "json_schema": self.json_schema,
        }
        schemas["structured_outputs.json_object"] = {"type": "object"} if given.json_object else None
        found += [json_constraint(each, param) for param, each in schemas.items() if each is not None]
        regexes = given.regex, self.guided_regex, self.regex or None
        found += [Constraint("regex", text) for text in regexes if text is not None]
        grammars = [given.grammar, self.guided_grammar, self.grammar or None, self.ebnf or None]
        for options in filter(None, (given.choice, self.guided_choice)):
            grammars.append("start: " + " | ".join(map(lark_string, options)))
        found += [Constraint("grammar", text) for text in grammars if text is not None]
        constraints = [constraint for constraint in found if constraint]
        if len(constraints) > 1:
            raise InvalidRequestError(f"give only one of {', '.join(CONSTRAINT_FIELDS)}")
        return constraints[0] if constraints else None
