"""The replies of the Messages API, for the OpenAPI document."""

from typing import Any, Literal

from petalgate.api.reply_schema import ReplySchema


class ReplyTextBlock(ReplySchema):
    type: Literal["text"]
    text: str
    citations: None


class ReplyThinkingBlock(ReplySchema):
    type: Literal["thinking"]
    thinking: str
    signature: str


class DirectCaller(ReplySchema):
    type: Literal["direct"]


class ReplyToolUseBlock(ReplySchema):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]
    caller: DirectCaller


class CacheCreation(ReplySchema):
    ephemeral_5m_input_tokens: int
    ephemeral_1h_input_tokens: int


class ThinkingTokens(ReplySchema):
    thinking_tokens: int


class MessageUsage(ReplySchema):
    input_tokens: int
    """Those of the prompt that were not read from the cache."""
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    cache_creation: CacheCreation
    output_tokens: int
    output_tokens_details: ThinkingTokens
    server_tool_use: None
    service_tier: Literal["standard"]
    speed: Literal["standard"]
    inference_geo: None


class MessageReply(ReplySchema):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ReplyTextBlock | ReplyThinkingBlock | ReplyToolUseBlock]
    stop_reason: Literal[
        "end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"
    ]
    stop_sequence: str | None
    stop_details: None
    container: None
    diagnostics: None
    usage: MessageUsage


class InputTokenCount(ReplySchema):
    input_tokens: int
