"""The request fields that ask for structured output, and the one constraint that they become."""

from typing import ClassVar, Literal

from pydantic import Field

from petalgate.api.openai.request_schema import RequestSchema
from petalgate.api.openai.sampling_options import SamplingOptions, StreamOptions, Texts
from petalgate.chat.grammar import Schema, lark_string, schema_text
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.request import Constraint
from petalgate_common.rpc.limits import MAX_CHOICES


def _json_constraint(schema: Schema) -> Constraint:
    return Constraint("json_schema", schema_text(schema), uncut=True)


class JsonSchema(RequestSchema):
    name: str = ""
    schema_: Schema | None = Field(default=None, alias="schema")


class ResponseFormat(RequestSchema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema = JsonSchema()


def format_constraint(kind: str, schema: Schema | None, param: str) -> Constraint | None:
    if kind == "json_schema" and schema is None:
        raise InvalidRequestError(f"{param} of type json_schema needs a schema", param)
    if kind == "text":
        return None
    return _json_constraint({"type": "object"} if kind == "json_object" else schema or {})


class StructuredOutputs(RequestSchema):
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
        grammars = [given.grammar, self.guided_grammar]
        for options in filter(None, (given.choice, self.guided_choice)):
            grammars.append("start: " + " | ".join(map(lark_string, options)))
        found += [Constraint("grammar", text) for text in grammars if text is not None]
        constraints = [constraint for constraint in found if constraint]
        if len(constraints) > 1:
            raise InvalidRequestError("give only one of response_format, structured_outputs and guided_*")
        return constraints[0] if constraints else None
