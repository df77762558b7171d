"""The request of the Messages API."""

from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, ConfigDict, Field

from petalgate.api.anthropic.blocks import InputMessage, Texts, system_text, turns_of
from petalgate.api.request_schema import MAX_TOOLS, RequestSchema, ToolName
from petalgate.api.sampling_options import CONSTRAINT_FIELDS, SamplingOptions, StopStrings, TokenCount
from petalgate.chat.conversation import Conversation, ToolConfig, Turn
from petalgate.chat.grammar.json_output import json_constraint
from petalgate.chat.tools import Tool
from petalgate.json_values import Json, dumps
from petalgate.pool.errors import InvalidRequestError
from petalgate_common.chat_formats.rewrites import join_texts
from petalgate_proto.v1 import worker_pb2 as pb

# Tools that Anthropic runs itself. The model is not offered them.
_SERVER_TOOLS = ("web_search_", "web_fetch_", "code_execution_", "tool_search_tool_", "advisor_")
_EXAMPLE: Json = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}


class MessagesTool(RequestSchema):
    type: str = "custom"
    name: ToolName | None = None
    description: str = ""
    input_schema: Json = {"type": "object", "properties": {}}
    input_examples: list[Json] = Field(default=[], fail_fast=True)
    strict: bool = False

    def tool(self) -> Tool:
        if self.type != "custom":
            message = (
                f"the tool type {self.type!r:.100} is not supported; give the tool an input_schema instead"
            )
            raise InvalidRequestError(message, "tools")
        if self.name is None:
            raise InvalidRequestError("a tool needs a name", "tools")
        examples = (f"Example input: {dumps(example).decode()}" for example in self.input_examples)
        return Tool(self.name, join_texts(self.description, *examples), self.input_schema, self.strict)


class ToolChoice(RequestSchema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(RequestSchema):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    """Reaches the template as `enable_thinking`. `budget_tokens` is ignored."""
    display: str = "summarized"
    """With "omitted", the reasoning is only in its block's signature."""


class OutputFormat(RequestSchema):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(RequestSchema):
    effort: str | None = None
    """Reaches the template as `reasoning_effort`."""
    format: OutputFormat | None = None


class MessagesRequest(SamplingOptions):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})
    refused: ClassVar[dict[str, tuple[object, ...]]] = {
        **SamplingOptions.refused,
        **CONSTRAINT_FIELDS,
        "container": (),
        "mcp_servers": ([],),
        "n": (1,),
    }

    messages: list[InputMessage] = Field(min_length=1, fail_fast=True)
    """If the last is the assistant's, the reply continues it."""
    system: Texts = ""
    max_tokens: TokenCount | None = None
    """Default: as many as the context length allows."""
    stop: StopStrings = Field(default=[], validation_alias=AliasChoices("stop_sequences", "stop"))
    tools: list[MessagesTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The older name of `output_config.format`."""
    chat_template_kwargs: dict[str, Any] = {}

    def conversation(self, model: pb.WorkerState) -> Conversation:
        turns = [Turn("system", text)] if (text := system_text(self.system)) else []
        turns += turns_of(self.messages)
        if turns[-1] == Turn("assistant", reasoning="") and len(turns) > 1:
            turns.pop()
        given = self.output_config.format or self.output_format
        output = json_constraint(given.schema_, "output_config.format", strict=True) if given else None
        effort = {"reasoning_effort": self.output_config.effort} if self.output_config.effort else {}
        variables = {
            "enable_thinking": self.thinking.type != "disabled",
            **effort,
            **self.chat_template_kwargs,
        }
        return Conversation(
            model, turns, self._tool_config(), output, variables, turns[-1].role == "assistant"
        )

    def _tool_config(self) -> ToolConfig:
        tools = [tool.tool() for tool in self.tools if not tool.type.startswith(_SERVER_TOOLS)]
        kind, parallel = self.tool_choice.type, not self.tool_choice.disable_parallel_tool_use
        if kind == "tool":
            return ToolConfig(tools, named=self.tool_choice.name)
        return ToolConfig(tools, "required" if kind == "any" else kind, parallel=parallel)
