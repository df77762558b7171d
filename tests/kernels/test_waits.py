"""A decoding step's waits for the device and its copies depend neither on its layers nor on its sequences."""

import pytest
import torch

from petalgate_worker.engine.generation import Generation
from petalgate_worker.engine.request import Prompt, Request
from petalgate_worker.engine.sampling.metadata import SamplingMetadata, SamplingParams
from petalgate_worker.engine.sampling.output_head import HeadInput, OutputHead
from petalgate_worker.engine.sampling.sampler import Sampler
from petalgate_worker.model.device import Placement, choose_dtype
from petalgate_worker.model.gpu.cards import no_emulation
from petalgate_worker.model.rows import Row
from petalgate_worker.model.runner import StepInput
from petalgate_worker.node.step_queue import QueuedStep, StepQueue
from tests.kernels.local_engine import LocalEngine
from tests.kernels.traffic import Traffic
from tests.support.families import FAMILIES

SAMPLING = SamplingParams(0.8, 0.9, 50, 1, 0.01, 0.1, 0.1, 1.1, ((5, 1.0),))
ONE_EACH_WAY = {"copies in": 1, "copies out": 1, "waits": 1}


def engine_with(layers, family, zoo, device):
    config = FAMILIES[family] | {"num_hidden_layers": layers}
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][:2] * (layers // 2)
    return LocalEngine(
        zoo.get(f"{family}-{layers}", **config), Placement(device, choose_dtype("auto", device))
    )


def node_step(engine, sequences):
    """The second token of each sequence, from the network's bytes to the network's bytes."""
    runner = engine.runner
    for position in (0, 1):
        step = StepInput(0, [Row(i, position, 1, 1) for i in range(sequences)], torch.randn(sequences, 64))
        with Traffic(step.hidden).watching() as counts:
            StepQueue(runner, None, 32)._run([QueuedStep(step, runner.span, None, None)])
    runner.release(0)
    return counts


@pytest.mark.parametrize("family", ["llama3", "gpt_oss", "deepseek_v3", "qwen3_next"])
def test_a_nodes_step_has_one_copy_in_and_one_out(family, zoo, device):
    for layers in (2, 4):
        engine = engine_with(layers, family, zoo, device)
        assert [node_step(engine, sequences) for sequences in (1, 5)] == [ONE_EACH_WAY] * 2
    # Also without a graph, which would hide its own.
    engine.runner._static = None
    assert node_step(engine, 3) == ONE_EACH_WAY


def test_the_count_sees_the_plain_forms_wait_in_every_layer(zoo, device, kernels):
    kernels.excluded = ("experts", "graphs")
    waits = [node_step(engine_with(layers, "mixtral", zoo, device), 2)["waits"] for layers in (2, 4)]
    assert 1 < waits[0] < waits[1]


def test_sampling_waits_once_for_any_batch(zoo, device):
    engine = engine_with(2, "llama3", zoo, device)
    head = OutputHead(engine.ends, engine.architecture.vocab_size)
    for count in (1, 9):
        request = Request("", (Prompt((1, 2, 3), 5),), SAMPLING, 0, n=count)
        sequences, hidden = Generation(request, engine.tokenizer, None).sequences, torch.randn(count, 64)
        with Traffic(hidden).watching() as counts:
            outputs = head.run(hidden, [HeadInput(each, i, 2, 1, []) for i, each in enumerate(sequences)])
        assert [len(each.tokens) for each in outputs] == [1] * count
        # The states, the penalties and the options.
        assert counts == {"copies in": 3, "copies out": 1, "waits": 1}


def test_a_seed_gives_the_tokens_that_it_gives_on_a_cpu(device):
    options = [
        SAMPLING,
        SamplingParams(0),
        SamplingParams(top_p=0.3),
        SamplingParams(2, top_p=1e-9),
        SamplingParams(),
    ]
    metadata = [SamplingMetadata(options[i % 5], i, 2, [4, 5, 5], [i]) for i in range(100)]
    logits = 2 * torch.randn(100, 1000, generator=torch.Generator().manual_seed(0))
    with no_emulation():
        expected = Sampler(1000, torch.device("cpu")).sample(logits.clone(), metadata)
    assert Sampler(1000, device).sample(logits.to(device), metadata).tolist() == expected.tolist()
