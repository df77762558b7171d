"""`POST /tokenize` and `POST /detokenize`."""

from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from petalgate.api.body import JsonRoute
from petalgate.api.dialogue.conversation import Dialogue, ToolUse
from petalgate.api.dialogue.shapes import MAX_TOOLS, FunctionTool, Message
from petalgate.api.encoding import json_response
from petalgate.api.options import Shape, TokenIds
from petalgate.api.state import ThePool, tokenizer_turn
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.request import Prompt

router = APIRouter(route_class=JsonRoute)

# Clients count texts that are too long in order to cut them, but the tokenizer's memory needs a bound.
_WINDOWS = 16


class TokenizeRequest(Shape):
    refused: ClassVar[dict[str, tuple[object, ...]]] = {"add_generation_prompt": (True,)}

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    """Whether `prompt` gets those that the tokenizer adds, such as BOS."""
    messages: list[Message] | None = Field(default=None, min_length=1, fail_fast=True)
    tools: list[FunctionTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    chat_template_kwargs: dict[str, Any] = {}


class DetokenizeRequest(Shape):
    model: str | None = None
    tokens: TokenIds


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, pool: ThePool, http: Request) -> Response:
    """The ids that a completion of `prompt`, or a chat of `messages`, would start from."""
    state = pool.describe(body.model or None)
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("give either prompt or messages", "prompt")
    prompt: Prompt = body.prompt or ""
    if body.messages:
        turns, use = [m.turn() for m in body.messages], ToolUse([tool.function.tool() for tool in body.tools])
        prompt = Dialogue(state, turns, use, variables=body.chat_template_kwargs).chat()
    async with tokenizer_turn(http):
        (result,) = await pool.tokenize(
            state.model, (prompt,), _WINDOWS * pool.window(state.model), bare=not body.add_special_tokens
        )
    tokens = list(result.token_ids)
    return json_response({"count": len(tokens), "max_model_len": pool.window(state.model), "tokens": tokens})


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, pool: ThePool, http: Request) -> Response:
    async with tokenizer_turn(http):
        text = await pool.detokenize(pool.describe(body.model or None).model, body.tokens)
    return json_response({"prompt": text})
