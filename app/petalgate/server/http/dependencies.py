"""FastAPI dependencies, through which a route gets the gateway's shared objects and its caller."""

from contextlib import AbstractAsyncContextManager
from operator import attrgetter
from typing import Annotated, Any

from fastapi import Depends, Request

from petalgate.auth.authenticator import Authenticator, Caller
from petalgate.cluster.machine_registry import MachineRegistry
from petalgate.cluster.models.controller import ModelController
from petalgate.pool.pool import WorkerPool
from petalgate.server.http.response_runner import ResponseRunner
from petalgate_common.config.settings import GatewaySettings


def _from_request(path: str) -> Any:
    # A coroutine, since FastAPI would send a plain function to a thread.
    async def get(request: Request) -> Any:
        return attrgetter(path)(request)

    return Depends(get)


PoolDep = Annotated[WorkerPool, _from_request("app.state.pool")]
SettingsDep = Annotated[GatewaySettings, _from_request("app.state.settings")]
RunnerDep = Annotated[ResponseRunner, _from_request("app.state.runner")]
MachinesDep = Annotated[MachineRegistry, _from_request("app.state.machine_registry")]
ControllerDep = Annotated[ModelController, _from_request("app.state.model_controller")]
# For a route of the first release, which programs may call with the pool alone.
OptionalControllerDep = Annotated[ModelController | None, _from_request("app.state.model_controller")]
CallerDep = Annotated[Caller, _from_request("state.caller")]


def tokenizer_lock(request: Request) -> AbstractAsyncContextManager[None]:
    authenticator: Authenticator = request.app.state.authenticator
    return authenticator.tokenizer_limiter.acquire(request.state.caller.owner)
