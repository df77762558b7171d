"""The worker process: starts the gRPC server, builds the model and its engine, and drains at the end."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator

import torch

from petalgate_common.async_tasks import race
from petalgate_common.config.settings import WorkerSettings
from petalgate_common.errors import StartupError
from petalgate_common.process import Shutdown
from petalgate_common.security.tls import grpc_tls
from petalgate_worker.engine.engine import Engine
from petalgate_worker.engine.local_route import LocalRouter
from petalgate_worker.engine.route import Router
from petalgate_worker.engine.scheduling.scheduler import SchedulerConfig
from petalgate_worker.engine.speculative.draft_model import DraftModel
from petalgate_worker.engine.speculative.speculator import Speculator
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.compute import ComputeThread
from petalgate_worker.model.cores import CoreShare
from petalgate_worker.model.device import Placement, choose_dtype, free_bytes, list_devices
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.footprint import Footprint
from petalgate_worker.model.gpu.cards import use_device
from petalgate_worker.model.kernels.checks import KERNELS
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.loading.source import WeightSource
from petalgate_worker.model.runner import ModelRunner
from petalgate_worker.tokenization.tokenizer import Tokenizer
from petalgate_worker.worker.grpc_server import GrpcServer
from petalgate_worker.worker.localai.loader import LocalAiLoader
from petalgate_worker.worker.localai.service import LocalAiService
from petalgate_worker.worker.model_manager import LoadedModel, ModelManager
from petalgate_worker.worker.pooling_loader import find_pooling_model, load_pooling_model
from petalgate_worker.worker.registration import stay_registered
from petalgate_worker.worker.rpc.requests import sampling_defaults
from petalgate_worker.worker.rpc.service import ModelInfo, WorkerService

_log = logging.getLogger(__name__)

# Gateways hear of the drain within this time, and send nothing new after it.
_NOTICE_SECONDS = 0.3


async def serve(settings: WorkerSettings) -> None:
    has_secret = settings.cluster_secret() is not None
    if has_secret and not settings.model:
        raise StartupError("give --model: with a cluster secret, LocalAI cannot name one")
    server = GrpcServer(settings.addr, grpc_tls(settings))
    models = ModelManager(functools.partial(_open_model, Placement.choose(settings).cores, server.address))
    if settings.model:
        await models.load(settings)
    shutdown = Shutdown()
    # LocalAI cannot prove the secret.
    localai = None if has_secret else LocalAiService(models, LocalAiLoader(models, settings, shutdown))
    await server.start(models, localai)
    if not settings.model:
        _log.info("no --model was given; waiting for LocalAI's LoadModel on %s", server.address)
    await race(models.watch(), server.report_health(models), _drain(models, shutdown, settings.grace))
    await server.stop()


@contextlib.asynccontextmanager
async def _open_model(
    cores: CoreShare | None, address: str, given: WorkerSettings
) -> AsyncIterator[LoadedModel]:
    # A missing device is refused before any download.
    list_devices(given.device)
    compute = ComputeThread(cores, given.step_timeout)
    # Off the event loop, since LocalAI checks our health while a download runs.
    checkpoint = await compute(open_source, given.model, given.revision, given.model_folder)
    if pooling := await compute(find_pooling_model, checkpoint, given):
        yield await load_pooling_model(pooling, given, compute, address)
        await compute.wait_idle()
        return
    architecture = await compute(_read_architecture, checkpoint)
    # LoadModel may ask for another device or type; the process keeps its one share of the cores.
    device = list_devices(given.device, packed=architecture.packed)[0]
    settings, KERNELS.excluded = given.for_device(device.type), given.without_kernel
    use_device(device)
    await compute(use_device, device)
    dtype = choose_dtype(settings.dtype, device, architecture.config.model_type)
    placement = Placement(device, dtype, cores, settings.quantize, settings.kv_dtype)
    chat = _read_template(settings), settings.tool_format, settings.reasoning_format
    tokenizer = await compute(Tokenizer, checkpoint, architecture.vocab_size, *chat)
    draft = None
    if settings.draft_model:
        draft = await compute(_read_architecture, await compute(open_source, settings.draft_model))
    if settings.local:
        await compute(architecture.require_own_blocks)
    span = range(architecture.num_blocks if settings.local else 0)
    measure = functools.partial(Footprint.measure, worker=True, draft=draft)
    footprint = await compute(measure, architecture, span, placement, settings)
    kv_bytes, draft_tokens = footprint.own_caches(settings)
    footprint.enforce(settings)
    draft_model = await compute(DraftModel, draft, placement, tokenizer, draft_tokens) if draft else None
    # Before the blocks' KV cache, which takes what a GPU has left.
    embedding_and_head = await compute(EmbeddingAndHead, architecture, placement)

    opening: contextlib.AbstractAsyncContextManager[Router]
    if settings.local:
        runner = await compute(ModelRunner, architecture, span, placement, kv_bytes, settings.max_step_tokens)
        opening = contextlib.nullcontext(LocalRouter(runner, compute, settings.max_step_tokens))
    else:
        # Imported here, so that --local runs where hivemind is not installed.
        from petalgate_worker.swarm.client.router import open_swarm_router

        opening = open_swarm_router(settings, architecture)
    async with opening as router:
        config = SchedulerConfig(
            settings.max_active,
            settings.max_step_tokens,
            settings.steps_in_flight,
            settings.recovery_timeout,
            settings.prefix_cache,
            architecture.kv_reset_lengths,
            needs_snapshots=architecture.needs_snapshots,
            replay_bytes=_replay_bytes(settings),
        )
        speculator = Speculator(settings.speculate, draft_model, compute)
        engine = Engine(embedding_and_head, tokenizer, router, compute, config, speculator)
        context_length = architecture.context_length
        info = ModelInfo(
            name=settings.model,
            fingerprint=await asyncio.to_thread(checkpoint.fingerprint),
            num_blocks=architecture.num_blocks,
            vocab_size=architecture.vocab_size,
            max_context_length=min(context_length, settings.max_context or context_length),
            max_active=settings.max_active,
            local=settings.local,
            defaults=sampling_defaults(checkpoint.generation_config()),
            device=str(placement),
        )

        async def run() -> None:
            _log.info("serving %s on %s (%s)", settings.model, address, placement)
            calls = tokenizer.chat_format.tools or "built-in"
            _log.info("tool format: %s; reasoning starts at %r", calls, tokenizer.reasoning.start)
            loops = [engine.run(), router.run(), compute.watch()]
            if settings.gateway:
                loops.append(stay_registered(settings, settings.gateway, address))
            await race(*loops)

        yield LoadedModel(given, WorkerService(info, engine, tokenizer, router), engine, run)
    # A call that is still queued holds the weights, and would free them only after the memory was given back.
    await compute.wait_idle()


def _read_architecture(checkpoint: WeightSource) -> Architecture:
    architecture = Architecture(checkpoint)
    architecture.require_supported()
    return architecture


async def _drain(models: ModelManager, shutdown: Shutdown, grace_seconds: float) -> None:
    await shutdown.requested.wait()
    _log.info("draining")
    if not models.model:
        return
    engine = models.model.engine
    engine.draining = True
    await asyncio.sleep(_NOTICE_SECONDS)
    await shutdown.drain(lambda: engine.busy, grace_seconds)
    engine.abort_all()


def _replay_bytes(settings: WorkerSettings) -> int:
    if settings.local:
        return 0
    return free_bytes(torch.device("cpu")) // 32 if settings.replay_memory is None else settings.replay_memory


def _read_template(settings: WorkerSettings) -> str | None:
    if settings.chat_template is None:
        return None
    try:
        return settings.chat_template.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read --chat-template {settings.chat_template}: {error}") from error
