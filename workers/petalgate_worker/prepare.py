"""What `petalgate up` runs first: check the model, share out the machine, download the weights."""

import itertools

import torch

from petalgate_proto.launching import Plan, Share, UpSettings
from petalgate_proto.process import StartupError
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.checkpoint import Checkpoint
from petalgate_worker.model.device import choose_dtype, free_bytes, list_devices, require_memory
from petalgate_worker.model.quantized import nf4_kernels

# What a process takes before it holds any weights: its libraries, or its CUDA context.
_PROCESS_BYTES = 500 * 2**20


def prepare(settings: UpSettings) -> Plan:
    devices = list_devices(settings.device)
    architecture = Architecture(Checkpoint(settings.model, settings.revision, settings.model_folder))
    draft = Architecture(Checkpoint(settings.draft_model)) if settings.draft_model else None
    if settings.quantize == "nf4":
        nf4_kernels()
    plan = share_out(settings, architecture, {device: free_bytes(device) for device in devices}, draft)
    for model in filter(None, (architecture, draft)):
        model.checkpoint.fetch_tokenizer()
        for shard in sorted(model.ends_shards() | model.block_shards(range(model.num_blocks))):
            model.checkpoint.require(shard)
    # Once here, rather than in every process at the same time.
    architecture.checkpoint.digests()
    return plan


def share_out(
    settings: UpSettings,
    architecture: Architecture,
    free: dict[torch.device, int],
    draft: Architecture | None = None,
) -> Plan:
    """Puts each process on the device with the most room left, then splits what is left over."""
    total = architecture.num_blocks
    if settings.nodes > total:
        raise StartupError(f"{settings.model} has {total} blocks, so --nodes can be {total} at most")
    cuts = [total * index // settings.nodes for index in range(settings.nodes + 1)] if settings.nodes else []
    spans = [range(*pair) for pair in itertools.pairwise(cuts) for _ in range(settings.replicas)]
    held = spans + [range(0 if spans else total)] * settings.workers

    left = dict(free)
    placed: list[tuple[torch.device, int]] = []
    for index, span in enumerate(held):
        device = max(left, key=lambda candidate: left[candidate])
        dtype = choose_dtype(settings.dtype, device)
        size = architecture.block_bytes(span, dtype, settings.quantize) + (
            index >= len(spans)
        ) * architecture.ends_bytes(dtype)
        if index >= len(spans) and draft:
            size += draft.ends_bytes(dtype) + draft.block_bytes(
                range(draft.num_blocks), dtype, settings.quantize
            )
        size += (settings.kv_memory or 0) if span else 0
        left[device] -= size + _PROCESS_BYTES
        placed.append((device, size))

    shares = []
    for index, (device, size) in enumerate(placed):
        neighbours = [other for other, (where, _) in enumerate(placed) if where == device]
        needed = sum(placed[other][1] for other in neighbours)
        usable = settings.max_memory or free[device] - len(neighbours) * _PROCESS_BYTES
        require_memory(needed, usable, device)
        # KV memory per token goes by blocks, so this gives every span the same window.
        spare = (usable - needed) * len(held[index]) // max(sum(len(held[other]) for other in neighbours), 1)
        blocks = (held[index].start, held[index].stop) if index < len(spans) else None
        shares.append(Share(device=str(device), max_memory=size + spare, blocks=blocks))
    return Plan(
        revision=architecture.checkpoint.revision,
        nodes=tuple(shares[: len(spans)]),
        workers=tuple(shares[len(spans) :]),
    )
