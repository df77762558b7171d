"""`POST /v1/chat/completions`."""

from collections import defaultdict
from typing import Any, ClassVar, Literal

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field

from petalgate.api.body import JsonRoute
from petalgate.api.chunks import ChoicesEncoder
from petalgate.api.dialogue.conversation import Dialogue, ToolUse
from petalgate.api.dialogue.parser import Part
from petalgate.api.dialogue.shapes import (
    MAX_TOOLS,
    CalledFunction,
    FunctionTool,
    Message,
    ToolMode,
    template_variables,
)
from petalgate.api.encoding import PING
from petalgate.api.logprobs import Aligner, chat_shape
from petalgate.api.options import Shape, StreamOptions, TokenCount
from petalgate.api.reply import reply
from petalgate.api.state import ThePool, TheSettings
from petalgate.api.structure import ChoicesOptions
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.generation import Generation
from petalgate.pool.request import Delta
from petalgate_proto.limits import MAX_TOP_LOGPROBS

router = APIRouter(route_class=JsonRoute)


class NamedToolChoice(Shape):
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatRequest(ChoicesOptions):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello!"}]}]}
    )
    refused: ClassVar[dict[str, tuple[object, ...]]] = {
        **ChoicesOptions.refused,
        "functions": ([],),
        "function_call": ("none", "auto"),
        "audio": (),
        "modalities": (["text"],),
        "web_search_options": (),
        "verbosity": ("medium",),
        "echo": (False,),
        "best_of": (1,),
        "chat_template": (),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
    }

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: TokenCount | None = None
    """Default: up to the end of the window."""
    max_tokens: TokenCount | None = None
    """The older name of `max_completion_tokens`."""
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[FunctionTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolMode | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    """Reaches the template, also as `enable_thinking`, which is false for "none"."""
    chat_template_kwargs: dict[str, Any] = {}

    def tool_use(self) -> ToolUse:
        tools = [tool.function.tool() for tool in self.tools]
        if isinstance(self.tool_choice, str):
            return ToolUse(tools, self.tool_choice, several=self.parallel_tool_calls)
        return ToolUse(tools, named=self.tool_choice.function.name)


class _Encoder(ChoicesEncoder):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, generation: Generation, options: StreamOptions, dialogue: Dialogue) -> None:
        super().__init__(generation, options)
        self._dialogue = dialogue
        self._parsers = [dialogue.parser(generation) for _ in range(generation.request.choices)]
        self._aligners: dict[int, Aligner] = defaultdict(Aligner)
        self._calls = [0] * generation.request.choices

    def opening(self) -> bytes:
        choices = range(self._generation.request.choices)
        return b"".join(
            self._chunk(_choice(index, {"role": "assistant", "content": ""})) for index in choices
        )

    def keep_alive(self) -> bytes:
        # Proxies are content with a comment, but LangChain counts only chunks.
        return PING + self._chunk(_choice(0, {}))

    def streamed_choices(self, delta: Delta) -> list[dict[str, Any]]:
        choices = [
            _choice(delta.choice, self._streamed_part(delta.choice, part)) for part in self._parts(delta)
        ]
        if (logprobs := self._logprobs(delta)) and logprobs["content"]:
            choices = choices or [_choice(delta.choice, {})]
            choices[0]["logprobs"] = logprobs
        return [*choices, _choice(delta.choice, {}, self._finish(delta))] if delta.finish else choices

    def whole_choice(self, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": "", "refusal": None}
        for kind, text in self._parts(delta):
            if kind == "call":
                message.setdefault("tool_calls", []).append(self._new_call(delta.choice, text))
            elif kind == "arguments":
                message["tool_calls"][-1]["function"]["arguments"] += text
            else:
                message[_FIELDS[kind]] = message.get(_FIELDS[kind], "") + text
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        logprobs = self._logprobs(delta)
        return {
            "index": delta.choice,
            "message": message,
            "logprobs": logprobs,
            "finish_reason": self._finish(delta),
        }

    def _parts(self, delta: Delta) -> list[Part]:
        return self._parsers[delta.choice].feed(delta.text, last=delta.finish is not None)

    def _streamed_part(self, choice: int, part: Part) -> dict[str, Any]:
        if part.kind in _FIELDS:
            return {_FIELDS[part.kind]: part.text}
        call = (
            self._new_call(choice, part.text)
            if part.kind == "call"
            else {"function": {"arguments": part.text}}
        )
        return {"tool_calls": [{"index": self._calls[choice] - 1, **call}]}

    def _new_call(self, choice: int, name: str) -> dict[str, Any]:
        call_id = self._dialogue.call_id(self._generation.request.id, choice, self._calls[choice])
        self._calls[choice] += 1
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}

    def _logprobs(self, delta: Delta) -> dict[str, Any] | None:
        if self._generation.request.logprobs is None:
            return None
        return chat_shape(
            [placed for placed in self._aligners[delta.choice].release(delta) if not placed[0].silent]
        )

    def _finish(self, delta: Delta) -> str | None:
        return "tool_calls" if delta.finish == "stop" and self._calls[delta.choice] else delta.finish


_FIELDS = {"content": "content", "reasoning": "reasoning_content"}


def _choice(index: int, delta: dict[str, Any], finish: str | None = None) -> dict[str, Any]:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish}


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatRequest, pool: ThePool, settings: TheSettings) -> Response:
    """Answers a conversation. With `stream`, the reply is server-sent events that end in `[DONE]`."""
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs: true", "top_logprobs")
    dialogue = Dialogue(
        pool.describe(body.model or None),
        [message.turn() for message in body.messages],
        body.tool_use(),
        body.constraint(),
        template_variables(body.chat_template_kwargs, body.reasoning_effort),
    )
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    logprobs = body.top_logprobs if body.logprobs else None
    request = dialogue.request(body, "chatcmpl-", max_tokens, n=body.n, logprobs=logprobs)
    ping = settings.ping_interval if body.stream else None
    return reply(request, lambda generation: _Encoder(generation, body.stream_options, dialogue), ping)
