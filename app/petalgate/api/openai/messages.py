"""Messages and tools, as chat completions, responses and `/tokenize` take them."""

from typing import Annotated, Any, Literal

from pydantic import Field

from petalgate.api.openai.request_schema import RequestSchema
from petalgate.chat.conversation import Call, Turn
from petalgate.chat.grammar import Schema
from petalgate.chat.tool_formats import Tool

MAX_TOOLS = 512
ToolMode = Literal["none", "auto", "required"]


class TextPart(RequestSchema):
    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    """Images, audio and files are refused."""
    text: str


Content = str | Annotated[list[TextPart], Field(fail_fast=True)]


def text_of(content: str | list[TextPart]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)


class Function(RequestSchema):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str = ""
    parameters: Schema = {"type": "object", "properties": {}}
    strict: bool | None = None
    """A schema that cannot be compiled is then a 400, as it is for a forced call."""

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, bool(self.strict))


class FunctionTool(RequestSchema):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(RequestSchema):
    name: str
    arguments: str = ""


class ToolCall(RequestSchema):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(RequestSchema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None

    def turn(self) -> Turn:
        calls = tuple(Call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls)
        text = text_of(self.content)
        return Turn(self.role, text, self.name, self.reasoning_content, calls, self.tool_call_id)


def template_variables(given: dict[str, Any], reasoning_effort: str | None) -> dict[str, Any]:
    if reasoning_effort is None:
        return given
    return {"reasoning_effort": reasoning_effort, "enable_thinking": reasoning_effort != "none", **given}
