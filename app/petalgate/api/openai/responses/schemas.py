"""The request of the Responses API, and the conversion of its items to chat turns."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter

from petalgate.api.hosted_history import hosted_text
from petalgate.api.media import note_media
from petalgate.api.openai.messages import Content, TextPart, text_of
from petalgate.api.openai.responses.tools import Toolbox, ToolChoice, Tools, function_name
from petalgate.api.openai.structured_outputs import JsonSchema, format_constraint
from petalgate.api.reasoning import template_variables, unpack_reasoning
from petalgate.api.request_schema import RequestSchema
from petalgate.api.sampling_options import CONSTRAINT_FIELDS, SamplingOptions, TokenCount
from petalgate.chat.conversation import Call, Conversation, ToolConfig, Turn
from petalgate.chat.tools import custom_arguments
from petalgate.pool.errors import InvalidRequestError
from petalgate_common.chat_formats.rewrites import join_texts
from petalgate_proto.v1 import worker_pb2 as pb


class MessageItem(RequestSchema):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ""


class CallItem(RequestSchema):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""
    """Of a custom tool's call, in place of `arguments`."""

    def call(self) -> Call:
        arguments = self.arguments if self.type == "function_call" else custom_arguments(self.input)
        return Call(self.call_id, function_name(self.namespace, self.name), arguments)


class CallOutputItem(RequestSchema):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Annotated[Content, BeforeValidator(note_media)]


class ReasoningItem(RequestSchema):
    type: Literal["reasoning"]
    content: list[TextPart] = Field(default=[], fail_fast=True)
    encrypted_content: str = ""
    summary: list[TextPart] = Field(default=[], fail_fast=True)
    """The first of these three that holds a text counts."""

    def text(self) -> str:
        summary = join_texts(*(part.text for part in self.summary))
        return text_of(self.content) or unpack_reasoning(self.encrypted_content) or summary


class AdditionalTools(RequestSchema):
    type: Literal["additional_tools"]
    tools: Tools


class ItemReference(RequestSchema):
    """An output item of a stored response."""

    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    if text := hosted_text(item):
        return {"type": "message", "role": "assistant", "content": text}
    if not isinstance(item, dict) or item.get("type"):
        return item
    return {**item, "type": "item_reference" if "id" in item and "role" not in item else "message"}


Item = Annotated[
    MessageItem | CallItem | CallOutputItem | ReasoningItem | AdditionalTools | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]
ITEMS = TypeAdapter(list[Item])


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(RequestSchema):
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
        **CONSTRAINT_FIELDS,
        **dict.fromkeys(("max_tokens", "max_completion_tokens"), ()),
    }

    input: str | Annotated[list[Item], Field(fail_fast=True)] = []
    instructions: str | None = None
    """A system message for this response alone; `previous_response_id` does not carry it on."""
    previous_response_id: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: Tools = []
    """Tools that OpenAI runs, such as `web_search`, are skipped."""
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field(default=[], fail_fast=True)
    """`reasoning.encrypted_content` is honoured and logprobs are refused. The other values are ignored."""
    store: bool = True
    background: bool = False
    metadata: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}

    def items(self) -> list[Item]:
        return [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def tool_config(self, toolbox: Toolbox | None = None) -> ToolConfig:
        return (toolbox or Toolbox(self.tools)).tool_config(
            self.tool_choice, parallel=self.parallel_tool_calls
        )

    def toolbox(self, items: list[Item]) -> Toolbox:
        return Toolbox(
            self.tools, [tool for item in items if isinstance(item, AdditionalTools) for tool in item.tools]
        )

    def conversation(self, model: pb.WorkerState, items: list[Item], toolbox: Toolbox) -> Conversation:
        if not (turns := turns_of(items)):
            raise InvalidRequestError("input has no message", "input")
        asked = self.text.format
        schema = asked.schema_ if asked.type == "json_schema" else None
        return Conversation(
            model,
            [Turn("system", self.instructions), *turns] if self.instructions else turns,
            self.tool_config(toolbox),
            format_constraint(asked.type, schema, "text.format", strict=bool(asked.strict)),
            template_variables(self.chat_template_kwargs, self.reasoning.effort),
        )

    def echoed(self) -> dict[str, Any]:
        """The options that the response object repeats."""
        names = {"instructions", "previous_response_id", "store", "background", "metadata"}
        names |= {"max_output_tokens", "temperature", "top_p", "reasoning"}
        names |= {"tools", "tool_choice", "parallel_tool_calls"}
        given = self.text.format.model_dump(by_alias=True, exclude_defaults=True)
        named = {"name": self.text.format.name} if self.text.format.type == "json_schema" else {}
        text = {"format": {"type": self.text.format.type, **named, **given}}
        return {**self.model_dump(include=names), "text": text, "truncation": "disabled"}


def turns_of(items: list[Item]) -> list[Turn]:
    """Reasoning, text and calls are items of their own here, but one assistant's turn in a template."""
    turns: list[Turn] = []
    for item in items:
        last = turns[-1] if turns and turns[-1].role == "assistant" else None
        if isinstance(item, ReasoningItem) and (text := item.text()):
            # Only a result may follow a turn that has calls.
            turn = turns.pop() if last and (last.calls or not last.content) else Turn("assistant")
            turns.append(replace(turn, reasoning=join_texts(turn.reasoning or "", text)))
        elif isinstance(item, MessageItem):
            if item.role == "assistant" and last and (last.calls or (last.reasoning and not last.content)):
                turns[-1] = replace(last, content=join_texts(last.content, text_of(item.content)))
            else:
                turns.append(Turn(item.role, text_of(item.content)))
        elif isinstance(item, CallOutputItem):
            turns.append(Turn("tool", text_of(item.output), call_id=item.call_id))
        elif isinstance(item, CallItem):
            turn = turns.pop() if last else Turn("assistant")
            turns.append(replace(turn, calls=(*turn.calls, item.call())))
    return turns
