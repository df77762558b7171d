"""What this machine could hold of a model, for the gateway's plan of a load."""

import itertools

import torch

from petalgate_common.cluster.model_messages import ModelOffer
from petalgate_common.config.provision_messages import Allocation, DeviceMemory, MachinePlan, PrepareRequest
from petalgate_common.errors import StartupError
from petalgate_worker.model.device import choose_dtype, free_bytes, list_devices, require_memory
from petalgate_worker.model.footprint import imported_bytes, worker_bytes
from petalgate_worker.pooling.source import PoolingSource
from petalgate_worker.provision.sizing import MemoryPlanner, usable_bytes


def offer_blocks(planner: MemoryPlanner) -> ModelOffer:
    request, blocks = planner.request, range(planner.architecture.num_blocks)
    whole = request.local or not request.enrolment
    if whole:
        lengths = (planner.context_length(blocks),) * len(blocks)
    else:
        lengths = planner.context_lengths(len(blocks) if request.nodes else 0)
    return ModelOffer(
        kind="chat",
        num_blocks=len(blocks),
        context_lengths=tuple(itertools.takewhile(bool, lengths)),
        whole=whole,
        workers=len(request.workers),
        workers_fit=_workers_fit(planner),
        weight_bytes=planner.weight_bytes(blocks) if request.nodes else planner.model_bytes(),
        overhead_bytes=planner.overhead_bytes(blocks),
        free_bytes=planner.usable_bytes(blocks),
    )


def _workers_fit(planner: MemoryPlanner) -> bool:
    try:
        planner.usage(range(0))
    except StartupError:
        return False
    return True


def offer_pooling_model(request: PrepareRequest, model: PoolingSource) -> ModelOffer:
    _, memory = _place(request, model)
    fits = memory.taken_bytes <= memory.usable_bytes
    return ModelOffer(
        kind=model.kind,
        num_blocks=1,
        context_lengths=(model.context_length,) if fits else (),
        whole=True,
        workers=1,
        workers_fit=fits,
        weight_bytes=memory.taken_bytes,
        overhead_bytes=memory.overhead_bytes,
        free_bytes=max(memory.usable_bytes, 0),
    )


def plan_pooling_model(request: PrepareRequest, model: PoolingSource) -> MachinePlan:
    """An embedding or reranking model is whole in one worker. It has no cache, so it takes only what it needs."""
    budget = request.budget.without_reserve()
    device, memory = _place(request.model_copy(update={"budget": budget}), model)
    require_memory(memory.taken_bytes, memory.usable_bytes, device)
    return MachinePlan(
        revision=model.revision,
        num_blocks=0,
        workers=(Allocation(device=str(device), max_memory=memory.usable_bytes),),
        nodes=(),
        kind=model.kind,
        weight_bytes=memory.taken_bytes,
        download_bytes=sum(map(model.checkpoint.shard_bytes, model.checkpoint.shards)),
        memory={str(device): memory},
    )


def _place(request: PrepareRequest, model: PoolingSource) -> tuple[torch.device, DeviceMemory]:
    """On the device with the most room."""

    def on(device: torch.device) -> tuple[torch.device, DeviceMemory]:
        free, own = free_bytes(device) + imported_bytes(device), worker_bytes(device, model.config.vocab_size)
        return device, DeviceMemory(
            free_bytes=free,
            usable_bytes=usable_bytes(request, device, free, own),
            taken_bytes=model.memory_bytes(
                choose_dtype(request.dtype, device), request.max_context, device.type
            ),
            overhead_bytes=own,
        )

    return max(map(on, list_devices(request.device)), key=lambda placed: placed[1].usable_bytes)
