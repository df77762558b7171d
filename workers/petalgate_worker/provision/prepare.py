"""What `up`, `join` and `start` run first: check the model, allocate the machine's memory, get the weights."""

from functools import partial

from petalgate_common.cluster.messages import BlockClaim, BlockGrant
from petalgate_common.config.provision_messages import JoinParams, MachinePlan, PrepareRequest
from petalgate_common.errors import StartupError
from petalgate_common.model_store.downloader import ModelDownloader
from petalgate_common.model_store.gguf_shards import put_index
from petalgate_common.model_store.store import read_manifest
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import free_bytes, list_devices
from petalgate_worker.model.footprint import imported_bytes
from petalgate_worker.model.layers.quantized import nf4_kernels
from petalgate_worker.model.loading.gguf.source import GgufSource
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.provision.hub_client import hub_for
from petalgate_worker.provision.sizing import WEIGHT_SHARE, MemoryPlanner


def prepare(request: PrepareRequest) -> MachinePlan:
    processes = (*request.nodes, *request.workers)
    device_names = sorted({process.device or request.device for process in processes})
    # A missing device or kernel is refused before any download.
    for process in processes:
        on_cpu = list_devices(process.device or request.device)[0].type == "cpu"
        if on_cpu and (process.quantize or request.quantize) == "nf4":
            nf4_kernels()
    draft = (
        Architecture(open_source(request.draft_model)) if request.draft_model and request.workers else None
    )

    def planner_for(model: Architecture) -> MemoryPlanner:
        devices = [device for name in device_names for device in list_devices(name, packed=model.packed)]
        free = {device: free_bytes(device) + imported_bytes(device) for device in devices}
        return MemoryPlanner(request, model, free, draft)

    if params := request.enrolment:
        model, downloader = (_open_on_joiner if params.gateway else _open_on_gateway)(request, params)
        planner = planner_for(model)
        plan = planner.allocate(_choose_span(planner, params, downloader))
        spans = [(0, plan.num_blocks)] if request.local and request.workers else plan.spans
        shards = [model.block_shards(range(*span)) for span in spans]
        downloader.fetch(set().union(*shards, model.embedding_and_head_shards() if request.workers else ()))
    else:
        model = Architecture(open_source(request.model, request.revision, request.model_folder))
        plan = planner_for(model).allocate(range(model.num_blocks))
        _download_whole(model)
    # Hashes once here, and not in every process at once. The shards of a GGUF file are also checked together.
    if not params or isinstance(model.checkpoint, GgufSource):
        model.checkpoint.digests()
    if draft:
        _download_whole(draft)
    return plan


def _download_whole(model: Architecture) -> None:
    model.checkpoint.fetch_tokenizer()
    for shard in sorted(model.embedding_and_head_shards() | model.block_shards(range(model.num_blocks))):
        model.checkpoint.require(shard)


def _open_on_gateway(request: PrepareRequest, params: JoinParams) -> tuple[Architecture, ModelDownloader]:
    """The gateway's machine writes the manifest."""
    store, source = params.shelf, open_source(request.model, request.revision, request.model_folder)
    model = Architecture(source)
    model.require_own_blocks()
    store.set_manifest(source.describe(model.num_blocks, read_manifest(store.folder)))
    downloader = ModelDownloader(store, hub_for(store))
    if isinstance(source, GgufSource):
        put_index(store, source.files.index())
        downloader.add_local_copy(source.files.path)
    elif not source.revision:
        downloader.add_local_copy(source.folder)
    downloader.fetch(store.manifest().texts)
    return model, downloader


def _open_on_joiner(request: PrepareRequest, params: JoinParams) -> tuple[Architecture, ModelDownloader]:
    """`join` has put the gateway's manifest in the store."""
    store = params.shelf
    downloader = ModelDownloader(store, hub_for(store), params, request.cluster_secret())
    downloader.add_local_copy(request.model_folder)
    downloader.fetch(store.manifest().texts)
    return Architecture(open_source(request.model, folder=store.folder)), downloader


def _choose_span(planner: MemoryPlanner, params: JoinParams, downloader: ModelDownloader) -> range:
    request, model = planner.request, planner.architecture
    if request.blocks:
        return range(*request.blocks)
    if all(node.blocks for node in request.nodes):
        return range(0)
    if params.chosen and params.chosen[1] == model.num_blocks:
        return range(*params.chosen[0])
    count = planner.most_blocks()
    if not downloader.gateway:
        return range(count)
    if not count:
        smaller = "a smaller quantisation" if model.packed else "a 16-bit --dtype, or --quantize"
        raise StartupError(
            f"too little memory: not one block of {request.model} fits in {WEIGHT_SHARE:.0%} of what can be used; "
            f"raise --max-memory, or choose {smaller}"
        )
    # The gateway grants the blocks that the cluster most needs, and from then on counts them as this machine's.
    claim = BlockClaim(
        machine=params.machine, num_blocks=count, context_lengths=planner.context_lengths(count)
    )
    grant = downloader.retry(
        partial(downloader.gateway.request, "POST", "/cluster/claims", BlockGrant, claim)
    )
    return range(*grant.blocks)
