"""Messages and tools, as chat completions, responses and `/tokenize` take them."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from petalgate.api.media import note_media, refuse_media
from petalgate.api.request_schema import RequestSchema, ToolName
from petalgate.chat.conversation import Call, Turn
from petalgate.chat.grammar.json_output import Schema
from petalgate.chat.tools import Tool
from petalgate_common.chat_formats.rewrites import join_texts

ToolMode = Literal["none", "auto", "required"]


class TextPart(RequestSchema):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"]
    """Images, audio and files are refused."""
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


Content = str | Annotated[list[Annotated[TextPart, BeforeValidator(refuse_media)]], Field(fail_fast=True)]


def text_of(content: str | list[TextPart]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)


class Function(RequestSchema):
    name: ToolName
    description: str = ""
    parameters: Schema = {"type": "object", "properties": {}}
    strict: bool | None = None
    """A keyword that cannot be enforced is then a 400."""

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
    reasoning: Any = None
    """vLLM's and OpenRouter's name for `reasoning_content`."""
    refusal: Any = None
    function_call: CalledFunction | None = None
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _note_media(cls, data: Any) -> Any:
        is_result = isinstance(data, dict) and data.get("role") == "tool"
        return {**data, "content": note_media(data.get("content") or "")} if is_result else data

    def turn(self) -> Turn:
        calls = tuple(Call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls)
        calls += (Call("", old.name, old.arguments),) if (old := self.function_call) else ()
        reasoning, refusal = (
            value if isinstance(value, str) else "" for value in (self.reasoning, self.refusal)
        )
        text = join_texts(text_of(self.content), refusal)
        return Turn(
            self.role, text, self.name, self.reasoning_content or reasoning or None, calls, self.tool_call_id
        )
