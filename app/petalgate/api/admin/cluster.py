"""The routes through which machines join. Only holders of the cluster secret get here, and answers are signed."""

import time
from importlib.metadata import version
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from petalgate.cluster.machine_registry import MachineRegistry
from petalgate.server.http.body import JsonRoute
from petalgate.server.http.dependencies import ControllerDep
from petalgate_common.cluster import messages
from petalgate_common.cluster.connectivity import probe_endpoints
from petalgate_common.cluster.model_messages import MachineReport
from petalgate_common.security.secret import REPLY_HEADER

router = APIRouter(prefix="/cluster", route_class=JsonRoute, include_in_schema=False)

_VERSION = version("petalgate")


async def _registry(controller: ControllerDep, model: str = "") -> MachineRegistry:
    return controller.registry(model)


# The machines of the model that `?model=KEY` names, or of the first.
_RegistryDep = Annotated[MachineRegistry, Depends(_registry)]


@router.get("/greeting")
async def read_version(request: Request) -> Response:
    return _signed(request, messages.VersionInfo(version=_VERSION, time=time.time()))


@router.get("/card")
async def read_config(request: Request, registry: _RegistryDep) -> Response:
    return _signed(request, registry.config)


@router.post("/card")
async def set_config(config: messages.ClusterConfig, request: Request, registry: _RegistryDep) -> Response:
    registry.config = config
    return _signed(request, messages.ClusterMessage())


@router.get("/machines")
async def list_machines(request: Request, registry: _RegistryDep) -> Response:
    machines = tuple(registry.machines(time.monotonic()))
    return _signed(request, messages.MachineList(card_digest=registry.config_digest, machines=machines))


@router.post("/machines")
async def receive_heartbeat(
    machine: messages.MachineInfo, request: Request, registry: _RegistryDep
) -> Response:
    now = time.monotonic()
    registry.record_heartbeat(machine, now)
    peers = tuple(peer for other in registry.machines(now) if other.id != machine.id for peer in other.peers)
    digest, blocks = registry.config_digest, registry.moves.get(machine.id)
    return _signed(request, messages.HeartbeatReply(card_digest=digest, peers=peers, blocks=blocks))


@router.post("/claims")
async def claim_blocks(claim: messages.BlockClaim, request: Request, registry: _RegistryDep) -> Response:
    return _signed(request, messages.BlockGrant(blocks=registry.grant(claim, time.monotonic())))


@router.post("/models")
async def exchange_orders(report: MachineReport, request: Request, controller: ControllerDep) -> Response:
    return _signed(request, controller.receive(report))


@router.post("/probes")
async def probe_machine(body: messages.ProbeRequest, request: Request) -> Response:
    return _signed(request, messages.ProbeReply(failures=await probe_endpoints(body.endpoints)))


def _signed(request: Request, message: messages.ClusterMessage) -> Response:
    body = message.model_dump_json().encode()
    proof = request.app.state.authenticator.secret.sign_reply(request.state.caller.signature, body)
    return Response(body, headers={REPLY_HEADER: proof}, media_type="application/json")
