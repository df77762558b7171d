import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from petalgate_common.config.provision_messages import PrepareRequest, ResourceRequest
from petalgate_common.errors import StartupError
from petalgate_worker.engine.sampling.metadata import SamplingMetadata, SamplingParams
from petalgate_worker.engine.sampling.sampler import Sampler
from petalgate_worker.model import device as device_module
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement, choose_dtype, list_devices
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.gpu import cards
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from petalgate_worker.model.rows import Row
from petalgate_worker.model.runner import ModelRunner, StepInput
from petalgate_worker.provision.sizing import MemoryPlanner
from tests.support.models import VOCAB_SIZE

GIB = 2**30
META = torch.device("meta")


class OneDevice(TorchDispatchMode):
    """`meta` alone lets a product of tensors on different devices pass."""

    def __init__(self):
        super().__init__()
        self.calls = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        # CUDA, too, takes a scalar from the CPU.
        devices = {tensor.device for tensor in tensors if tensor.dim()}
        assert len(devices) <= 1, f"{function} mixes {devices}"
        self.calls.add(function.overloadpacket.__name__)
        if function.overloadpacket.__name__ in ("_local_scalar_dense", "is_nonzero", "item"):
            return False
        return function(*args, **(kwargs or {}))


def test_the_check_catches_a_mixed_product():
    with pytest.raises(AssertionError, match="mixes"), OneDevice():
        torch.ones(2, 2) @ torch.ones(2, 2, device=META)


@pytest.mark.parametrize(("dtype", "quantize"), [(torch.float32, "none"), (torch.bfloat16, "int8")])
def test_a_step_mixes_no_devices(zoo, dtype, quantize):
    architecture = Architecture(SafetensorsSource(str(zoo.get("sliding", "mistral", sliding_window=24))))
    placement = Placement(META, dtype, quantize=quantize)
    head = EmbeddingAndHead(architecture, placement)
    runner = ModelRunner(architecture, range(4), placement, 2**24)
    sampler = Sampler(VOCAB_SIZE, META)
    penalised = SamplingParams(repetition_penalty=2, presence_penalty=1, logit_bias=((1, 1.0),))
    samplings = [
        SamplingParams(0),
        SamplingParams(0.7, top_p=0.9),
        SamplingParams(top_k=5, min_p=0.1),
        penalised,
    ]
    steps = [
        [Row(1, 0, 40, 1), Row(2, 0, 3, 1), Row(3, 0, 1, 1), Row(4, 0, 3, 1)],
        [Row(1, 40, 1, 1), Row(9, 5, 1, 1), Row(5, 20, 30, 1, parent=1), Row(2, 2, 1, 1), Row(3, 1, 1, 1)],
    ]
    with OneDevice() as mode:
        for rows in steps:
            # The second comes as from the network: on the CPU, and in another type.
            count = sum(row.length for row in rows)
            hidden = (
                head.embed([1] * count) if rows is steps[0] else torch.zeros(count, 64, dtype=torch.float16)
            )
            ((_, hidden),) = runner.run([StepInput(0, rows, hidden)], range(4))
            tokens = sampler.sample(
                head.logits(hidden),
                [SamplingMetadata(sampling, 0, 1, [1, 2], [3], bytes(VOCAB_SIZE)) for sampling in samplings],
            )
    assert (tokens.device, tokens.shape) == (META, (4,))
    assert {"index_copy_", "index_select", "topk"} <= mode.calls


def test_a_missing_device_is_an_error():
    with pytest.raises(StartupError, match="--device cuda:99 is missing"):
        list_devices("cuda:99")


def planner(tiny, free, nodes=2, workers=2, **options):
    resources = [ResourceRequest()] * nodes if isinstance(nodes, int) else nodes
    request = PrepareRequest(
        model=str(tiny),
        dtype="float32",
        nodes=resources,
        workers=[ResourceRequest()] * workers,
        local=not nodes,
        **options,
    )
    return MemoryPlanner(
        request,
        Architecture(SafetensorsSource(str(tiny))),
        {torch.device(d): size for d, size in free.items()},
    )


def plan(tiny, free, **options):
    return planner(tiny, free, **options).allocate(range(4))


def test_up_spreads_nodes_over_gpus_and_divides_their_memory(tiny):
    free = {"cuda:0": 8 * GIB, "cuda:1": 8 * GIB}
    result = plan(tiny, free, nodes=4, workers=2)
    assert [node.blocks for node in result.nodes] == [(0, 1), (1, 2), (2, 3), (3, 4)]
    assert [node.device for node in result.nodes] == ["cuda:0", "cuda:1"] * 2
    for device, size in free.items():
        limits = [process.max_memory for process in result.nodes + result.workers if process.device == device]
        assert 0.65 * size < sum(limits) < size


