import json

import gguf
import pytest
import torch

from petalgate_common.config.provision_messages import PrepareRequest, ResourceRequest
from petalgate_common.config.settings import ModelSettings
from petalgate_common.errors import StartupError
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement
from petalgate_worker.model.footprint import Footprint
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from petalgate_worker.provision.sizing import MemoryPlanner, most_blocks_within
from tests.support.gguf import as_gguf

MIB = 2**20
CPU = Placement(torch.device("cpu"), torch.float32)
# Of the tiny model, in float32.
BLOCK_BYTES, EMBEDDING_AND_HEAD_BYTES, TOKEN_BYTES = 123_392, 163_840, 256


@pytest.fixture(scope="module")
def model(tiny):
    return Architecture(SafetensorsSource(str(tiny)))


def sizing(model, free=2**33, **options):
    return MemoryPlanner(PrepareRequest(**{"workers": (), **options}), model, {CPU.device: free})


def test_max_memory_covers_weights_and_caches_and_free_memory_also_the_processes(model):
    limit = 4 * BLOCK_BYTES + 2 * 1024 * 4 * TOKEN_BYTES
    assert sizing(model, max_memory=limit).context_length(range(4)) == 1024
    assert sizing(model, free=limit).context_length(range(4)) == 0
    overhead = sizing(model).overhead_bytes(range(4))
    assert overhead > 300 * MIB
    assert sizing(model, free=limit + overhead).context_length(range(4)) == 1024


def test_a_longer_step_leaves_less_memory(model):
    short, long = (sizing(model, max_step_tokens=n).allocate(range(4)).nodes[0] for n in (256, 8192))
    # At least the MLP's two expanded states.
    assert short.max_memory - long.max_memory > (8192 - 256) * 2 * 96 * 4


def test_spans_with_different_kv_types_get_the_same_context(model):
    nodes = ResourceRequest(blocks="0:2"), ResourceRequest(blocks="2:4", kv_dtype="float16")
    limit = 4 * BLOCK_BYTES + 2 * 1024 * 3 * TOKEN_BYTES
    machine = sizing(model, nodes=nodes, max_memory=limit)
    wide, narrow = (share.max_memory - 2 * BLOCK_BYTES for share in machine.allocate(range(0)).nodes)
    assert (wide, machine.context_length(range(0))) == (2 * narrow, 1024)


def test_a_span_of_recurrent_layers_gets_room_for_its_state_beside_one_of_attention(tmp_path):
    layer_types = ["linear_attention"] * 3 + ["full_attention"]
    config = {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "layer_types": layer_types}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = Architecture(SafetensorsSource(str(tmp_path)))
    cache = model.cache_layout(range(4), torch.float32)
    limit = model.block_bytes(range(4), torch.float32) + 2 * cache.bytes_for(1024 + 16)
    nodes = ResourceRequest(blocks="0:3"), ResourceRequest(blocks="3:4")
    assert 1024 <= sizing(model, nodes=nodes, max_memory=limit).context_length(range(0)) <= 1024 + 16


def test_mapped_tensors_count_once_on_a_machine_and_their_cache_is_16_bit(tiny):
    path = as_gguf(tiny, "Q8_0")
    tensors = gguf.GGUFReader(path).tensors
    matrices = sum(int(tensor.n_bytes) for tensor in tensors if len(tensor.shape) == 2)
    # Each replica has its own copy of the blocks' norms.
    weights = matrices + 3 * 4 * 2 * 64 * 4
    options = {
        "replicas": 3,
        "workers": [ResourceRequest()] * 2,
        "max_memory": weights + 2 * 3 * 512 * 2 * TOKEN_BYTES,
    }
    machine = sizing(Architecture(open_source(str(path))), **options)
    assert (machine.weight_bytes(range(4)), machine.context_length(range(4))) == (weights, 512)


def test_a_span_of_unknown_place_is_sized_by_the_heaviest_blocks(tmp_path):
    config = {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 6,
        "mlp_only_layers": [0, 1, 4, 5],
        "num_experts": 8,
    }
    shape = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "moe_intermediate_size": 64,
        "num_attention_heads": 4,
    }
    (tmp_path / "config.json").write_text(json.dumps(config | shape))
    model = Architecture(SafetensorsSource(str(tmp_path)))
    limit = int(model.block_bytes(range(2, 4), torch.float32) / 0.7)
    assert model.block_bytes(range(3), torch.float32) < 0.7 * limit
    assert most_blocks_within(limit, model, CPU, ModelSettings()) == 2
    assert sizing(model, max_memory=limit).most_blocks() == 2


@pytest.mark.parametrize(("local", "tokens"), [(False, 2048), (True, 1024)])
def test_a_draft_models_cache_comes_out_of_the_workers_memory(model, local, tokens):
    span = range(4 * local)
    weights = (4 + len(span)) * BLOCK_BYTES + 2 * EMBEDDING_AND_HEAD_BYTES
    settings = ModelSettings(max_memory=weights + 2 * 2048 * 4 * TOKEN_BYTES)
    footprint = Footprint.measure(model, span, CPU, settings, worker=True, draft=model)
    assert footprint.own_caches(settings) == (local * tokens * 4 * TOKEN_BYTES, tokens)


def test_a_max_memory_that_leaves_out_only_the_draft_model_is_accepted_with_a_warning(model, caplog):
    def caches(limit):
        settings = ModelSettings(max_memory=limit)
        return Footprint.measure(model, range(4), CPU, settings, worker=True, draft=model).own_caches(
            settings
        )

    weights = 4 * BLOCK_BYTES + EMBEDDING_AND_HEAD_BYTES
    assert caches(weights + 2**17).kv_bytes == 2**16
    assert "beyond --max-memory" in caplog.text
    with pytest.raises(StartupError, match="too little memory"):
        caches(weights - 1)
