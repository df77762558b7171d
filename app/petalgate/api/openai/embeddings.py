"""`POST /v1/embeddings`."""

import base64
import secrets
import struct
from typing import Any, ClassVar, Literal

from fastapi import APIRouter, Response
from pydantic import field_validator

from petalgate.api.body import JsonRoute
from petalgate.api.encoding import json_response
from petalgate.api.options import Shape, Texts
from petalgate.api.reply import Reply, collect
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.generation import Generation
from petalgate.pool.request import Delta, Request

router = APIRouter(route_class=JsonRoute)


class EmbeddingRequest(Shape):
    refused: ClassVar[dict[str, tuple[object, ...]]] = {"dimensions": ()}

    model: str | None = None
    input: str | Texts
    encoding_format: Literal["float", "base64"] = "float"

    @field_validator("input", mode="before")
    @classmethod
    def _refuse_token_ids(cls, value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], int | list):
            raise ValueError(
                "send text, since clients' token ids are of another tokenizer; "
                "in LangChain, set check_embedding_ctx_length=False"
            )
        return value


@router.post("/v1/embeddings")
async def create_embeddings(body: EmbeddingRequest) -> Response:
    """The mean of each text's final hidden states, at unit length."""
    texts = (body.input,) if isinstance(body.input, str) else tuple(body.input)
    if not texts or not all(texts):
        raise InvalidRequestError("input takes one or more texts, none of them empty", "input")

    def encoded(delta: Delta) -> object:
        if body.encoding_format == "float":
            return list(delta.embedding)
        return base64.b64encode(struct.pack(f"<{len(delta.embedding)}f", *delta.embedding)).decode()

    async def respond(generation: Generation) -> Response:
        data = [
            {"object": "embedding", "index": d.choice, "embedding": encoded(d)}
            for d in await collect(generation)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), generation.prompt_tokens)
        return json_response({"object": "list", "model": generation.model, "data": data, "usage": usage})

    request = Request(
        f"embd-{secrets.token_hex(12)}", body.model or None, texts, max_tokens=0, embed_prompt=True
    )
    return Reply(request, respond)
