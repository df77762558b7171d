"""The replies of the Responses API, for the OpenAPI document."""

from typing import Any, Literal

from petalgate.api.reply_schema import ReplySchema


class _OutputItem(ReplySchema):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class OutputText(ReplySchema):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[Any]


class OutputMessage(_OutputItem):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningText(ReplySchema):
    type: Literal["reasoning_text"]
    text: str


class OutputReasoning(_OutputItem):
    type: Literal["reasoning"]
    content: list[ReasoningText]
    summary: list[Any]
    encrypted_content: str = ""


class _OutputCall(_OutputItem):
    call_id: str
    name: str
    namespace: str = ""


class OutputFunctionCall(_OutputCall):
    type: Literal["function_call"]
    arguments: str
    """JSON text."""


class OutputCustomCall(_OutputCall):
    type: Literal["custom_tool_call"]
    input: str


class InputTokensDetails(ReplySchema):
    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(ReplySchema):
    reasoning_tokens: int


class ResponseUsage(ReplySchema):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseFailure(ReplySchema):
    code: Literal["server_error"]
    message: str


class IncompleteDetails(ReplySchema):
    reason: Literal["max_output_tokens"]


class ResponseObject(ReplySchema):
    """The fields from `instructions` on repeat the request's."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "queued", "in_progress", "incomplete", "failed", "cancelled"]
    error: ResponseFailure | None
    incomplete_details: IncompleteDetails | None
    output: list[OutputMessage | OutputReasoning | OutputFunctionCall | OutputCustomCall]
    usage: ResponseUsage | None
    instructions: str | None
    previous_response_id: str | None
    store: bool
    background: bool
    metadata: dict[str, Any]
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    reasoning: dict[str, Any]
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    text: dict[str, Any]
    truncation: Literal["disabled"]


class ResponseToken(ReplySchema):
    token: str
    expires_at: int
    """Unix time."""


class DeletedResponse(ReplySchema):
    id: str
    object: Literal["response"]
    deleted: Literal[True]
