"""The worker process."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from petalgate_proto.process import Shutdown, StartupError
from petalgate_proto.settings import WorkerSettings
from petalgate_proto.tasks import race
from petalgate_worker.engine.draft_model import DraftModel
from petalgate_worker.engine.engine import Engine
from petalgate_worker.engine.local import LocalBlocks
from petalgate_worker.engine.route import Router
from petalgate_worker.engine.scheduler import Limits
from petalgate_worker.engine.speculation import Speculator
from petalgate_worker.engine.tokenizer import Tokenizer
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.blocks import Blocks
from petalgate_worker.model.checkpoint import Checkpoint
from petalgate_worker.model.compute import Compute
from petalgate_worker.model.device import Placement, kv_budget_bytes, require_memory, usable_bytes
from petalgate_worker.model.ends import Ends
from petalgate_worker.rpc.registration import stay_registered
from petalgate_worker.rpc.requests import sampling_defaults
from petalgate_worker.rpc.server import Server
from petalgate_worker.rpc.service import ModelCard, WorkerService

_log = logging.getLogger(__name__)

# Gateways hear of the drain within this time, and send nothing new after it.
_NOTICE_SECONDS = 0.3


async def serve(settings: WorkerSettings) -> None:
    server = Server(settings.addr)
    placement = Placement.choose(settings)
    checkpoint = Checkpoint(settings.model, settings.revision)
    architecture = Architecture(checkpoint)
    tokenizer = Tokenizer(checkpoint, architecture.vocab_size, _read_template(settings))
    compute = Compute(placement.cores, settings.step_timeout)
    require_memory(
        architecture.ends_bytes(placement.dtype), usable_bytes(settings, placement.device), placement.device
    )

    drafter = None
    if settings.draft_model:
        draft = Architecture(Checkpoint(settings.draft_model))
        draft.require_own_blocks()
        drafter = await compute(DraftModel, draft, placement, tokenizer)

    async with _open_router(settings, architecture, placement, compute) as router:
        ends = await compute(Ends, architecture, placement)
        limits = Limits(
            settings.max_active,
            settings.max_step_tokens,
            settings.steps_in_flight,
            settings.recovery_timeout,
            settings.prefix_cache,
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
            defaults=sampling_defaults(checkpoint.read_json("generation_config.json")),
        )
        service = WorkerService(card, engine, tokenizer, router)
        shutdown = Shutdown()
        await server.start(service)
        _log.info("serving %s on %s (%s)", settings.model, server.address, placement)
        duties = [
            engine.run(),
            router.run(),
            compute.watch(),
            server.report_health(service),
            _drain(engine, shutdown, settings.grace),
        ]
        if settings.gateway:
            duties.append(stay_registered(settings.gateway, server.address))
        await race(*duties)
        await server.stop()


async def _drain(engine: Engine, shutdown: Shutdown, grace_seconds: float) -> None:
    await shutdown.asked.wait()
    _log.info("draining")
    engine.draining = True
    await asyncio.sleep(_NOTICE_SECONDS)
    await shutdown.drain(lambda: engine.busy, grace_seconds)
    engine.abandon()


@contextlib.asynccontextmanager
async def _open_router(
    settings: WorkerSettings, architecture: Architecture, placement: Placement, compute: Compute
) -> AsyncIterator[Router]:
    if settings.local:
        span = range(architecture.num_blocks)
        weights = architecture.ends_bytes(placement.dtype) + architecture.block_bytes(
            span, placement.dtype, placement.quantize
        )
        kv_bytes = kv_budget_bytes(settings, placement.device, weights)
        blocks = await compute(Blocks, architecture, span, placement, kv_bytes)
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
