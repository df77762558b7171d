"""`POST /v1/embeddings`."""

import base64
import secrets
import struct
from typing import Any, ClassVar, Literal, Self

from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict, Field, field_validator

from petalgate.api.request_schema import RequestSchema
from petalgate.api.sampling_options import Texts
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.generation import Generation
from petalgate.pool.request import Delta, GenerationRequest
from petalgate.server.http.body import JsonRoute
from petalgate.server.http.encoding import json_response
from petalgate.server.http.streaming import GenerationResponse, collect_choices

router = APIRouter(route_class=JsonRoute)


class EmbeddingRequest(RequestSchema):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["a river", "a stream"]}]})
    refused: ClassVar[dict[str, tuple[object, ...]]] = {"dimensions": ()}

    model: str | None = None
    """Default: the only embedding model, or else the only chat model."""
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


class Embedding(BaseModel):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str = Field(
        description="Numbers, or their little-endian float32 bytes in base64."
    )


class PromptUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int

    @classmethod
    def of(cls, generation: Generation) -> Self:
        return cls(prompt_tokens=generation.prompt_tokens, total_tokens=generation.prompt_tokens)


class EmbeddingResponse(BaseModel):
    object: Literal["list"] = "list"
    model: str
    data: list[Embedding]
    usage: PromptUsage


@router.post("/v1/embeddings", response_model=EmbeddingResponse)
async def create_embeddings(body: EmbeddingRequest) -> Response:
    """An embedding model's own vectors. From a chat model, the mean of the final hidden states at unit length."""
    texts = (body.input,) if isinstance(body.input, str) else tuple(body.input)
    if not texts or not all(texts):
        raise InvalidRequestError("input takes one or more texts, none of them empty", "input")

    # Plain dicts, since validating every number would cost more than sending it.
    def encode(delta: Delta) -> dict[str, object]:
        vector: object = list(delta.embedding)
        if body.encoding_format == "base64":
            vector = base64.b64encode(struct.pack(f"<{len(delta.embedding)}f", *delta.embedding)).decode()
        return {"object": "embedding", "index": delta.choice, "embedding": vector}

    async def respond(generation: Generation) -> Response:
        data = [encode(delta) for delta in await collect_choices(generation)]
        usage = PromptUsage.of(generation).model_dump()
        return json_response({"object": "list", "model": generation.model, "data": data, "usage": usage})

    request_id = f"embd-{secrets.token_hex(12)}"
    request = GenerationRequest(request_id, body.model or None, texts, max_tokens=0, embed_prompt=True)
    return GenerationResponse(request, respond)
