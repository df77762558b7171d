"""`GET /v1/models`."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from petalgate.cluster.models.admission import is_offered
from petalgate.cluster.models.controller import ModelController
from petalgate.pool.errors import UnknownModelError
from petalgate.pool.pool import WorkerPool
from petalgate.server.http.dependencies import OptionalControllerDep, PoolDep
from petalgate_common.cluster.model_messages import ModelKind

router = APIRouter()


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "petalgate"
    max_model_len: int
    kind: ModelKind = "chat"
    # The model's id, where `id` is a short name.
    root: str = ""


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


@router.get("/v1/models")
async def list_models(pool: PoolDep, controller: OptionalControllerDep = None) -> ModelList:
    """`max_model_len` is the context length: the most tokens of prompt and reply together."""
    return ModelList(data=list(_models(pool, controller).values()))


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, pool: PoolDep, controller: OptionalControllerDep = None) -> Model:
    if found := _models(pool, controller).get(model):
        return found
    raise UnknownModelError(f"{pool.dispatcher.resolve(model)} is not loaded", "model")


def _models(pool: WorkerPool, controller: ModelController | None) -> dict[str, Model]:
    """An idle model is listed, since a request loads it. The short names come last."""
    kinds = pool.model_kinds()
    aliases: dict[str, str] = {}
    entries = controller.entries if controller else {}
    for entry in entries.values():
        if is_offered(entry) and entry.kind and (entry.step != "loaded" or entry.model in kinds):
            kinds[entry.model] = entry.kind
            aliases |= dict.fromkeys(entry.aliases, entry.model)
        elif entry.step not in ("loaded", "unloaded"):
            kinds.pop(entry.model, None)

    def describe(name: str, root: str) -> Model:
        entry = entries.get(root)
        length = pool.context_length(root) or (
            entry.context_length if entry and entry.step != "loaded" else 0
        )
        return Model(id=name, root=root, kind=kinds[root], max_model_len=length)

    return {name: describe(name, root) for name, root in ({m: m for m in sorted(kinds)} | aliases).items()}
