"""Tiny models through the whole engine on the GPU's code path, beside plain transformers on the CPU."""

import functools
from unittest import mock

import pytest
import torch

from petalgate_common.errors import StartupError
from petalgate_worker.model import runner as runner_module
from petalgate_worker.model.block_formats import FLOAT_FORMATS
from petalgate_worker.model.device import Placement, choose_dtype
from petalgate_worker.model.gpu import graphs
from petalgate_worker.model.gpu.faults import DeviceLostError
from petalgate_worker.model.kernels import gpu_elementwise
from petalgate_worker.model.kernels.checks import largest_error
from petalgate_worker.model.kernels.triton_src import attention, elementwise, matmul, recurrent
from petalgate_worker.model.kv_cache import span_cache
from petalgate_worker.model.rows import Outcome, Row
from petalgate_worker.model.runner import StepInput
from petalgate_worker.model.static_step import StaticSteps
from tests.kernels.local_engine import LocalEngine
from tests.support.families import FAMILIES, family_model
from tests.support.gguf import mixed_gguf
from tests.support.models import reference
from tests.support.runner import SplitModel

# The first outgrows the windows and a step, and its reply crosses the edge of a page.
PROMPTS = [list(range(10, 56)), [7, 8, 9]]
FORK = [*PROMPTS[0][:40], 3, 4]
KINDS = {
    "llama3": "full attention",
    "gemma2": "windows and soft caps",
    "gpt_oss": "sinks and experts",
    "llama4": "chunks",
    "deepseek_v3": "latents",
    "gemma4": "another layer's KV",
    "qwen3_5": "the delta rule",
    "nemotron_h": "Mamba 2",
}


@pytest.fixture
def placement(device):
    return Placement(device, choose_dtype("auto", device, "gemma"))


def assert_greedy(model, sequences, dtype):
    """Exactly in float32. In 16 bits a router or the head may turn a near-tie, so most must be nearly the best."""
    shortfalls = []
    for sequence in sequences:
        logits = reference(model).logits(sequence.tokens[:-1])[sequence.prompt_length - 1 :]
        chosen = logits.gather(1, torch.tensor(sequence.tokens[sequence.prompt_length :])[:, None])[:, 0]
        shortfalls += ((logits.amax(1) - chosen) / logits.std(1)).tolist()
    if dtype == torch.float32:
        assert max(shortfalls) == 0
    assert sum(each < 0.3 for each in shortfalls) >= 0.8 * len(shortfalls)


@pytest.mark.parametrize("family", KINDS, ids=KINDS.values())
def test_each_kind_of_cache_gives_transformers_tokens(family, zoo, placement, kernels, monkeypatch):
    engine, sizes, run = LocalEngine(model := family_model(zoo, family), placement), [], StaticSteps.run

    def noting(self, size, hidden, arrays):
        sizes.append((size, len(hidden)))
        return run(self, size, hidden, arrays)

    monkeypatch.setattr(StaticSteps, "run", noting)
    sequences = engine.generate(PROMPTS, [FORK], count=4)
    assert_greedy(model, sequences, placement.dtype)
    assert [each.generated for each in sequences] == [4] * 3
    assert sequences[2].cached_tokens >= 32
    assert not kernels.left_out
    assert {"attention", "graphs"} <= set(kernels.in_use)
    assert len(sizes) >= 6
    assert any(size > tokens for size, tokens in sizes)


@pytest.mark.parametrize(("quantize", "kv_dtype"), [("none", "auto"), ("int8", "int8")])
def test_16_bits_give_nearly_the_same_tokens(quantize, kv_dtype, zoo, device, kernels):
    dtype = choose_dtype("auto", device) if device.type == "cuda" else torch.float16
    model = zoo.get("two-mixtral", "mixtral", num_hidden_layers=2, num_local_experts=4)
    engine = LocalEngine(model, Placement(device, dtype, None, quantize, kv_dtype))
    assert_greedy(model, engine.generate(PROMPTS, count=5), dtype)
    assert not kernels.left_out
    assert ({"matmul INT8", "experts INT8"} <= set(kernels.in_use)) == (quantize == "int8")


def test_a_gguf_file_gives_the_logits_of_its_plain_form(zoo, placement, kernels):
    def logits():
        split = SplitModel(mixed_gguf(zoo), placement.dtype, "auto", placement.device)
        return split.logits([PROMPTS[0][:19]], [18])

    fast = logits()
    assert {"matmul Q4_K", "matmul Q5_0", "matmul Q6_K", "matmul Q8_0", "graphs"} <= set(kernels.in_use)
    kernels.__init__()
    kernels.excluded = ("matmul", "attention", "norm", "gate")
    assert largest_error([(fast, logits())]) < (5e-3 if placement.dtype == torch.float32 else 0.15)
    assert not kernels.in_use


def test_dividing_the_memory_anew_keeps_every_sequence(zoo, placement, monkeypatch):
    # No pool gets a spare unit, so the tensors move whenever one grows.
    monkeypatch.setattr(span_cache.SpanCache, "_shares", lambda *_: [0] * 3)
    model = family_model(zoo, "qwen3_5")
    engine = LocalEngine(model, placement)
    before = engine.runner._cache.version
    assert_greedy(model, engine.generate([PROMPTS[1]], [*PROMPTS, [5, 6]], count=3), placement.dtype)
    assert engine.runner._cache.version > before + 1


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5"])
def test_rejected_drafts_and_parts_of_a_span_give_transformers_logits(family, zoo, placement):
    engine, prompt = LocalEngine(model := family_model(zoo, family), placement), PROMPTS[0][:30]

    def check(sequence, ids, start, reserve, spans):
        row = Row(sequence, start, len(ids) - start, len(ids) - start, reserve=reserve)
        hidden = engine.ends.embed(ids[start:], [row])
        for owner, span in enumerate(spans):
            ((_, hidden),) = engine.runner.run([StepInput(owner, [row], hidden)], span)
        error = largest_error([(engine.ends.logits(hidden).cpu(), reference(model).logits(ids)[start:])])
        assert error < (1e-3 if placement.dtype == torch.float32 else 0.15)

    for sequence, spans in enumerate(([range(4)], [range(1), range(1, 4)])):
        check(sequence, prompt, 0, 30, spans)
        # Of three draft tokens, which reach a new page, the first is accepted.
        check(sequence, [*prompt, 5, 6, 7, 8], 30, 31, spans)
        check(sequence, [*prompt, 5, 6, 9], 32, 33, spans)


