"""What `up`, `join` and `start` run first: check the model, allocate the machine's memory, get the weights."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from petalgate_common.cluster.messages import BlockClaim, BlockGrant
from petalgate_common.cluster.model_messages import ModelOffer
from petalgate_common.config.provision_messages import JoinParams, MachinePlan, PrepareReply, PrepareRequest
from petalgate_common.errors import StartupError
from petalgate_common.model_store.download_log import record_files_in
from petalgate_common.model_store.downloader import ModelDownloader
from petalgate_common.model_store.gguf_shards import put_index
from petalgate_common.model_store.store import read_manifest
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import free_bytes, list_devices
from petalgate_worker.model.footprint import imported_bytes
from petalgate_worker.model.layers.quantized import nf4_kernels
from petalgate_worker.model.loading.gguf.source import GgufSource
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.loading.source import WeightSource
from petalgate_worker.pooling.source import PoolingSource, as_pooling_model, can_generate
from petalgate_worker.provision.hub_client import hub_for
from petalgate_worker.provision.offer import offer_blocks, offer_pooling_model, plan_pooling_model
from petalgate_worker.provision.sizing import WEIGHT_SHARE, MemoryPlanner

_log = logging.getLogger(__name__)

_OnPlan = Callable[[MachinePlan], None]


def run_task(request: PrepareRequest) -> None:
    """Prints each `PrepareReply` as a line."""
    record_files_in(request.download_log)

    def send(reply: PrepareReply) -> None:
        print(reply.model_dump_json(), flush=True)

    if request.task == "plan":
        send(PrepareReply(offer=_offer(request)))
    else:
        (_pull if request.task == "pull" else prepare)(request, lambda plan: send(PrepareReply(plan=plan)))


def prepare(request: PrepareRequest, on_plan: _OnPlan = lambda _: None) -> MachinePlan:
    """`on_plan` hears the plan before the download."""
    _check_devices(request)
    model, downloader = _open(request)
    if isinstance(model, PoolingSource):
        on_plan(plan := plan_pooling_model(request, model))
        model.fetch()
        return plan
    planner, params = _planner(request, model), request.enrolment

    def allocate(planner: MemoryPlanner) -> MachinePlan:
        span = _choose_span(planner, params, downloader) if params and downloader else _all_blocks(model)
        return planner.allocate(span)

    try:
        plan = allocate(planner)
    except StartupError:
        budget = request.budget.without_reserve()
        if budget == request.budget:
            raise
        plan = allocate(replace(planner, request=request.model_copy(update={"budget": budget})))
    spans = [(0, plan.num_blocks)] if request.local and request.workers else plan.spans
    shards = set().union(
        *(model.block_shards(range(*span)) for span in spans),
        model.embedding_and_head_shards() if request.workers else (),
    )
    on_plan(plan := _with_sizes(plan, model.checkpoint, shards))
    if downloader:
        downloader.fetch(shards)
    else:
        _download_whole(model)
    # Hashes once here, and not in every process at once. The shards of a GGUF file are also checked together.
    if not params or isinstance(model.checkpoint, GgufSource):
        model.checkpoint.digests()
    if planner.draft:
        _download_whole(planner.draft)
    return plan


def _offer(request: PrepareRequest) -> ModelOffer:
    _check_devices(request)
    model, _ = _open(request)
    if isinstance(model, PoolingSource):
        return offer_pooling_model(request, model)
    return offer_blocks(_planner(request, model))


def _pull(request: PrepareRequest, on_plan: _OnPlan) -> None:
    model, _ = _open(request)
    plan = MachinePlan(revision=model.checkpoint.revision, num_blocks=0, workers=(), nodes=())
    if isinstance(model, PoolingSource):
        plan = plan.model_copy(update={"kind": model.kind})
        on_plan(_with_sizes(plan, model.checkpoint, model.checkpoint.shards))
        model.fetch()
    else:
        on_plan(_with_sizes(plan, model.checkpoint, _all_shards(model)))
        _download_whole(model)
        model.checkpoint.digests()


def _check_devices(request: PrepareRequest) -> None:
    """A missing device or kernel is refused before any download."""
    for process in (*request.nodes, *request.workers):
        on_cpu = list_devices(process.device or request.device)[0].type == "cpu"
        if on_cpu and (process.quantize or request.quantize) == "nf4":
            nf4_kernels()


def _planner(request: PrepareRequest, model: Architecture) -> MemoryPlanner:
    names = sorted({process.device or request.device for process in (*request.nodes, *request.workers)})
    devices = [device for name in names for device in list_devices(name, packed=model.packed)]
    free = {device: free_bytes(device) + imported_bytes(device) for device in devices}
    draft = (
        Architecture(open_source(request.draft_model)) if request.draft_model and request.workers else None
    )
    return MemoryPlanner(request, model, free, draft)


def _with_sizes(plan: MachinePlan, source: WeightSource, shards: Iterable[str]) -> MachinePlan:
    return plan.model_copy(update={"download_bytes": sum(map(source.shard_bytes, shards))})


def _all_blocks(model: Architecture) -> range:
    return range(model.num_blocks)


def _all_shards(model: Architecture) -> list[str]:
    return sorted(model.embedding_and_head_shards() | model.block_shards(_all_blocks(model)))


def _download_whole(model: Architecture) -> None:
    model.checkpoint.fetch_tokenizer()
    for shard in _all_shards(model):
        model.checkpoint.require(shard)


def _open(request: PrepareRequest) -> tuple[Architecture | PoolingSource, ModelDownloader | None]:
    """A model has a downloader if its files are shared among the machines of a cluster."""
    params = request.enrolment
    if params and params.gateway:
        return _open_on_joiner(request, params)
    source = open_source(request.model, request.revision, request.model_folder)
    if pooling := _whole_pooling_model(request, source):
        return pooling, None
    return _open_on_gateway(source, params) if params else (Architecture(source), None)


def _whole_pooling_model(request: PrepareRequest, source: WeightSource) -> PoolingSource | None:
    """An embedding model that is saved as a language model can still be split, as a chat model, where it has to be."""
    if request.local or not can_generate(source):
        return as_pooling_model(source)
    try:
        pooling = as_pooling_model(source)
    except StartupError as error:
        _log.warning("%s; it is served as a chat model", error)
        return None
    named = request.blocks or any(node.blocks for node in request.nodes) or not request.nodes
    if (
        pooling
        and request.task != "pull"
        and (named or not offer_pooling_model(request, pooling).workers_fit)
    ):
        _log.warning("%s is split, so it is served as a chat model, without its own pooling", request.model)
        return None
    return pooling


def _open_on_gateway(source: WeightSource, params: JoinParams) -> tuple[Architecture, ModelDownloader]:
    """The gateway's machine writes the manifest."""
    store, model = params.shelf, Architecture(source)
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
