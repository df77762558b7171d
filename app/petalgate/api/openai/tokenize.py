"""`POST /tokenize` and `POST /detokenize`."""

from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from petalgate.api.openai.messages import MAX_TOOLS, FunctionTool, Message
from petalgate.api.openai.request_schema import RequestSchema
from petalgate.api.openai.sampling_options import TokenIds
from petalgate.chat.conversation import Conversation, ToolConfig
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.request import Prompt
from petalgate.server.http.body import JsonRoute
from petalgate.server.http.dependencies import PoolDep, tokenizer_lock
from petalgate.server.http.encoding import json_response

router = APIRouter(route_class=JsonRoute)

# Clients count the tokens of overlong texts in order to cut them, but the tokenizer's memory needs a bound.
_MAX_CONTEXT_LENGTHS = 16


class TokenizeRequest(RequestSchema):
    refused: ClassVar[dict[str, tuple[object, ...]]] = {"add_generation_prompt": (True,)}

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    """Whether `prompt` gets those that the tokenizer adds, such as BOS."""
    messages: list[Message] | None = Field(default=None, min_length=1, fail_fast=True)
    tools: list[FunctionTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    chat_template_kwargs: dict[str, Any] = {}


class DetokenizeRequest(RequestSchema):
    model: str | None = None
    tokens: TokenIds


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, pool: PoolDep, http: Request) -> Response:
    """The ids that a completion of `prompt`, or a chat of `messages`, would start from."""
    state = pool.model_state(body.model or None)
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("give either prompt or messages", "prompt")
    prompt: Prompt = body.prompt or ""
    if body.messages:
        turns = [message.turn() for message in body.messages]
        tools = ToolConfig([tool.function.tool() for tool in body.tools])
        prompt = Conversation(state, turns, tools, variables=body.chat_template_kwargs).chat()
    context_length = pool.context_length(state.model)
    limit = _MAX_CONTEXT_LENGTHS * context_length
    async with tokenizer_lock(http):
        (result,) = await pool.tokenize(state.model, (prompt,), limit, bare=not body.add_special_tokens)
    tokens = list(result.token_ids)
    return json_response({"count": len(tokens), "max_model_len": context_length, "tokens": tokens})


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, pool: PoolDep, http: Request) -> Response:
    async with tokenizer_lock(http):
        text = await pool.detokenize(pool.model_state(body.model or None).model, body.tokens)
    return json_response({"prompt": text})