class Broken:
    """A kernel whose every launch goes wrong."""

    def __init__(self, kernel, fault):
        self.kernel, self.fault = kernel, fault

    def __getitem__(self, grid):
        if self.fault == "raises":
            raise RuntimeError("ptxas fatal: unknown target")
        # It leaves out a part of its work.
        return self.kernel[(max(grid[0] - 1, 0), *grid[1:])]


@pytest.fixture
def hybrid(zoo, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return zoo.get("two-hybrid", **FAMILIES["qwen3_next"] | layers)


@pytest.mark.parametrize(
    ("module", "name", "fault", "left_out", "reason"),
    [
        (attention, "attend", "differs", "attention", "differs from the plain form"),
        (matmul, "matmul", "raises", "experts F16", "ptxas fatal"),
        (recurrent, "scan", "differs", "recurrent scan", "differs from the plain form"),
        (elementwise, "gate", "raises", "gate", "ptxas fatal"),
    ],
    ids=["attention", "experts", "scan", "gate"],
)
def test_a_broken_kernel_is_left_out_and_the_model_serves(
    module, name, fault, left_out, reason, hybrid, placement, kernels, monkeypatch, caplog
):
    left_out = left_out.replace("F16", FLOAT_FORMATS[placement.dtype].name)
    monkeypatch.setattr(module, name, Broken(getattr(module, name), fault))
    engine = LocalEngine(hybrid, placement)
    assert reason in kernels.problems[left_out]
    assert f"the GPU kernel {left_out} is left out" in caplog.text
    assert set(kernels.left_out) <= {left_out, "graphs"}
    assert_greedy(hybrid, engine.generate(PROMPTS, count=3), placement.dtype)


def test_a_graph_that_replays_stale_inputs_is_left_out(hybrid, placement, kernels, monkeypatch):
    monkeypatch.setattr(
        graphs.GraphRecorder, "record", lambda _, function: function() is None or (lambda: None)
    )
    engine = LocalEngine(hybrid, placement)
    assert kernels.left_out == ["graphs"]
    assert_greedy(hybrid, engine.generate(PROMPTS, count=3), placement.dtype)


def test_verdicts_are_kept_but_not_those_of_a_failed_build(device, kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    working = elementwise.gate

    def in_a_new_process(kernel, width):
        kernels.__init__()
        monkeypatch.setattr(elementwise, "gate", kernel)
        return gpu_elementwise.can_gate(torch.ones(1, width, device=device), gelu=False)

    failing = Broken(working, "raises")
    assert [in_a_new_process(each, 8) for each in (failing, working, failing)] == [False, True, True]
    assert [in_a_new_process(each, 6) for each in (Broken(working, "differs"), working)] == [False, False]


def test_a_kernel_that_kills_the_device_is_not_tried_again(device, kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    check = functools.partial(gpu_elementwise.can_gate, torch.ones(1, 8, device=device), gelu=False)
    with monkeypatch.context() as dead, pytest.raises(DeviceLostError):
        dead.setattr(elementwise, "gate", broken := Broken(None, "raises"))
        dead.setattr(torch.cuda, "is_initialized", lambda: True)
        dead.setattr(torch.cuda, "synchronize", lambda: broken[1])
        check()
    assert not check()
    assert "fatal CUDA error" in kernels.problems["gate"]


def test_the_cache_takes_what_the_trial_step_leaves(hybrid, placement, monkeypatch):
    monkeypatch.setattr(runner_module, "room_for_cache", lambda _: 2**18)
    runner = LocalEngine(hybrid, placement, kv_bytes=2**30).runner
    assert 2**17 < runner.layout.bytes_for(runner.capacity_tokens) <= 2**18
    monkeypatch.setattr(runner_module, "room_for_cache", lambda _: 0)
    with pytest.raises(StartupError, match="too little memory"):
        LocalEngine(hybrid, placement)


def test_no_room_for_the_trial_step_names_the_option(hybrid, placement, monkeypatch):
    monkeypatch.setattr(
        runner_module.ModelRunner, "_time_scratch_step", mock.Mock(side_effect=torch.OutOfMemoryError)
    )
    with pytest.raises(StartupError, match="a step of 32 tokens; lower --max-step-tokens"):
        LocalEngine(hybrid, placement)


@pytest.mark.cuda
def test_a_real_lack_of_memory_fails_one_step(hybrid, placement, monkeypatch):
    engine = LocalEngine(hybrid, placement)
    step = StepInput(0, [Row(0, 0, 20, 1)], engine.ends.embed([1] * 20))
    with monkeypatch.context() as greedy:
        greedy.setattr(engine.runner, "_forward", lambda states, *_: states.new_empty(2**42))
        assert engine.runner.run([step], engine.runner.span)[0].answers[0].outcome is Outcome.FULL
    assert_greedy(hybrid, engine.generate(PROMPTS, count=3), placement.dtype)
