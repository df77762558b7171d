"""A tool that a request offers, as every API hands it on."""

import json
from dataclasses import dataclass

from petalgate.json_values import Json

# The one argument through which a custom tool's free text passes.
CUSTOM_INPUT = "input"


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json
    strict: bool = False
    # Of a custom tool: the regex that its whole input must match. The model is shown the grammar instead.
    input_regex: str | None = None

    @property
    def enforced_schema(self) -> Json:
        if self.input_regex is not None:
            return _text_schema({"pattern": f"^(?:{self.input_regex})$"})
        takes_nothing = self.parameters.get("properties") == {} and self.parameters.keys().isdisjoint(
            _NAME_MORE
        )
        closed = (
            {"additionalProperties": False} if takes_nothing and not self.parameters.get("required") else {}
        )
        return {**closed, **self.parameters, "type": "object"}


_NAME_MORE = ("allOf", "anyOf", "oneOf", "$ref", "patternProperties")


def custom_tool(name: str, description: str, regex: str | None) -> Tool:
    """Models know only functions, so a tool that takes free text becomes one with a single string."""
    return Tool(name, description, _text_schema({}), strict=regex is not None, input_regex=regex)


def custom_arguments(text: str) -> str:
    return json.dumps({CUSTOM_INPUT: text}, ensure_ascii=False)


def _text_schema(rules: Json) -> Json:
    properties = {CUSTOM_INPUT: {"type": "string", **rules}}
    return {"type": "object", "properties": properties, "required": [CUSTOM_INPUT]}
