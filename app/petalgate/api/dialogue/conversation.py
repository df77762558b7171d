"""A conversation with its tools, made into a prompt, a constraint and a parser for one model."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import orjson

from petalgate.api.body import check_depth
from petalgate.api.dialogue.calls import FORMATS, HERMES, CallFormat, Tool, call_constraint
from petalgate.api.dialogue.parser import ReplyParser
from petalgate.api.options import SamplingOptions
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.generation import Generation
from petalgate.pool.request import Chat, Constraint, Request
from petalgate_proto.v1 import worker_pb2 as pb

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
        request = options.request(
            id_prefix, (self.chat(),), max_tokens, constraint=self._constraint(), **rest
        )
        if self._forced:
            # A reply that is only calls has no text for a stop string to end.
            sampling = dataclasses.replace(request.sampling, stop=(), stop_token_ids=())
            return dataclasses.replace(request, sampling=sampling)
        return request

    def parser(self, generation: Generation) -> ReplyParser:
        reasoning: Literal["open", "possible", "no"] = "no" if self.output or self._forced else "possible"
        if generation.opens_reasoning:
            reasoning = "open"
        return ReplyParser(
            reasoning, self._form if self._tools else None, {tool.name for tool in self._tools}
        )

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
        described = [{"type": "function", "function": vars(tool)} for tool in self._tools]
        variables = {key: value for key, value in self.variables.items() if key != "tools"}
        if self.model.call_format in FORMATS:
            messages = [self._native_message(turn) for turn in self.turns]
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
    check_depth(arguments, "a tool call's arguments")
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