def test_workers_that_hold_the_blocks_share_the_memory(tiny):
    result = plan(tiny, {"cpu": 64 * GIB}, nodes=0, workers=2, max_memory="2G")
    assert [worker.max_memory for worker in result.workers] == [GIB, GIB]


def test_replicas_and_uneven_spans(tiny):
    result = plan(tiny, {"cpu": 8 * GIB}, nodes=3, replicas=2)
    assert [node.blocks for node in result.nodes] == [(0, 1), (0, 1), (1, 2), (1, 2), (2, 4), (2, 4)]


def test_a_node_can_name_its_blocks_its_device_and_its_memory(tiny):
    resources = [
        ResourceRequest(blocks="0:3", device="cuda:1", max_memory="1G"),
        ResourceRequest(blocks="3:4", device="cuda:1"),
    ]
    first, second = plan(tiny, {"cuda:0": 8 * GIB, "cuda:1": 4 * GIB}, nodes=resources, max_memory="3G").nodes
    assert (first.blocks, first.device, first.max_memory) == ((0, 3), "cuda:1", GIB)
    assert (second.blocks, second.device, second.max_memory) == ((3, 4), "cuda:1", 2 * GIB)


@pytest.mark.parametrize(("room_in_blocks", "count"), [(1, 0), (1.5, 1), (4, 2), (4.5, 3), (100, 4)])
def test_a_machine_takes_the_blocks_that_fit_in_70_percent_of_its_memory(tiny, room_in_blocks, count):
    architecture = Architecture(SafetensorsSource(str(tiny)))
    room = int(room_in_blocks * architecture.block_bytes(range(1), torch.float32))
    assert planner(tiny, {"cpu": GIB}, workers=0, max_memory=room).most_blocks() == count
    head_bytes = architecture.embedding_and_head_size(torch.float32).total_bytes
    assert planner(tiny, {"cpu": GIB}, workers=3, max_memory=room + 3 * head_bytes).most_blocks() == count


@pytest.mark.parametrize(
    ("options", "message"), [({"nodes": 5}, "--nodes can be 4"), ({"max_memory": "1K"}, "too little memory")]
)
def test_a_plan_that_cannot_work_is_refused(tiny, options, message):
    with pytest.raises(StartupError, match=message):
        plan(tiny, {"cpu": 8 * GIB}, **options)


def test_a_node_for_each_card_takes_blocks_by_its_memory(tiny):
    result = plan(tiny, {"cuda:0": 8 * GIB, "cuda:1": 24 * GIB}, nodes=2, workers=1)
    assert [(node.device, node.blocks) for node in result.nodes] == [("cuda:1", (0, 3)), ("cuda:0", (3, 4))]
    result = plan(tiny, {"cuda:0": 2 * GIB, "cuda:1": 2 * GIB, "cuda:2": 80 * GIB}, nodes=3, workers=1)
    assert [node.blocks for node in result.nodes] == [(0, 2), (2, 3), (3, 4)]


CU126 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def install(monkeypatch):
    """Makes torch report cards of these capabilities, and a build for these targets."""

    def install(built, *capabilities):
        def card_of(device):
            return cards.Card("Card", capabilities[device.index], 1, 1)

        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(built))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
        monkeypatch.setattr(cards, "_start_triton", lambda: None)
        for module in (cards, device_module):
            monkeypatch.setattr(module, "card_of", card_of)

    return install


@pytest.mark.parametrize(
    ("built", "packed", "indexes"),
    [(CU130, False, [2, 3, 4]), (CU126, False, [0, 1, 2]), (CU126, True, [1, 2]), ([], False, [None])],
)
def test_auto_takes_the_cards_that_this_torch_can_use(install, built, packed, indexes):
    install(built, (6, 1), (7, 0), (8, 9), (12, 0), (13, 0))
    assert [device.index for device in list_devices("auto", packed=packed)] == indexes


def test_a_card_without_kernels_takes_packed_weights_only_if_asked(install):
    install(CU126, (6, 1))
    assert [list_devices(asked, packed=True)[0].type for asked in ("auto", "cuda")] == ["cpu", "cuda"]
    install(CU130, (6, 1))
    with pytest.raises(StartupError, match=r"no code for the Card \(sm_61\); fix that"):
        list_devices("cuda")


def test_gemma_never_gets_float16(install):
    install(CU126, (7, 5), (8, 0))
    chosen = [
        choose_dtype("auto", torch.device("cuda", i), kind)
        for i in (0, 1)
        for kind in ("llama", "gemma3_text")
    ]
    assert chosen == [torch.float16, torch.float32, torch.bfloat16, torch.bfloat16]
