"""`POST /v1/messages` and `POST /v1/messages/count_tokens`."""

from functools import partial

from fastapi import APIRouter, Request, Response

from petalgate.api.anthropic.encoder import MessageEncoder
from petalgate.api.anthropic.reply_schemas import InputTokenCount, MessageReply
from petalgate.api.anthropic.schemas import MessagesRequest
from petalgate.api.prompts import compile_conversation, tokenize_prompt
from petalgate.api.reply_schema import documented
from petalgate.server.http.body import JsonRoute
from petalgate.server.http.dependencies import PoolDep, SettingsDep
from petalgate.server.http.encoding import json_response
from petalgate.server.http.errors import MESSAGES_ERROR_RESPONSES, MESSAGES_PATH
from petalgate.server.http.streaming import encoded_response

router = APIRouter(route_class=JsonRoute, responses=MESSAGES_ERROR_RESPONSES)


@router.post(MESSAGES_PATH, responses=documented(MessageReply, "from `message_start` to `message_stop`."))
async def create_message(
    body: MessagesRequest, pool: PoolDep, settings: SettingsDep, http: Request
) -> Response:
    """Answers a conversation as Anthropic's API does. With `stream`, the reply is server-sent events."""
    build = partial(body.conversation, pool.model_state(body.model or None))
    conversation, constraint = await compile_conversation(http, build)
    request = body.request("msg_", (conversation.chat(),), body.max_tokens, constraint=constraint)
    encoder = partial(
        MessageEncoder, conversation=conversation, omit_thinking=body.thinking.display == "omitted"
    )
    return encoded_response(request, encoder, settings.ping_interval if body.stream else None)


@router.post(f"{MESSAGES_PATH}/count_tokens", responses=documented(InputTokenCount))
async def count_tokens(body: MessagesRequest, pool: PoolDep, http: Request) -> Response:
    """The length of the prompt that the same request would start from."""
    # An output format adds nothing to the prompt.
    config = body.output_config.model_copy(update={"format": None})
    plain = body.model_copy(update={"output_config": config, "output_format": None})
    state = pool.model_state(body.model or None)
    token_ids = await tokenize_prompt(http, state.model, plain.conversation(state).chat())
    return json_response({"input_tokens": len(token_ids)})
