"""Loads an embedding or reranking model into a worker."""

import logging

from petalgate_common.async_tasks import race
from petalgate_common.config.settings import WorkerSettings
from petalgate_common.config.values import format_size
from petalgate_common.errors import StartupError
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.model.compute import ComputeThread
from petalgate_worker.model.device import Placement, choose_dtype, list_devices, usable_bytes
from petalgate_worker.model.gpu.cards import use_device
from petalgate_worker.model.loading.source import WeightSource
from petalgate_worker.pooling.engine import PoolingEngine
from petalgate_worker.pooling.model import PoolingModel
from petalgate_worker.pooling.scheduler import MAX_ACTIVE_TEXTS
from petalgate_worker.pooling.source import PoolingSource, as_pooling_model, can_generate
from petalgate_worker.pooling.tokenizer import PoolingTokenizer
from petalgate_worker.worker.model_manager import LoadedModel
from petalgate_worker.worker.pooling_service import PoolingService
from petalgate_worker.worker.registration import stay_registered
from petalgate_worker.worker.rpc.service import ModelInfo

_log = logging.getLogger(__name__)

_NAMES = {"embedding": "an embedding model", "rerank": "a reranking model"}


def find_pooling_model(checkpoint: WeightSource, settings: WorkerSettings) -> PoolingSource | None:
    """None if the worker is to generate text with it. On a swarm, it does so with any model that can."""
    if not settings.local and can_generate(checkpoint):
        return None
    source = as_pooling_model(checkpoint)
    if source and not settings.local:
        raise StartupError(
            f"{source.name} is {_NAMES[source.kind]}, which runs whole in one worker; "
            "give --local in place of --peer or --peer-dir"
        )
    return source


async def load_pooling_model(
    source: PoolingSource, settings: WorkerSettings, compute: ComputeThread, address: str
) -> LoadedModel:
    device = list_devices(settings.device)[0]
    use_device(device)
    await compute(use_device, device)
    placement = Placement(device, choose_dtype(settings.dtype, device, source.config.model_type))
    # A launcher gives all its workers the same options, so those of a chat model are no reason to refuse.
    if settings.quantize != "none":
        _log.warning("--quantize does not apply to %s", _NAMES[source.kind])
    context_length = min(source.context_length, settings.max_context or source.context_length)
    needed = await compute(source.memory_bytes, placement.dtype, context_length, device.type)
    if needed > (usable := usable_bytes(settings, device)):
        raise StartupError(
            f"too little memory on {device}: {source.name} needs {format_size(needed)} and "
            f"{format_size(max(usable, 0))} can be used; choose a 16-bit --dtype or a lower --max-context"
        )
    await compute(source.fetch)
    tokenizer = await compute(PoolingTokenizer, source, context_length)
    model = await compute(PoolingModel, source, tokenizer, device, placement.dtype)
    engine = PoolingEngine(model, compute, device)
    info = ModelInfo(
        name=settings.model,
        fingerprint=model.fingerprint,
        num_blocks=getattr(source.config, "num_hidden_layers", 1),
        vocab_size=source.config.vocab_size,
        max_context_length=context_length,
        max_active=MAX_ACTIVE_TEXTS,
        defaults=pb.Sampling(),
        local=True,
        device=str(placement),
    )

    async def run() -> None:
        _log.info("serving %s on %s (%s)", settings.model, address, placement)
        _log.info("it is %s; texts are cut to %d tokens", _NAMES[source.kind], context_length)
        loops = [engine.run(), compute.watch()]
        if settings.gateway:
            loops.append(stay_registered(settings, settings.gateway, address))
        await race(*loops)

    return LoadedModel(settings, PoolingService(info, source.kind, engine, tokenizer), engine, run)
