import json
import re
import shlex

import pytest
import torch

from petalgate.cluster.span_assignment import choose_spans
from petalgate_common.cluster.messages import BlockClaim, MachineInfo
from petalgate_common.config.launch_settings import PlanSettings
from petalgate_common.config.provision_messages import PrepareRequest, ResourceRequest
from petalgate_common.errors import StartupError
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.provision.plan import print_plan
from petalgate_worker.provision.sizing import MemoryPlanner
from tests.support.cluster import flags
from tests.support.gguf import as_gguf
from tests.support.models import SMOL
from tests.support.processes import PETALGATE

# 32 blocks of 218 million weights, and 1.05 billion in the embedding and the head.
EIGHT_BILLION = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


@pytest.fixture
def plan(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(EIGHT_BILLION))

    def plan(memory, **options):
        print_plan(PlanSettings(memory=memory, **{"model": str(tmp_path), "device": "cuda", **options}))
        return capsys.readouterr().out

    return plan


def commands(output):
    return re.findall(r"(up|join) .*--blocks (\S+)", output)


def context(output):
    return int(re.search(r"a context of ([\d,]+)", output)[1].replace(",", ""))


def test_spans_follow_the_memory_that_the_workers_leave(plan):
    assert commands(plan("24G,16G,8G")) == [("up", "0:14"), ("join", "14:27"), ("join", "27:32")]


@pytest.mark.parametrize(
    ("memory", "options", "held"),
    [
        ("80G,16G", {}, [("up", "0:32")]),
        ("16G,80G", {}, [("up", "none"), ("join", "0:32")]),
        ("24G,16G", {"max_context": 8192}, [("up", "0:32")]),
    ],
)
def test_a_machine_that_adds_no_context_gets_no_blocks(plan, memory, options, held):
    output = plan(memory, **options)
    assert commands(output) == held
    assert ("(not needed)" in output) == (len(held) == 1)
    assert context(output) == options.get("max_context", 131072)


def test_the_processes_themselves_are_counted(plan):
    with pytest.raises(StartupError, match=r"does not fit.* The processes take .* on each other machine"):
        plan("900M,250M,250M", model=SMOL, device="cpu")
    # On a GPU each has a context of 500 MiB, and a step of 2,048 tokens has 368 MiB of activations.
    # A dequantised tile takes 64 MiB, and graphs and workspaces 256.
    assert re.search(r" 1\.2 GiB .* join --blocks \S+ --max-memory 7004M", plan("24G,8G"))


def test_joins_that_choose_their_own_blocks_arrive_at_the_plan(plan):
    model, request = Architecture(open_source(SMOL)), PrepareRequest(workers=(), max_memory="250M")
    planner = MemoryPlanner(request, model, {torch.device("cpu"): 2**40})
    most = planner.most_blocks()
    first, second = (
        BlockClaim(machine=letter * 16, num_blocks=most, context_lengths=planner.context_lengths(most))
        for letter in "bc"
    )
    machines = [MachineInfo(id="a" * 16, spans=[(0, 14)])]
    assert choose_spans(first, 30, machines, {}) == {first.machine: (14, 26)}
    assert planner.context_length(range(14, 26)) == 2496
    machines.append(MachineInfo(id=first.machine, spans=[(14, 26)]))
    spans = choose_spans(second, 30, machines, {first.machine: first})
    assert spans == {first.machine: (14, 22), second.machine: (22, 30)}

    # The same limits, on machines that also have room for their processes.
    head = MemoryPlanner(PrepareRequest(workers=[ResourceRequest()] * 2), model, planner.free)
    sizes = [
        head.overhead_bytes(range(14)) + 900 * 2**20,
        *[planner.overhead_bytes(range(8)) + request.max_memory] * 2,
    ]
    output = plan(sizes, model=SMOL, device="cpu")
    assert commands(output) == [("up", "0:14"), ("join", "14:22"), ("join", "22:30")]
    assert context(output) == planner.context_length(range(14, 22)) == 6048


def test_a_gguf_file_is_planned_as_it_is_stored(plan, tiny):
    path = str(as_gguf(tiny, "Q8_0"))
    assert set(re.findall(r"--quantize (\w+)", plan("4G", model=path))) == {"none"}
    with pytest.raises(StartupError, match="--quantize is for unquantised safetensors"):
        plan("4G", model=path, quantize="int8")


def test_the_kv_type_sets_the_context(plan):
    # A key takes 256 bytes in 16 bits, and 132 in int8 with its scale.
    plain, wide, narrow = (plan("21G", kv_dtype=kind) for kind in ("auto", "float32", "int8"))
    assert context(wide) == pytest.approx(context(plain) / 2, abs=16)
    assert context(narrow) == pytest.approx(context(plain) * 256 / 132, abs=32)
    assert "--kv-dtype int8" in narrow


def test_a_draft_model_and_its_cache_are_counted_for_each_worker(plan, tmp_path):
    (draft := tmp_path / "draft").mkdir()
    (draft / "config.json").write_text(json.dumps(EIGHT_BILLION | {"num_hidden_layers": 2}))
    block, embedding_and_head, token = 218_112_000 * 2, 128256 * 4096 * 4, 4096
    output = plan("34G", draft_model=str(draft))
    limit = int(re.search(r"--max-memory (\d+)M", output)[1]) * 2**20
    spare = limit - 32 * block - 2 * embedding_and_head - 2 * (2 * block + embedding_and_head)
    assert 0.8 * spare / (36 * token) > 32768
    assert context(output) == pytest.approx((0.8 * spare - 32768 * 4 * token) / (32 * token), abs=17)


@pytest.mark.parametrize(
    ("memory", "options", "chosen"),
    [
        ("24G", {}, "bfloat16 --quantize none"),
        ("8G,8G", {}, "bfloat16 --quantize int8"),
        ("8G", {"workers": 1}, "bfloat16 --quantize nf4"),
        ("24G", {"quantize": "nf4"}, "bfloat16 --quantize nf4"),
        ("64G", {"device": "cpu"}, "float32 --quantize none"),
    ],
)
def test_the_most_exact_type_that_fits_is_chosen(plan, memory, options, chosen):
    assert f"It fits with --dtype {chosen}," in plan(memory, **options)


@pytest.mark.parametrize("memory", ["6G", "3G,100G"])
def test_a_model_that_does_not_fit(plan, memory):
    with pytest.raises(StartupError, match=r"does not fit.* 3\.9 GiB of that for 2 workers on the first"):
        plan(memory)


def test_plan_gets_no_weights_and_predicts_the_context_that_its_command_then_gives(launch, hub, plan, tiny):
    options = {"device": "cpu", "workers": 1, "dtype": "float32", "quantize": "none"}
    left = int(re.search(r"--max-memory (\d+)M", plan("4G", model=str(tiny), **options))[1])
    words = ["zoo/tiny", *flags({"memory": f"{4096 - left + 2}M", **options})]
    process = launch.run([PETALGATE, "plan", *words], hub.env)
    assert process.wait() == 0
    assert hub.downloads == ["config.json"]
    command = shlex.split(re.search(r"  (up .*)", process.log)[1])
    up = launch.run(
        [PETALGATE, *command, *flags({"model": tiny, "device": "cpu", "port": 0, "logdir": "logs"})]
    )
    assert up.wait_for_log(r"the context length is (\S+) tokens")[1] == f"{context(process.log):,}"
    assert context(process.log) < 4096
