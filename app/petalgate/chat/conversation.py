"""A conversation with its tools, made into a prompt, a constraint and a parser for one model."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import orjson

from petalgate.chat.output_parser import OutputParser, ReasoningMode
from petalgate.chat.tool_formats import HERMES, TOOL_CALL_FORMATS, Tool, ToolCallFormat, tool_call_constraint
from petalgate.json_values import Json, check_depth
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.generation import Generation
from petalgate.pool.request import ChatPrompt, Constraint
from petalgate_proto.v1 import worker_pb2 as pb

_MAX_ARGUMENT_DEPTH = 100
_TEMPLATE_TOOL_FIELDS = ("name", "description", "parameters")
_to_json = json.JSONEncoder(ensure_ascii=False).encode
_TOOL_PROMPT = """You can call these tools:
{tools}

To call one, reply with:
<tool_call>
{{"name": "TOOL NAME", "arguments": {{...}}}}
</tool_call>
Its result comes back inside <tool_response> tags. If you need no tool, answer in plain words."""


class Call(NamedTuple):
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Turn:
    role: str
    content: str = ""
    name: str | None = None
    reasoning: str | None = None
    calls: tuple[Call, ...] = ()
    # In a tool's result: the call that it answers.
    call_id: str | None = None


@dataclass(frozen=True)
class ToolConfig:
    tools: Sequence[Tool] = ()
    mode: Literal["none", "auto", "required"] = "auto"
    # The one tool that must be called.
    named: str | None = None
    parallel: bool = True


@dataclass(frozen=True)
class Conversation:
    """Fits messages and tools to one model: gives the prompt, the constraint and the parser of the reply."""

    model: pb.WorkerState
    turns: Sequence[Turn]
    tool_config: ToolConfig
    # The structured output that the request asks for.
    output: Constraint | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)

    def parser(self, generation: Generation) -> OutputParser:
        # Under a grammar, only a model that has <think> as a token can begin with it.
        free = "<think>" in self.model.markers or not (self.output or self._forced)
        mode: ReasoningMode = "open" if generation.opens_reasoning else "possible" if free else "no"
        names = {tool.name for tool in self._tools}
        return OutputParser(mode, self._format if names else None, names, parallel=self.tool_config.parallel)

    def call_id(self, request_id: str, choice: int, index: int) -> str:
        return self._format.call_id(f"{request_id}/{choice}/{index}")

    def constraint(self) -> Constraint | None:
        constraint = self._tool_constraint()
        return constraint and dataclasses.replace(constraint, after_reasoning=True)

    def chat(self) -> ChatPrompt:
        functions = [{key: getattr(tool, key) for key in _TEMPLATE_TOOL_FIELDS} for tool in self._tools]
        variables = {key: value for key, value in self.variables.items() if key != "tools"}
        if self.model.call_format in TOOL_CALL_FORMATS:
            turns = self.turns if self._format.separator else _one_call_at_a_time(self.turns)
            if self._format.short_ids and any(turn.role == "tool" for turn in turns):
                turns = _system_as_user(turns)
            messages = [self._native_message(turn) for turn in turns]
            if functions:
                variables["tools"] = [{"type": "function", "function": each} for each in functions]
        else:
            messages = _tools_as_text(self.turns, functions)
        return ChatPrompt(json.dumps(messages), json.dumps(variables) if variables else "")

    @property
    def _format(self) -> ToolCallFormat:
        return TOOL_CALL_FORMATS.get(self.model.call_format, HERMES)

    @property
    def _tools(self) -> Sequence[Tool]:
        return () if self.tool_config.mode == "none" else self.tool_config.tools

    @property
    def _forced(self) -> bool:
        return self.tool_config.mode == "required" or self.tool_config.named is not None

    def _tool_constraint(self) -> Constraint | None:
        tools, named, forced = self._tools, self.tool_config.named, self._forced
        allowed = [tool for tool in tools if named in (None, tool.name)]
        if forced and not allowed:
            wanted = "a tool call" if named is None else f"the tool {named!r}"
            message = f"tool_choice asks for {wanted}, which tools does not offer"
            raise InvalidRequestError(message, "tool_choice")
        if not allowed:
            return self.output
        if len({tool.name for tool in tools}) < len(tools):
            raise InvalidRequestError("two tools have the same name", "tools")
        if self.output and self.output.kind != "json_schema":
            raise InvalidRequestError("tools cannot be used with a regex, a choice or a grammar", "tools")
        parallel = self.tool_config.parallel and named is None
        return tool_call_constraint(
            self._format, self.model.markers, allowed, forced=forced, parallel=parallel, otherwise=self.output
        )

    def _native_message(self, turn: Turn) -> Json:
        def template_id(call_id: str) -> str:
            return self._format.call_id(call_id) if self._format.short_ids else call_id

        message = _plain_message(turn)
        if turn.call_id is not None:
            message["tool_call_id"] = template_id(turn.call_id)
        if turn.calls:
            message["tool_calls"] = [
                {"id": template_id(c.id), "type": "function", "function": _function(c)} for c in turn.calls
            ]
        return message


def _one_call_at_a_time(turns: Sequence[Turn]) -> list[Turn]:
    """Llama 3's template refuses a turn with several calls, so each call gets its own, before its result."""
    result: list[Turn] = []
    pending: dict[str | None, Turn] = {}
    for turn in turns:
        if len(turn.calls) > 1:
            pending |= {call.id: Turn("assistant", calls=(call,)) for call in turn.calls}
        else:
            result += [pending.pop(turn.call_id), turn] if turn.call_id in pending else [turn]
    return result


