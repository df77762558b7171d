"""A conversation with its tools, made into a prompt, a constraint and a parser for one model."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import orjson

from petalgate.api.dialogue.calls import FORMATS, HERMES, CallFormat, Tool, call_constraint
from petalgate.api.dialogue.parser import ReplyParser
from petalgate.api.limits import check_depth
from petalgate.api.options import SamplingOptions
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.generation import Generation
from petalgate.pool.request import Chat, Constraint, Request
from petalgate_proto.v1 import worker_pb2 as pb

_MAX_ARGUMENT_DEPTH = 100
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
    # Of a tool's result.
    call_id: str | None = None


@dataclass(frozen=True)
class ToolUse:
    tools: Sequence[Tool] = ()
    mode: Literal["none", "auto", "required"] = "auto"
    # The one tool that must be called.
    named: str | None = None
    several: bool = True


@dataclass(frozen=True)
class Dialogue:
    model: pb.WorkerState
    turns: Sequence[Turn]
    use: ToolUse
    output: Constraint | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)

    def request(
        self, options: SamplingOptions, id_prefix: str, max_tokens: int | None, **rest: Any
    ) -> Request:
        constraint = self._constraint()
        constraint = constraint and dataclasses.replace(constraint, after_reasoning=True)
        return options.request(id_prefix, (self.chat(),), max_tokens, constraint=constraint, **rest)

    def parser(self, generation: Generation) -> ReplyParser:
        # Under a grammar, only a model that has <think> as a token can begin with it.
        free = "<think>" in self.model.markers or not (self.output or self._forced)
        reasoning: Literal["open", "possible", "no"] = (
            "open" if generation.opens_reasoning else "possible" if free else "no"
        )
        names = {tool.name for tool in self._tools}
        return ReplyParser(reasoning, self._form if names else None, names, several=self.use.several)

    def call_id(self, request_id: str, choice: int, index: int) -> str:
        return self._form.call_id(f"{request_id}/{choice}/{index}")

    @property
    def _form(self) -> CallFormat:
        return FORMATS.get(self.model.call_format, HERMES)

    @property
    def _tools(self) -> Sequence[Tool]:
        return () if self.use.mode == "none" else self.use.tools

    @property
    def _forced(self) -> bool:
        return self.use.mode == "required" or self.use.named is not None

    def _constraint(self) -> Constraint | None:
        use = self.use
        callable_ = [tool for tool in self._tools if use.named in (None, tool.name)]
        if self._forced and not callable_:
            wanted = "a tool call" if use.named is None else f"the tool {use.named!r}"
            raise InvalidRequestError(
                f"tool_choice asks for {wanted}, which tools does not offer", "tool_choice"
            )
        if not callable_:
            return self.output
        if len({tool.name for tool in use.tools}) < len(use.tools):
            raise InvalidRequestError("two tools have the same name", "tools")
        if self.output and self.output.kind != "json_schema":
            raise InvalidRequestError("tools cannot be used with a regex, a choice or a grammar", "tools")
        several = use.several and use.named is None
        return call_constraint(
            self._form,
            self.model.markers,
            callable_,
            forced=self._forced,
            several=several,
            otherwise=self.output,
        )

    def chat(self) -> Chat:
        described = [
            {
                "type": "function",
                "function": {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.parameters,
                },
            }
            for tool in self._tools
        ]
        variables = {key: value for key, value in self.variables.items() if key != "tools"}
        if self.model.call_format in FORMATS:
            turns = self.turns if self._form.separator else _one_call_at_a_time(self.turns)
            if self._form.short_ids and any(turn.role == "tool" for turn in turns):
                turns = _system_as_user(turns)
            messages = [self._native_message(turn) for turn in turns]
            variables |= {"tools": described} if described else {}
        else:
            messages = _spelt_out(self.turns, described)
        return Chat(json.dumps(messages), json.dumps(variables) if variables else "")

    def _native_message(self, turn: Turn) -> dict[str, Any]:
        def fitted(call_id: str) -> str:
            return self._form.call_id(call_id) if self._form.short_ids else call_id

        message = _plain_message(turn)
        if turn.call_id is not None:
            message["tool_call_id"] = fitted(turn.call_id)
        if turn.calls:
            message["tool_calls"] = [
                {"id": fitted(c.id), "type": "function", "function": _function(c)} for c in turn.calls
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


def _plain_message(turn: Turn) -> dict[str, Any]:
    optional = {"name": turn.name, "reasoning_content": turn.reasoning}
    role = "system" if turn.role == "developer" else turn.role
    return {"role": role, "content": turn.content, **{key: value for key, value in optional.items() if value}}


def _function(call: Call) -> dict[str, Any]:
    """Templates take the arguments as an object. Those of a call that was cut short stay text."""
    try:
        arguments = orjson.loads(call.arguments or "{}")
    except ValueError:
        arguments = call.arguments
    check_depth(arguments, "a tool call's arguments", _MAX_ARGUMENT_DEPTH)
    return {"name": call.name, "arguments": arguments}


def _spelt_out(turns: Sequence[Turn], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that knows no tools: they, their calls and their results become ordinary text."""
    messages: list[dict[str, Any]] = []
    for before, turn in zip([None, *turns], turns, strict=False):
        message = _plain_message(turn)
        calls = [
            f"<tool_call>\n{json.dumps(_function(call), ensure_ascii=False)}\n</tool_call>"
            for call in turn.calls
        ]
        message["content"] = "\n".join(filter(None, [turn.content, *calls]))
        if turn.role == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{turn.content}\n</tool_response>"}
            if before and before.role == "tool":
                message["content"] = f"{messages.pop()['content']}\n{message['content']}"
        messages.append(message)
    if tools:
        prompt = _TOOL_PROMPT.format(
            tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        )
        if messages and messages[0]["role"] == "system":
            prompt = f"{messages.pop(0)['content']}\n\n{prompt}"
        messages.insert(0, {"role": "system", "content": prompt})
    return messages
