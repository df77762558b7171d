"""`POST /tokenize` and `POST /detokenize`."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from petalgate.api.openai.messages import FunctionTool, Message
from petalgate.api.prompts import tokenize_prompt
from petalgate.api.request_schema import MAX_TOOLS, RequestSchema
from petalgate.api.sampling_options import TokenIds
from petalgate.chat.conversation import Conversation, ToolConfig
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.model_kinds import ANY_KIND, CHAT
from petalgate.pool.request import Prompt
from petalgate.server.http.body import JsonRoute
from petalgate.server.http.dependencies import PoolDep, tokenizer_lock
from petalgate.server.http.encoding import json_response

router = APIRouter(route_class=JsonRoute)


class TokenizeRequest(RequestSchema):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Hello, world"}]})

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    """Whether `prompt` gets those that the tokenizer adds, such as BOS."""
    messages: list[Message] | None = Field(default=None, min_length=1, fail_fast=True)
    tools: list[FunctionTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True


class DetokenizeRequest(RequestSchema):
    model_config = ConfigDict(json_schema_extra={"examples": [{"tokens": [72, 105]}]})

    model: str | None = None
    tokens: TokenIds


class TokenizeResponse(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]


class DetokenizeResponse(BaseModel):
    prompt: str


@router.post("/tokenize", response_model=TokenizeResponse)
async def tokenize(body: TokenizeRequest, pool: PoolDep, http: Request) -> Response:
    """The ids that a completion of `prompt`, or a chat of `messages`, would start from."""
    state = pool.model_state(body.model or None, CHAT if body.messages else ANY_KIND)
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("give either prompt or messages", "prompt")
    prompt: Prompt = body.prompt or ""
    if body.messages:
        turns = [message.turn() for message in body.messages]
        tools = ToolConfig([tool.function.tool() for tool in body.tools])
        variables = body.chat_template_kwargs | (
            {} if body.add_generation_prompt else {"add_generation_prompt": False}
        )
        prompt = Conversation(state, turns, tools, None, variables, body.continue_final_message).chat()
    tokens = await tokenize_prompt(http, state.model, prompt, bare=not body.add_special_tokens)
    return json_response(
        {"count": len(tokens), "max_model_len": pool.context_length(state.model), "tokens": tokens}
    )


@router.post("/detokenize", response_model=DetokenizeResponse)
async def detokenize(body: DetokenizeRequest, pool: PoolDep, http: Request) -> Response:
    async with tokenizer_lock(http):
        text = await pool.detokenize(pool.model_state(body.model or None, ANY_KIND).model, body.tokens)
    return json_response({"prompt": text})
