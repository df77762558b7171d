"""The request fields that chats, responses and `/tokenize` share."""

from typing import Annotated, Any, Literal

from pydantic import Field

from petalgate.api.dialogue.calls import Tool
from petalgate.api.dialogue.conversation import Call, Turn
from petalgate.api.options import Shape
from petalgate.api.structure import Schema

MAX_TOOLS = 512
ToolMode = Literal["none", "auto", "required"]


class TextPart(Shape):
    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    """Images, audio and files are refused."""
    text: str


Content = str | Annotated[list[TextPart], Field(fail_fast=True)]


def text_of(content: str | list[TextPart]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)


class Function(Shape):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str = ""
    parameters: Schema = {"type": "object", "properties": {}}

    strict: bool | None = None
    """A schema that cannot be compiled is then a 400, as it is for a forced call."""

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, bool(self.strict))


class FunctionTool(Shape):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(Shape):
    name: str
    arguments: str = ""


class ToolCall(Shape):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None

    def turn(self) -> Turn:
        calls = tuple(Call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls)
        return Turn(
            self.role, text_of(self.content), self.name, self.reasoning_content, calls, self.tool_call_id
        )


def template_variables(given: dict[str, Any], reasoning_effort: str | None) -> dict[str, Any]:
    if reasoning_effort is None:
        return given
    return {"reasoning_effort": reasoning_effort, "enable_thinking": reasoning_effort != "none", **given}
