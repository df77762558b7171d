"""`/admin/models`: list, pull, load, unload and remove models while the cluster serves."""

from typing import Literal

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field

from petalgate.api.admin.model_views import ManagedModel, ManagedModels, describe_model, describe_models
from petalgate.cluster.models.controller import ModelController
from petalgate.cluster.models.errors import ModelChangeFailedError
from petalgate.pool.pool import WorkerPool
from petalgate.server.http.body import JsonRoute
from petalgate.server.http.dependencies import ControllerDep, PoolDep
from petalgate_common.cluster.model_messages import ModelName, ModelOptions

router = APIRouter(route_class=JsonRoute)


class ModelRequest(ModelOptions):
    model_config = ConfigDict(
        extra="forbid",
        json_schema_extra={
            "examples": [{"model": "sentence-transformers/all-MiniLM-L6-v2", "alias": "embed"}]
        },
    )

    model: ModelName
    action: Literal["load", "pull"] = "load"
    # A short name for clients.
    alias: str | None = Field(default=None, pattern=r"^\w[\w.:/-]*$", max_length=100)
    # Seconds without a request after which it is unloaded until the next; 0 for never.
    idle_timeout: float | None = Field(default=None, ge=0, allow_inf_nan=False)


@router.get("/admin/models")
async def list_managed_models(controller: ControllerDep, pool: PoolDep) -> ManagedModels:
    """Each model's state, and its blocks, memory and disk use on each machine."""
    return describe_models(controller, pool)


@router.post("/admin/models")
async def load_model(
    body: ModelRequest, response: Response, controller: ControllerDep, pool: PoolDep, wait: bool = True
) -> ManagedModel:
    """Loads or pulls a model, and answers when that is done. Without `wait` it answers 202 at once."""
    given = body.model_dump(include=set(ModelOptions.model_fields), exclude_none=True)
    options = ModelOptions.model_validate(given) if given else None
    await controller.settled()
    if (entry := controller.find(body.model)) and (entry.step, entry.after_stop) == ("stopping", "idle"):
        # The caller cannot know when a model becomes idle.
        await controller.at_rest(entry.model)
    if body.action == "pull":
        model = controller.pull(body.model, options, body.alias)
    else:
        model = controller.load(body.model, options, body.alias, body.idle_timeout)
    view = await _outcome(model, controller, pool, response, wait)
    if wait and body.action == "load" and view.state not in ("ready", "incomplete", "loading"):
        raise ModelChangeFailedError(f"the load of {model} was cancelled")
    return view


@router.delete("/admin/models/{id:path}")
async def unload_model(
    id: str,
    response: Response,
    controller: ControllerDep,
    pool: PoolDep,
    files: bool = False,
    wait: bool = True,
) -> ManagedModel:
    """Unloads a model once its requests have ended. With `files`, it removes what was fetched for an unloaded one."""
    await controller.settled()
    model = controller.remove(id) if files else controller.unload(id)
    return await _outcome(model, controller, pool, response, wait)


async def _outcome(
    model: str, controller: ModelController, pool: WorkerPool, response: Response, wait: bool
) -> ManagedModel:
    if not wait:
        response.status_code = 202
    elif (entry := await controller.at_rest(model)) and entry.problem:
        if entry.step == "unloaded":
            # This caller hears of the failure, so the list need not keep it.
            controller.unload(model)
        raise ModelChangeFailedError(entry.problem)
    return describe_model(model, controller, pool)
