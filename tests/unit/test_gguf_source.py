"""A GGUF file gives the logits of the transformers model that it was written from, or is refused."""

import random

import pytest
import torch

from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.rows import Row
from petalgate_worker.model.runner import Job, ModelRunner
from tests.support.families import SWITCH
from tests.support.gguf import GGUF_FAMILIES, as_gguf, family_folder
from tests.support.models import VOCAB_SIZE, reference


def tokens(count):
    return random.Random(count).choices(range(VOCAB_SIZE), k=count)


def logits(path, *prompts):
    architecture = Architecture(open_source(str(path)))
    placement = Placement(torch.device("cpu"), torch.float32)
    ends, span = EmbeddingAndHead(architecture, placement), range(architecture.num_blocks)
    runner = ModelRunner(architecture, span, placement, 2**22)
    rows = [Row(number, 0, len(ids), len(ids)) for number, ids in enumerate(prompts)]
    ((_, hidden),) = runner.run([Job(0, rows, ends.embed([token for ids in prompts for token in ids]))], span)
    return ends.logits(hidden)


def assert_like_transformers(path, folder):
    # The second is longer than the sliding window, and than longrope's original length.
    prompts = tokens(20), tokens(SWITCH + 6)
    found, expected = logits(path, *prompts), torch.cat([reference(folder).logits(ids) for ids in prompts])
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)
    assert found.argmax(-1).tolist() == expected.argmax(-1).tolist()


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_an_f32_file_gives_the_tokens_of_transformers(zoo, family):
    folder = family_folder(zoo, family)
    assert_like_transformers(as_gguf(folder), folder)
