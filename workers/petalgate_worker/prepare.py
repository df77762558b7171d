"""What `up`, `join` and `start` run first: check the model, share out the machine, get the weights."""

import torch

from petalgate_proto.launching import Enrolment, Order, Plan
from petalgate_proto.process import StartupError
from petalgate_proto.shelf import read_manifest
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import free_bytes, list_devices
from petalgate_worker.model.footprint import imported_bytes
from petalgate_worker.model.layers.quantized import nf4_kernels
from petalgate_worker.model.loading.gguf.source import GgufSource
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.sizing import WEIGHT_SHARE, Sizing
from petalgate_worker.supply import Supply


def prepare(order: Order) -> Plan:
    wishes = (*order.nodes, *order.workers)
    asked = {wish.device or order.device for wish in wishes}

    def free(*, packed: bool) -> dict[torch.device, int]:
        devices = (device for name in sorted(asked) for device in list_devices(name, packed=packed))
        return {device: free_bytes(device) + imported_bytes(device) for device in devices}

    # A missing device is refused before any download.
    for name in asked:
        list_devices(name)
    if "nf4" in {wish.quantize or order.quantize for wish in wishes}:
        nf4_kernels()
    draft = Architecture(open_source(order.draft_model)) if order.draft_model and order.workers else None

    if order.enrolment:
        architecture, supply = _open_shelf(order, order.enrolment)
        sizing = Sizing(order, architecture, free(packed=architecture.packed), draft)
        plan = sizing.share_out(_choose_span(sizing, order.enrolment, supply))
        spans = [(0, plan.num_blocks)] if order.local and order.workers else plan.spans
        shards = [architecture.block_shards(range(*span)) for span in spans]
        supply.get(set().union(*shards, architecture.ends_shards() if order.workers else ()))
        if isinstance(architecture.checkpoint, GgufSource):
            # A machine that now has every shard checks them against the hash of their file.
            architecture.checkpoint.digests()
    else:
        architecture = Architecture(open_source(order.model, order.revision, order.model_folder))
        plan = Sizing(order, architecture, free(packed=architecture.packed), draft).share_out(
            range(architecture.num_blocks)
        )
        _get_whole(architecture)
        # Once here, rather than in every process at the same time.
        architecture.checkpoint.digests()
    if draft:
        _get_whole(draft)
    return plan


def _get_whole(model: Architecture) -> None:
    model.checkpoint.fetch_tokenizer()
    for shard in sorted(model.ends_shards() | model.block_shards(range(model.num_blocks))):
        model.checkpoint.require(shard)


def _open_shelf(order: Order, enrolment: Enrolment) -> tuple[Architecture, Supply]:
    """The gateway's machine lists the model's files. The others follow its list."""
    shelf = enrolment.shelf
    if enrolment.gateway:
        supply = Supply(shelf, enrolment, order.cluster_secret())
        supply.adopt(order.model_folder)
        supply.get(shelf.manifest().texts)
        return Architecture(open_source(order.model, folder=shelf.folder)), supply
    checkpoint = open_source(order.model, order.revision, order.model_folder)
    architecture = Architecture(checkpoint)
    architecture.require_own_blocks()
    shelf.dedicate(checkpoint.describe(architecture.num_blocks, read_manifest(shelf.folder)))
    supply = Supply(shelf)
    if isinstance(checkpoint, GgufSource):
        supply.put_index(checkpoint.files.index())
        supply.adopt(checkpoint.files.path)
    elif not checkpoint.revision:
        supply.adopt(checkpoint.folder)
    supply.get(shelf.manifest().texts)
    return architecture, supply


def _choose_span(sizing: Sizing, enrolment: Enrolment, supply: Supply) -> range:
    order = sizing.order
    if order.blocks:
        return range(*order.blocks)
    if all(wish.blocks for wish in order.nodes):
        return range(0)
    if enrolment.chosen and enrolment.chosen[1] == sizing.architecture.num_blocks:
        return range(*enrolment.chosen[0])
    count = sizing.most_blocks()
    if not enrolment.gateway:
        return range(count)
    if not count:
        smaller = (
            "a smaller quantisation" if sizing.architecture.packed else "a 16-bit --dtype, or --quantize"
        )
        raise StartupError(
            f"too little memory: not one block of {order.model} fits in {WEIGHT_SHARE:.0%} of what can be used; "
            f"raise --max-memory, or choose {smaller}"
        )
    return supply.claim(count, sizing.context_lengths(count))
