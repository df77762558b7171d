"""`POST /v1/chat/completions`."""

from functools import partial
from typing import Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field

from petalgate.api.openai.choices import ChoicesEncoder
from petalgate.api.openai.logprobs import chat_logprobs
from petalgate.api.openai.messages import (
    CalledFunction,
    FunctionTool,
    Message,
    ToolMode,
)
from petalgate.api.openai.reply_schemas import ChatCompletion
from petalgate.api.openai.structured_outputs import ChoicesOptions
from petalgate.api.prompts import compile_conversation
from petalgate.api.reasoning import template_variables
from petalgate.api.reply_schema import documented
from petalgate.api.request_schema import MAX_TOOLS, RequestSchema
from petalgate.api.sampling_options import StreamOptions, TokenCount
from petalgate.chat.conversation import Conversation, ToolConfig
from petalgate.chat.parsing.text_stream import OutputPart
from petalgate.json_values import Json
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.generation import Generation
from petalgate.pool.request import Delta
from petalgate.server.http.body import JsonRoute
from petalgate.server.http.dependencies import PoolDep, SettingsDep
from petalgate.server.http.encoding import SSE_PING
from petalgate.server.http.streaming import encoded_response
from petalgate_common.rpc.limits import MAX_TOP_LOGPROBS
from petalgate_proto.v1 import worker_pb2 as pb

router = APIRouter(route_class=JsonRoute)

_EXAMPLE: Json = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
_MESSAGE_FIELDS = {"content": "content", "reasoning": "reasoning_content"}


class NamedToolChoice(RequestSchema):
    type: Literal["function"] = "function"
    function: CalledFunction


class AllowedFunctions(RequestSchema):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedToolChoice] = Field(max_length=MAX_TOOLS, fail_fast=True)


class AllowedToolChoice(RequestSchema):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedFunctions


class ChatRequest(ChoicesOptions):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})
    refused: ClassVar[dict[str, tuple[object, ...]]] = {
        **ChoicesOptions.refused,
        "functions": ([],),
        "function_call": ("none", "auto"),
        "audio": (),
        "modalities": (["text"],),
        "web_search_options": (),
        "echo": (False,),
        "best_of": (1,),
        "chat_template": (),
    }

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: TokenCount | None = None
    """Default: as many as the context length allows."""
    max_tokens: TokenCount | None = None
    """The older name of `max_completion_tokens`."""
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[FunctionTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolMode | NamedToolChoice | AllowedToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    """Reaches the template, also as `enable_thinking`, which is false for "none"."""
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    """The reply goes on from the last message, which is the assistant's."""
    add_generation_prompt: bool = True

    def tool_config(self) -> ToolConfig:
        tools = [tool.function.tool() for tool in self.tools]
        if isinstance(self.tool_choice, str):
            return ToolConfig(tools, self.tool_choice, parallel=self.parallel_tool_calls)
        if isinstance(self.tool_choice, NamedToolChoice):
            return ToolConfig(tools, named=self.tool_choice.function.name)
        allowed = self.tool_choice.allowed_tools
        names = {tool.function.name for tool in allowed.tools}
        return ToolConfig(tools, allowed.mode, parallel=self.parallel_tool_calls, allowed=names)

    def conversation(self, model: pb.WorkerState) -> Conversation:
        variables = template_variables(self.chat_template_kwargs, self.reasoning_effort)
        variables = variables if self.add_generation_prompt else {**variables, "add_generation_prompt": False}
        turns = [message.turn() for message in self.messages]
        return Conversation(
            model, turns, self.tool_config(), self.constraint(), variables, self.continue_final_message
        )


class _ChatEncoder(ChoicesEncoder):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, generation: Generation, options: StreamOptions, conversation: Conversation) -> None:
        super().__init__(generation, options)
        self._conversation = conversation
        self._parsers = [conversation.parser(generation) for _ in range(generation.request.choices)]
        self._calls = [0] * generation.request.choices

    def opening(self) -> bytes:
        delta = {"role": "assistant", "content": ""}
        return b"".join(self._chunk(_choice(index, delta)) for index in range(len(self._parsers)))

    def keep_alive(self) -> bytes:
        # An SSE comment satisfies proxies, but only a chunk resets LangChain's timeout.
        return SSE_PING + self._chunk(_choice(0, {}))

    def streamed_choices(self, delta: Delta) -> list[Json]:
        index = delta.choice
        choices = [_choice(index, self._streamed_part(index, part)) for part in self._parts(delta)]
        if (logprobs := self._logprobs(delta)) and logprobs["content"]:
            choices = choices or [_choice(index, {})]
            choices[0]["logprobs"] = logprobs
        return [*choices, _choice(index, {}, self._finish(delta))] if delta.finish else choices

    def whole_choice(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": "", "refusal": None}
        for kind, text in self._parts(delta):
            if kind == "call":
                message.setdefault("tool_calls", []).append(self._new_call(delta.choice, text))
            elif kind == "arguments":
                message["tool_calls"][-1]["function"]["arguments"] += text
            else:
                message[_MESSAGE_FIELDS[kind]] = message.get(_MESSAGE_FIELDS[kind], "") + text
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        logprobs, finish = self._logprobs(delta), self._finish(delta)
        return {"index": delta.choice, "message": message, "logprobs": logprobs, "finish_reason": finish}

    def _parts(self, delta: Delta) -> list[OutputPart]:
        return self._parsers[delta.choice].feed(delta.text, last=delta.finish is not None)

    def _streamed_part(self, choice: int, part: OutputPart) -> Json:
        if part.kind in _MESSAGE_FIELDS:
            return {_MESSAGE_FIELDS[part.kind]: part.text}
        is_new = part.kind == "call"
        call = self._new_call(choice, part.text) if is_new else {"function": {"arguments": part.text}}
        return {"tool_calls": [{"index": self._calls[choice] - 1, **call}]}

    def _new_call(self, choice: int, name: str) -> Json:
        index = self._calls[choice]
        written = self._parsers[choice].written_ids[index]
        call_id = self._conversation.call_id(self._generation.request.id, choice, index, written)
        self._calls[choice] += 1
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}

    def _logprobs(self, delta: Delta) -> Json | None:
        if self._generation.request.logprobs is None:
            return None
        tokens = self._aligners[delta.choice].release(delta)
        return chat_logprobs([(score, offset) for score, offset in tokens if not score.silent])

    def _finish(self, delta: Delta) -> str | None:
        return "tool_calls" if delta.finish == "stop" and self._calls[delta.choice] else delta.finish


def _choice(index: int, delta: Json, finish: str | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish}


@router.post("/v1/chat/completions", responses=documented(ChatCompletion, "`chat.completion.chunk` objects."))
async def create_chat_completion(
    body: ChatRequest,
    pool: PoolDep,
    settings: SettingsDep,
    http: Request = None,  # type: ignore[assignment]
) -> Response:
    """Answers a conversation. With `stream`, the reply is server-sent events that end in `[DONE]`."""
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs: true", "top_logprobs")
    build = partial(body.conversation, pool.model_state(body.model or None))
    conversation, constraint = await compile_conversation(http, build)
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    top = body.top_logprobs if body.logprobs else None
    prompts = (conversation.chat(),)
    request = body.request("chatcmpl-", prompts, max_tokens, n=body.n, constraint=constraint, logprobs=top)
    encoder = partial(_ChatEncoder, options=body.stream_options, conversation=conversation)
    return encoded_response(request, encoder, settings.ping_interval if body.stream else None)
