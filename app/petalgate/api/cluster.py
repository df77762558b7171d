"""The routes through which machines join. Only holders of the cluster secret get here, and answers are signed."""

import time
from importlib.metadata import version
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from petalgate.api.body import JsonRoute
from petalgate.api.cluster_directory import Directory
from petalgate_proto.cluster import (
    Card,
    Claim,
    Findings,
    Grant,
    Greeting,
    Listing,
    Machine,
    Message,
    News,
    Probe,
)
from petalgate_proto.reaching import probe
from petalgate_proto.secret import REPLY_HEADER

router = APIRouter(prefix="/cluster", route_class=JsonRoute, include_in_schema=False)

_VERSION = version("petalgate")


async def _directory(request: Request) -> Directory:
    directory: Directory = request.app.state.directory
    return directory


TheDirectory = Annotated[Directory, Depends(_directory)]


@router.get("/greeting")
async def greet(request: Request) -> Response:
    return _signed(request, Greeting(version=_VERSION, time=time.time()))


@router.get("/card")
async def read_card(request: Request, directory: TheDirectory) -> Response:
    return _signed(request, directory.card)


@router.post("/card")
async def set_card(card: Card, request: Request, directory: TheDirectory) -> Response:
    directory.card = card
    return _signed(request, Message())


@router.get("/machines")
async def list_machines(request: Request, directory: TheDirectory) -> Response:
    machines = tuple(directory.machines(time.monotonic()))
    return _signed(request, Listing(card_digest=directory.card_digest, machines=machines))


@router.post("/machines")
async def report(machine: Machine, request: Request, directory: TheDirectory) -> Response:
    now = time.monotonic()
    directory.note(machine, now)
    peers = tuple(peer for other in directory.machines(now) if other.id != machine.id for peer in other.peers)
    news = News(card_digest=directory.card_digest, peers=peers, blocks=directory.moves.get(machine.id))
    return _signed(request, news)


@router.post("/claims")
async def claim_blocks(claim: Claim, request: Request, directory: TheDirectory) -> Response:
    return _signed(request, Grant(blocks=directory.grant(claim, time.monotonic())))


@router.post("/probes")
async def probe_back(body: Probe, request: Request) -> Response:
    return _signed(request, Findings(failures=await probe(body.endpoints)))


def _signed(request: Request, message: Message) -> Response:
    body = message.model_dump_json().encode()
    proof = request.app.state.authority.secret.sign_reply(request.state.caller.signature, body)
    return Response(body, headers={REPLY_HEADER: proof}, media_type="application/json")
