"""The replies of chat completions and of completions, for the OpenAPI document."""

from typing import Literal

from petalgate.api.reply_schema import ReplySchema


class PromptTokensDetails(ReplySchema):
    cached_tokens: int


class CompletionUsage(ReplySchema):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class _Envelope(ReplySchema):
    id: str
    created: int
    model: str
    usage: CompletionUsage


class ReplyFunction(ReplySchema):
    name: str
    arguments: str
    """JSON text."""


class ReplyToolCall(ReplySchema):
    id: str
    type: Literal["function"]
    function: ReplyFunction


class ReplyMessage(ReplySchema):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: str = ""
    tool_calls: list[ReplyToolCall] = []


class TopLogprob(ReplySchema):
    token: str
    logprob: float | None
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(ReplySchema):
    content: list[TokenLogprob]
    refusal: None


class ChatChoice(ReplySchema):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"]


class ChatCompletion(_Envelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class CompletionLogprobs(ReplySchema):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None] | None]
    text_offset: list[int]


class CompletionChoice(ReplySchema):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"]


class Completion(_Envelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
