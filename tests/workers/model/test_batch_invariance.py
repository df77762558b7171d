"""With packed weights, a token's logits have the same bits however its sequence is cut and batched."""

import itertools

import pytest
import torch

from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.rows import Row
from petalgate_worker.model.runner import ModelRunner, StepInput
from tests.support.families import family_model
from tests.support.gguf import GGUF_FAMILIES, as_gguf, family_folder
from tests.support.quantized import FORMATS, quantize

LENGTH = 200


@pytest.fixture(autouse=True)
def three_threads():
    """torch splits an operator among threads by its size, and the parts' ends take another path."""
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


def check(model):
    architecture, placement = (
        Architecture(open_source(str(model))),
        Placement(torch.device("cpu"), torch.float32),
    )
    runner, head = (
        ModelRunner(architecture, range(4), placement, 2**24),
        EmbeddingAndHead(architecture, placement),
    )
    tokens = torch.randint(300, (3, LENGTH), generator=torch.Generator().manual_seed(0)).tolist()

    def logits(sequence, owners, start, end):
        row = Row(sequence, start, end - start, end - start, reserve=LENGTH)
        inputs = [StepInput(owner, [row], head.embed(tokens[owner][start:end])) for owner in owners]
        return head.logits(runner.run(inputs, runner.span)[-1].hidden)

    whole = logits(1, [2, 1, 0], 0, LENGTH)
    for start, end in itertools.pairwise([0, 1, 3, 70, 71, 76, 85, 150, 151, 167, LENGTH]):
        assert torch.equal(logits(2, [1, 0] if start % 2 else [0], start, end), whole[start:end])


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_a_gguf_file(zoo, family):
    check(as_gguf(family_folder(zoo, family), "Q8_0"))


@pytest.mark.parametrize("family", ["llama3", "qwen3_moe"])
def test_quantised_safetensors_with_some_matrices_in_floats(zoo, tmp_path, family):
    check(quantize(family_model(zoo, family), tmp_path, FORMATS["awq"])[0])
