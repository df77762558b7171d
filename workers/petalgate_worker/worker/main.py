"""The worker process."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
from collections.abc import AsyncIterator
from pathlib import Path

from petalgate_proto.process import Shutdown, StartupError
from petalgate_proto.settings import WorkerSettings
from petalgate_proto.tasks import race
from petalgate_proto.tls import grpc_tls
from petalgate_worker.engine.draft_model import DraftModel
from petalgate_worker.engine.engine import Engine
from petalgate_worker.engine.local import LocalBlocks
from petalgate_worker.engine.route import Router
from petalgate_worker.engine.scheduler import Limits
from petalgate_worker.engine.speculation import Speculator
from petalgate_worker.engine.tokenizer import Tokenizer
from petalgate_worker.localai.loader import Loader
from petalgate_worker.localai.service import LocalAiService
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.compute import Compute
from petalgate_worker.model.device import Placement, choose_dtype, list_devices
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.footprint import Footprint
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.runner import ModelRunner
from petalgate_worker.rpc.registration import stay_registered
from petalgate_worker.rpc.requests import sampling_defaults
from petalgate_worker.rpc.server import Server
from petalgate_worker.rpc.service import ModelCard, WorkerService
from petalgate_worker.slot import Model, Slot

_log = logging.getLogger(__name__)

# Gateways hear of the drain within this time, and send nothing new after it.
_NOTICE_SECONDS = 0.3


async def serve(settings: WorkerSettings) -> None:
    closed = settings.cluster_secret() is not None
    if closed and not settings.model:
        raise StartupError("give --model: with a cluster secret, LocalAI cannot name one")
    server = Server(settings.addr, grpc_tls(settings))
    slot = Slot(functools.partial(_open_model, Placement.choose(settings), server.address))
    if settings.model:
        await slot.fill(settings)
    shutdown = Shutdown()
    # LocalAI cannot prove the secret.
    localai = None if closed else LocalAiService(slot, Loader(slot, settings, shutdown))
    await server.start(slot, localai)
    if not settings.model:
        _log.info("no --model was given; waiting for LocalAI's LoadModel on %s", server.address)
    await race(slot.watch(), server.report_health(slot), _drain(slot, shutdown, settings.grace))
    await server.stop()


@contextlib.asynccontextmanager
async def _open_model(placement: Placement, address: str, settings: WorkerSettings) -> AsyncIterator[Model]:
    # A missing device is refused before any download.
    list_devices(settings.device)
    compute = Compute(placement.cores, settings.step_timeout)
    # Off the event loop, since LocalAI checks our health while a download runs.
    architecture = await compute(_describe, settings.model, settings.revision, settings.model_folder)
    # LoadModel may ask for another device or type; the process keeps its one share of the cores.
    device = list_devices(settings.device, packed=architecture.packed)[0]
    placement = dataclasses.replace(
        placement,
        device=device,
        dtype=choose_dtype(settings.dtype, device),
        quantize=settings.quantize,
        kv_dtype=settings.kv_dtype,
    )
    checkpoint = architecture.checkpoint
    tokenizer = await compute(Tokenizer, checkpoint, architecture.vocab_size, _read_template(settings))
    draft = await compute(_describe, settings.draft_model) if settings.draft_model else None
    span = range(architecture.num_blocks if settings.local else 0)
    footprint = await compute(
        functools.partial(
            Footprint.measure, architecture, span, placement, settings, worker=True, draft=draft
        )
    )
    kv_bytes, draft_tokens = footprint.own_caches(settings)
    drafter = await compute(DraftModel, draft, placement, tokenizer, draft_tokens) if draft else None

    async with _open_router(settings, architecture, placement, compute, kv_bytes) as router:
        ends = await compute(EmbeddingAndHead, architecture, placement)
        limits = Limits(
            settings.max_active,
            settings.max_step_tokens,
            settings.steps_in_flight,
            settings.recovery_timeout,
            settings.prefix_cache,
            table_switch=architecture.table_switch,
        )
        engine = Engine(
            ends, tokenizer, router, compute, limits, Speculator(settings.speculate, drafter, compute)
        )
        card = ModelCard(
            name=settings.model,
            fingerprint=await asyncio.to_thread(checkpoint.fingerprint),
            num_blocks=architecture.num_blocks,
            vocab_size=architecture.vocab_size,
            max_window=min(architecture.window, settings.max_context or architecture.window),
            max_active=settings.max_active,
            local=settings.local,
            defaults=sampling_defaults(checkpoint.generation_config()),
        )

        async def run() -> None:
            _log.info("serving %s on %s (%s)", settings.model, address, placement)
            duties = [engine.run(), router.run(), compute.watch()]
            if settings.gateway:
                duties.append(stay_registered(settings, settings.gateway, address))
            await race(*duties)

        yield Model(settings, WorkerService(card, engine, tokenizer, router), engine, run)
    # A call that is still queued holds the weights, and would free them only after the memory was given back.
    await compute.settle()


def _describe(model: str, revision: str | None = None, folder: Path | None = None) -> Architecture:
    return Architecture(open_source(model, revision, folder))


async def _drain(slot: Slot, shutdown: Shutdown, grace_seconds: float) -> None:
    await shutdown.asked.wait()
    _log.info("draining")
    if not slot.model:
        return
    engine = slot.model.engine
    engine.draining = True
    await asyncio.sleep(_NOTICE_SECONDS)
    await shutdown.drain(lambda: engine.busy, grace_seconds)
    engine.abandon()


@contextlib.asynccontextmanager
async def _open_router(
    settings: WorkerSettings,
    architecture: Architecture,
    placement: Placement,
    compute: Compute,
    kv_bytes: int,
) -> AsyncIterator[Router]:
    if settings.local:
        span = range(architecture.num_blocks)
        blocks = await compute(ModelRunner, architecture, span, placement, kv_bytes)
        yield LocalBlocks(blocks, compute, settings.max_step_tokens)
    else:
        # Imported here, so that --local runs where hivemind is not installed.
        from petalgate_worker.swarm.router import open_swarm_router

        async with open_swarm_router(settings, architecture) as router:
            yield router


def _read_template(settings: WorkerSettings) -> str | None:
    if settings.chat_template is None:
        return None
    try:
        return settings.chat_template.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read --chat-template {settings.chat_template}: {error}") from error
