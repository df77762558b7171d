"""`POST /v1/chat/completions`."""

from typing import Annotated, Any, ClassVar, Literal

import orjson
from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field

from petalgate.api.body import JsonRoute
from petalgate.api.chunks import ChoicesEncoder
from petalgate.api.encoding import PING
from petalgate.api.options import GenerationOptions, Shape, TokenCount
from petalgate.api.reply import Reply
from petalgate.pool.request import Chat, Delta

router = APIRouter(route_class=JsonRoute)


class TextPart(Shape):
    type: Literal["text"]
    """Images, audio and files are refused."""
    text: str


class Message(Shape):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] = ""
    name: str | None = None

    def for_template(self) -> dict[str, Any]:
        content = (
            self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        )
        message = {"role": "system" if self.role == "developer" else self.role, "content": content}
        return {**message, "name": self.name} if self.name else message


class ChatRequest(GenerationOptions):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello!"}]}]}
    )
    refused: ClassVar[dict[str, tuple[object, ...]]] = {
        **GenerationOptions.refused,
        "logprobs": (False,),
        "top_logprobs": (0,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "audio": (),
        "modalities": (["text"],),
        "web_search_options": (),
    }

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: TokenCount | None = None
    """Default: up to the end of the window."""
    max_tokens: TokenCount | None = None
    """The older name of `max_completion_tokens`."""


class _Encoder(ChoicesEncoder):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> bytes:
        choices = range(self._generation.request.choices)
        return b"".join(
            self._chunk(_choice(index, {"role": "assistant", "content": ""})) for index in choices
        )

    def keep_alive(self) -> bytes:
        # Proxies are content with a comment, but LangChain counts only chunks.
        return PING + self._chunk(_choice(0, {}))

    def streamed_choices(self, delta: Delta) -> list[dict[str, Any]]:
        choices = [_choice(delta.choice, {"content": delta.text})] if delta.text else []
        return [*choices, _choice(delta.choice, {}, delta.finish)] if delta.finish else choices

    def whole_choice(self, delta: Delta) -> dict[str, Any]:
        message = {"role": "assistant", "content": delta.text, "refusal": None}
        return {"index": delta.choice, "message": message, "logprobs": None, "finish_reason": delta.finish}


def _choice(index: int, delta: dict[str, Any], finish: str | None = None) -> dict[str, Any]:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish}


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatRequest) -> Response:
    """Answers a conversation. With `stream`, the reply is server-sent events that end in `[DONE]`."""
    chat = Chat(orjson.dumps([message.for_template() for message in body.messages]).decode())
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    request = body.request("chatcmpl-", (chat,), max_tokens)
    return Reply(request, lambda generation: _Encoder(generation, body.stream_options), stream=body.stream)
