"""`GET /v1/models`."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from petalgate.server.http.dependencies import PoolDep

router = APIRouter()


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "petalgate"
    max_model_len: int


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


@router.get("/v1/models")
async def list_models(pool: PoolDep) -> ModelList:
    """`max_model_len` is the context length: the most tokens of prompt and reply together."""
    return ModelList(data=[await retrieve_model(model, pool) for model in pool.dispatcher.models()])


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, pool: PoolDep) -> Model:
    return Model(id=pool.dispatcher.resolve(model), max_model_len=pool.context_length(model))
