"""A conversation with its tools, made into a prompt, a constraint and a parser for one model."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import orjson

from petalgate.chat.grammar.reply import ReplyGrammar
from petalgate.chat.grammar.tool_calls import Arguments, compile_arguments
from petalgate.chat.parsing.output_parser import OutputParser, ReasoningMode
from petalgate.chat.tools import Tool
from petalgate.json_values import Json, check_depth
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.generation import Generation
from petalgate.pool.request import ChatPrompt, Constraint
from petalgate_common.chat_formats import registry, rewrites
from petalgate_common.chat_formats.spec import THINK, Chat, ReasoningFormat, ToolFormat
from petalgate_common.chat_formats.writing import fill
from petalgate_proto.v1 import worker_pb2 as pb

_MAX_ARGUMENT_DEPTH = 100
_TEMPLATE_TOOL_FIELDS = ("name", "description", "parameters")
_BY_CALL_FORMAT = {pb.CallFormat.Value(name): each for name, each in registry.BY_CALL_FORMAT.items()}
# An id that `call_id` made from one that the model wrote.
_WITH_WRITTEN_ID = re.compile(r"call_[0-9a-f]{24}_([a-zA-Z0-9]{9})")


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
    # The only tools that may be called. The prompt still shows them all, so it stays cached.
    allowed: Collection[str] | None = None


@dataclass(frozen=True)
class Conversation:
    """Fits messages and tools to one model: gives the prompt, the constraint and the parser of the reply.

    `constraint` can take seconds, so a route calls it on a thread. The rest then runs on the event loop.
    """

    model: pb.WorkerState
    turns: Sequence[Turn]
    tool_config: ToolConfig
    # The structured output that the request asks for.
    output: Constraint | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    # The reply goes on from the last turn, which is the assistant's.
    continued: bool = False

    @cached_property
    def reasoning(self) -> ReasoningFormat:
        if not self.model.HasField("chat_format"):
            return THINK
        given = self.model.chat_format
        own = ReasoningFormat("", given.reasoning_start, given.reasoning_end)
        return registry.REASONING_FORMATS.get(given.reasoning, own)

    def parser(self, generation: Generation) -> OutputParser:
        # Under a grammar, only a model whose reasoning opens with one token can begin with it.
        free = self.reasoning.start in self.model.markers or not (self.output or self._forced)
        possible = free and not (self.continued and self.turns[-1].content)
        mode: ReasoningMode = "open" if generation.opens_reasoning else "possible" if possible else "no"
        tools = {name: arguments.node for name, arguments in self._arguments.items()}
        call_format, parallel = self._format if tools else None, self.tool_config.parallel
        return OutputParser(mode, call_format, tools, parallel=parallel, markers=self.reasoning)

    def call_id(self, request_id: str, choice: int, index: int, written: str = "") -> str:
        """It holds the id that the model wrote, so that the next prompt can."""
        digest = _digest(f"{request_id}/{choice}/{index}")
        if _WITH_WRITTEN_ID.fullmatch(with_written := f"call_{digest[:24]}_{written}"):
            return with_written
        return digest[:9] if self._format.past_id == "$id" else f"call_{digest[:24]}"

    def constraint(self) -> Constraint | None:
        # A continued turn has its headers in the prompt.
        reasoning = (
            dataclasses.replace(self.reasoning, answer_start="", channels=False)
            if self.continued
            else self.reasoning
        )
        grammar = ReplyGrammar(self._format, reasoning, self.model.markers, native=bool(self._native_format))
        if self._arguments:
            if self.output and self.output.kind != "json_schema":
                raise InvalidRequestError("tools cannot be used with a regex, a choice or a grammar", "tools")
            strict = {tool.name for tool in self._tools if tool.strict and tool.name in self._arguments}
            parallel = self.tool_config.parallel and self.tool_config.named is None
            found = grammar.calls(
                self._arguments, strict, forced=self._forced, parallel=parallel, otherwise=self.output
            )
        else:
            found = self.output and grammar.answer(self.output)
        return found and dataclasses.replace(found, after_reasoning=True)

    def chat(self) -> ChatPrompt:
        if self.continued:
            self._check_continued()
        functions = [{key: getattr(tool, key) for key in _TEMPLATE_TOOL_FIELDS} for tool in self._tools]
        chat = Chat(self._messages(), [{"type": "function", "function": each} for each in functions])
        fits_chats = self.model.HasField("chat_format")
        if not fits_chats:
            chat = self._fit(chat)
        variables = {key: value for key, value in self.variables.items() if key != "tools"}
        variables |= {"tools": chat.tools} if chat.tools else {}
        as_text = fits_chats and not self._native_format
        return ChatPrompt(
            json.dumps(chat.messages),
            json.dumps(variables) if variables else "",
            self.continued,
            as_text,
            fits_chats,
        )

    @property
    def _native_format(self) -> ToolFormat | None:
        if self.model.HasField("chat_format"):
            return registry.TOOL_FORMATS.get(self.model.chat_format.tools)
        return _BY_CALL_FORMAT.get(self.model.call_format)

    @property
    def _format(self) -> ToolFormat:
        return self._native_format or registry.BUILT_IN

    @property
    def _tools(self) -> Sequence[Tool]:
        return () if self.tool_config.mode == "none" else self.tool_config.tools

    @property
    def _forced(self) -> bool:
        return self.tool_config.mode == "required" or self.tool_config.named is not None

    @cached_property
    def _arguments(self) -> dict[str, Arguments]:
        """Of each tool that may be called."""
        tools, config = self._tools, self.tool_config
        names = {tool.name for tool in tools}
        if len(names) < len(tools):
            raise InvalidRequestError("two tools have the same name", "tools")
        chosen = config.allowed if config.named is None else [config.named]
        allowed = [tool for tool in tools if chosen is None or tool.name in chosen]
        missing = sorted(set(chosen or ()) - names)
        if missing or (self._forced and not allowed):
            wanted = f"the tool {missing[0]!r:.200}" if missing else "a tool call"
            raise InvalidRequestError(
                f"tool_choice asks for {wanted}, which tools does not offer", "tool_choice"
            )
        return compile_arguments(allowed, self._format.arguments, self.model.markers) if allowed else {}

    def _check_continued(self) -> None:
        if self.turns[-1].role != "assistant" or self.turns[-1].calls:
            raise InvalidRequestError(
                "only an assistant's message without calls can be continued", "messages"
            )
        if self._forced:
            raise InvalidRequestError("a continued message cannot be made to call a tool", "tool_choice")
        if self.output and self.output.kind == "json_schema":
            raise InvalidRequestError("a continued message cannot be held to a JSON format", "messages")
        if not self.model.HasField("chat_format"):
            raise InvalidRequestError(
                "this model's workers must be upgraded to continue a message", "messages"
            )

    def _messages(self) -> list[Json]:
        messages, count = [], 0
        # By the client's id, the latest call's id in the template and its tool's name.
        known: dict[str | None, tuple[str, str]] = {}
        for turn in self.turns:
            role, name = "system" if turn.role == "developer" else turn.role, turn.name
            message: Json = {"role": role, "content": turn.content}
            if turn.call_id is not None:
                message["tool_call_id"], called = known.get(turn.call_id) or (
                    self._past_id(turn.call_id, "", count),
                    "",
                )
                name = name or called
            for call in turn.calls:
                known[call.id], count = (self._past_id(call.id, call.name, count), call.name), count + 1
                written = {"id": known[call.id][0], "type": "function", "function": _function(call)}
                message.setdefault("tool_calls", []).append(written)
            optional = {"name": name, "reasoning_content": turn.reasoning}
            messages.append(message | {key: value for key, value in optional.items() if value})
        return messages

    def _past_id(self, given: str, name: str, index: int) -> str:
        short = written[1] if (written := _WITH_WRITTEN_ID.fullmatch(given)) else _digest(given)[:9]
        return fill(self._format.past_id, id=short, name=name, index=index) or given

    def _fit(self, chat: Chat) -> Chat:
        """For a worker that does not fit a chat to its template: the rewrites that its format is known to need."""
        if not self._native_format:
            return rewrites.tools_as_text(rewrites.calls_as_text(chat, self._format), self._format)
        if self._format.separator is None:
            return rewrites.one_call_per_turn(chat)
        # Mistral's templates drop the system text unless the last turn is the user's.
        if self._format.past_id and any(turn.role == "tool" for turn in self.turns):
            return rewrites.system_as_user(rewrites.later_system_as_user(chat))
        return chat


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _function(call: Call) -> Json:
    """Templates take the arguments as an object. Those of a call that was cut short stay text."""
    try:
        arguments = orjson.loads(call.arguments or "{}")
    except ValueError:
        arguments = call.arguments
    check_depth(arguments, "a tool call's arguments", _MAX_ARGUMENT_DEPTH)
    return {"name": call.name, "arguments": arguments}