def _system_as_user(turns: Sequence[Turn]) -> list[Turn]:
    """Mistral's templates drop the system text unless the last turn is the user's."""
    system = [turn.content for turn in turns if turn.role in ("system", "developer")]
    result = [turn for turn in turns if turn.role not in ("system", "developer")]
    first = next((index for index, turn in enumerate(result) if turn.role == "user"), None)
    if first is None:
        return list(turns)
    result[first] = dataclasses.replace(result[first], content="\n\n".join([*system, result[first].content]))
    return result


def _plain_message(turn: Turn) -> Json:
    optional = {"name": turn.name, "reasoning_content": turn.reasoning}
    role = "system" if turn.role == "developer" else turn.role
    return {"role": role, "content": turn.content, **{key: value for key, value in optional.items() if value}}


def _function(call: Call) -> Json:
    """Templates take the arguments as an object. Those of a call that was cut short stay text."""
    try:
        arguments = orjson.loads(call.arguments or "{}")
    except ValueError:
        arguments = call.arguments
    check_depth(arguments, "a tool call's arguments", _MAX_ARGUMENT_DEPTH)
    return {"name": call.name, "arguments": arguments}


def _tools_as_text(turns: Sequence[Turn], functions: list[Json]) -> list[Json]:
    """For a chat template without tool support: tools, calls and results become ordinary message text."""
    messages: list[Json] = []
    for before, turn in zip([None, *turns], turns, strict=False):
        message = _plain_message(turn)
        calls = (f"<tool_call>\n{_to_json(_function(call))}\n</tool_call>" for call in turn.calls)
        message["content"] = "\n".join(filter(None, [turn.content, *calls]))
        if turn.role == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{turn.content}\n</tool_response>"}
            if before and before.role == "tool":
                message["content"] = f"{messages.pop()['content']}\n{message['content']}"
        messages.append(message)
    if functions:
        prompt = _TOOL_PROMPT.format(tools="\n".join(map(_to_json, functions)))
        if messages and messages[0]["role"] == "system":
            prompt = f"{messages.pop(0)['content']}\n\n{prompt}"
        messages.insert(0, {"role": "system", "content": prompt})
    return messages
