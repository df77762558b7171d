"""`POST /v1/rerank`, in the shape that vLLM and llama.cpp share."""

import secrets
from typing import ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from petalgate.api.openai.embeddings import PromptUsage
from petalgate.api.request_schema import RequestSchema
from petalgate.api.sampling_options import Texts
from petalgate.json_values import Json
from petalgate.pool.generation import Generation
from petalgate.pool.request import GenerationRequest, TextPair
from petalgate.server.http.body import JsonRoute
from petalgate.server.http.encoding import json_response
from petalgate.server.http.errors import TooLargeError
from petalgate.server.http.streaming import GenerationResponse, collect_choices

router = APIRouter(route_class=JsonRoute)

_EXAMPLE: Json = {
    "query": "Which river flows through Paris?",
    "documents": ["Berlin lies on the Spree.", "The Seine runs through Paris."],
}


class RerankRequest(RequestSchema):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})
    # Those of vLLM, Cohere and Jina.
    refused: ClassVar[dict[str, tuple[object, ...]]] = {
        "truncate_prompt_tokens": (-1,),
        "truncation_side": (),
        "max_tokens_per_query": (0,),
        "max_tokens_per_doc": (0,),
        "max_chunks_per_doc": (1,),
        "use_activation": (True,),
        "instruction": ("",),
        "rank_fields": (),
    }

    model: str | None = None
    """Default: the only reranking model."""
    query: str = Field(min_length=1)
    documents: Texts = Field(min_length=1)
    top_n: int = Field(default=0, ge=0)
    """How many of the best documents to return. 0 returns all."""
    return_documents: bool = True
    """Whether each result has its document's text."""


class RerankDocument(BaseModel):
    text: str


class RerankResult(BaseModel):
    index: int = Field(description="The document's position in the request.")
    relevance_score: float = Field(description="The model's own score, which need not lie between 0 and 1.")
    document: RerankDocument | None = None


class RerankResponse(BaseModel):
    id: str
    object: Literal["list"] = "list"
    model: str
    results: list[RerankResult]
    usage: PromptUsage


@router.post("/v1/rerank", response_model=RerankResponse)
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/rerank", include_in_schema=False)
async def rerank(body: RerankRequest, http: Request) -> Response:
    """Scores each document against the query with a cross-encoder, and lists the best first."""
    most = http.app.state.settings.max_body
    if len(body.query.encode()) * len(body.documents) > most:
        message = f"the query is read with each document, which comes to more than {most} bytes (--max-body)"
        raise TooLargeError(message, "query")

    async def respond(generation: Generation) -> Response:
        scores = [delta.embedding[0] for delta in await collect_choices(generation)]
        results = [
            RerankResult(index=i, relevance_score=scores[i], document=RerankDocument(text=body.documents[i]))
            for i in sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: body.top_n or None]
        ]
        reply = RerankResponse(
            id=request.id, model=generation.model, results=results, usage=PromptUsage.of(generation)
        )
        left_out = None if body.return_documents else {"results": {"__all__": {"document"}}}
        return json_response(reply.model_dump(exclude=left_out))

    pairs = tuple(TextPair(body.query, document) for document in body.documents)
    request_id = f"rerank-{secrets.token_hex(12)}"
    request = GenerationRequest(request_id, body.model or None, pairs, max_tokens=0, embed_prompt=True)
    return GenerationResponse(request, respond)
