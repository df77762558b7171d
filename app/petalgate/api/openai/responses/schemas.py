"""The request of the Responses API, and the conversion of its items to chat turns."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter

from petalgate.api.openai.messages import MAX_TOOLS, Content, Function, TextPart, ToolMode, text_of
from petalgate.api.openai.request_schema import RequestSchema
from petalgate.api.openai.sampling_options import SamplingOptions, TokenCount
from petalgate.api.openai.structured_outputs import JsonSchema
from petalgate.chat.conversation import Call, ToolConfig, Turn


class MessageItem(RequestSchema):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ""


class CallItem(RequestSchema):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""


class CallOutputItem(RequestSchema):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ReasoningItem(RequestSchema):
    type: Literal["reasoning"]
    content: list[TextPart] = Field(default=[], fail_fast=True)


class ItemReference(RequestSchema):
    """An output item of a stored response."""

    type: Literal["item_reference"]
    id: str


def _default_to_message(item: Any) -> Any:
    return {**item, "type": item.get("type") or "message"} if isinstance(item, dict) else item


Item = Annotated[
    MessageItem | CallItem | CallOutputItem | ReasoningItem | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_default_to_message),
]
ITEMS = TypeAdapter(list[Item])


class ResponseTool(Function):
    type: Literal["function"]


class NamedTool(RequestSchema):
    type: Literal["function"]
    name: str


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(RequestSchema):
    refused: ClassVar[dict[str, tuple[object, ...]]] = {"verbosity": ("medium",)}

    format: TextFormat = TextFormat()


class ReasoningOptions(RequestSchema):
    effort: str | None = None


class ResponseRequest(SamplingOptions):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Hello!", "max_output_tokens": 64}]})
    refused: ClassVar[dict[str, tuple[object, ...]]] = {
        **SamplingOptions.refused,
        "conversation": (),
        "prompt": (),
        "truncation": ("disabled",),
        "context_management": ([],),
        "top_logprobs": (0,),
        "n": (1,),
        # Other routes' names for `text.format` and `max_output_tokens`.
        **dict.fromkeys(("response_format", "structured_outputs", "max_tokens", "max_completion_tokens"), ()),
        **{f"guided_{kind}": () for kind in ("json", "regex", "choice", "grammar")},
    }

    input: str | Annotated[list[Item], Field(fail_fast=True)] = []
    instructions: str | None = None
    """A system message for this response alone; `previous_response_id` does not carry it on."""
    previous_response_id: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: list[ResponseTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolMode | NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field(default=[], fail_fast=True)
    """Logprobs are refused; the other values are ignored."""
    store: bool = True
    background: bool = False
    metadata: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}

    def items(self) -> list[Item]:
        return [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def tool_config(self) -> ToolConfig:
        tools = [tool.tool() for tool in self.tools]
        if isinstance(self.tool_choice, str):
            return ToolConfig(tools, self.tool_choice, parallel=self.parallel_tool_calls)
        return ToolConfig(tools, named=self.tool_choice.name)

    def echoed(self) -> dict[str, Any]:
        """The options that the response object repeats."""
        names = {"instructions", "previous_response_id", "store", "background", "metadata"}
        names |= {"max_output_tokens", "temperature", "top_p", "reasoning"}
        names |= {"tools", "tool_choice", "parallel_tool_calls"}
        given = self.text.format.model_dump(by_alias=True, exclude_defaults=True)
        text = {"format": {"type": self.text.format.type, **given}}
        return {**self.model_dump(include=names), "text": text, "truncation": "disabled"}


def turns_of(items: list[Item]) -> list[Turn]:
    """Reasoning, text and calls are items of their own here, but one assistant's turn in a template."""
    turns: list[Turn] = []
    for item in items:
        last = turns[-1] if turns and turns[-1].role == "assistant" else None
        if isinstance(item, ReasoningItem) and item.content:
            turns.append(Turn("assistant", reasoning=text_of(item.content)))
        elif isinstance(item, MessageItem):
            if item.role == "assistant" and last and last.reasoning and not last.content and not last.calls:
                turns[-1] = replace(last, content=text_of(item.content))
            else:
                turns.append(Turn(item.role, text_of(item.content)))
        elif isinstance(item, CallOutputItem):
            turns.append(Turn("tool", text_of(item.output), call_id=item.call_id))
        elif isinstance(item, CallItem):
            turn = turns.pop() if last else Turn("assistant")
            turns.append(replace(turn, calls=(*turn.calls, Call(item.call_id, item.name, item.arguments))))
    return turns
