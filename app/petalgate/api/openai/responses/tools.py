"""The tools of a response: functions, custom tools and namespaces. A model is offered each as a function."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from petalgate.api.openai.messages import Function, ToolMode
from petalgate.api.request_schema import MAX_TOOLS, RequestSchema, ToolName
from petalgate.chat.conversation import ToolConfig
from petalgate.chat.grammar.lark_regex import lark_to_regex
from petalgate.chat.tools import CUSTOM_INPUT, Tool, custom_tool
from petalgate.pool.errors import InvalidRequestError
from petalgate_common.chat_formats.rewrites import join_texts

_OFFERED = ("function", "custom", "namespace")
# The client runs these, but only OpenAI's models know how to call them.
_PREDEFINED = ("apply_patch", "shell", "local_shell", "computer", "computer_use_preview")


class ResponseTool(Function):
    type: Literal["function"]


class TextInput(RequestSchema):
    type: Literal["text"] = "text"


class GrammarInput(RequestSchema):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(RequestSchema):
    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: Annotated[TextInput | GrammarInput, Field(discriminator="type")] = TextInput()

    def tool(self) -> Tool:
        description, regex = (
            join_texts(self.description, f"Give the whole text as the argument {CUSTOM_INPUT}."),
            None,
        )
        if isinstance(given := self.format, GrammarInput):
            description = join_texts(
                description, f"It must match this {given.syntax} grammar:", given.definition
            )
            regex = (
                lark_to_regex(given.definition, "tools")
                if given.syntax == "lark"
                else given.definition.removeprefix("^").removesuffix("$")
            )
        return custom_tool(self.name, description, regex)


_Callable = Annotated[ResponseTool | CustomTool, Field(discriminator="type")]


class Namespace(RequestSchema):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[_Callable] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)


def _without_hosted(tools: Any) -> Any:
    """The response lists only the tools that the model was offered."""
    return [tool for tool in tools if not _is_hosted(tool)] if isinstance(tools, list) else tools


def _is_hosted(tool: Any) -> bool:
    """OpenAI adds such tools often. None has a name, which a function with a misspelt type does."""
    kind = tool.get("type") if isinstance(tool, dict) else None
    return isinstance(kind, str) and kind not in (*_OFFERED, *_PREDEFINED) and "name" not in tool


_AnyTool = Annotated[ResponseTool | CustomTool | Namespace, Field(discriminator="type")]
Tools = Annotated[
    list[_AnyTool], Field(max_length=MAX_TOOLS, fail_fast=True), BeforeValidator(_without_hosted)
]


class NamedTool(RequestSchema):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = Field(default=None, exclude=True)


class AllowedTool(RequestSchema):
    type: str
    name: str = ""
    namespace: str | None = None


class AllowedTools(RequestSchema):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[AllowedTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


ToolChoice = ToolMode | Annotated[NamedTool | AllowedTools, Field(discriminator="type")]


class OfferedTool(NamedTuple):
    """A tool as the client knows it."""

    namespace: str | None
    given: ResponseTool | CustomTool
    # Its namespace's description, for the first tool of each.
    preface: str = ""


def function_name(namespace: str | None, name: str) -> str:
    """The name by which the model knows a tool."""
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    """The tools of a request, and those that its input items add."""

    def __init__(self, tools: Sequence[_AnyTool], added: Sequence[_AnyTool] = ()) -> None:
        own = [(function_name(each.namespace, each.given.name), each) for each in _flattened(tools)]
        if len(dict(own)) < len(own):
            raise InvalidRequestError("two tools have the same name", "tools")
        # A later definition replaces an earlier one.
        self.by_name = dict(own) | {function_name(e.namespace, e.given.name): e for e in _flattened(added)}
        if len(self.by_name) > MAX_TOOLS:
            raise InvalidRequestError(
                f"there may be {MAX_TOOLS} tools, counting those in namespaces", "tools"
            )

    def tool_config(self, choice: ToolChoice, *, parallel: bool) -> ToolConfig:
        tools = []
        for name, (_, given, preface) in self.by_name.items():
            tool = given.tool()
            tools.append(replace(tool, name=name, description=join_texts(preface, tool.description)))
        if isinstance(choice, str):
            return ToolConfig(tools, choice, parallel=parallel)
        if isinstance(choice, NamedTool):
            return ToolConfig(tools, named=self._find(choice)[0])
        allowed = {name for each in choice.tools if each.type in _OFFERED for name in self._find(each)}
        return ToolConfig(tools, choice.mode, parallel=parallel, allowed=allowed)

    def _find(self, wanted: NamedTool | AllowedTool) -> list[str]:
        """A tool in a namespace may be named without it. `Conversation` refuses a name that it does not know."""
        exact = function_name(wanted.namespace, wanted.name)
        if wanted.type == "namespace":
            return [name for name, each in self.by_name.items() if each.namespace == wanted.name] or [exact]
        if exact in self.by_name or wanted.namespace:
            return [exact]
        return [name for name, each in self.by_name.items() if each.given.name == wanted.name] or [exact]


def _flattened(tools: Sequence[_AnyTool]) -> Iterator[OfferedTool]:
    for tool in tools:
        if isinstance(tool, Namespace):
            for index, inner in enumerate(tool.tools):
                yield OfferedTool(tool.name, inner, "" if index else tool.description)
        else:
            yield OfferedTool(None, tool)
