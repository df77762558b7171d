"""Checkpoints in the layouts in which they are published give transformers' logits through the runner."""

import random

import pytest
import torch

from petalgate_worker.model.kernels import matmul
from tests.support.published import LAYOUTS, publish, reference
from tests.support.published_configs import WINDOW
from tests.support.runner import SplitModel, assert_batch_invariant

REFUSED = ("deepseek_v4", "hrm_text")
PROMPT = random.Random(0).choices(range(3, 250), k=2 * WINDOW + 9)


@pytest.mark.parametrize("name", [name for name in LAYOUTS if LAYOUTS[name].model not in REFUSED])
def test_a_layout(name, tmp_path, monkeypatch):
    folder, twin = publish(name, tmp_path)
    if LAYOUTS[name].quantization:
        assert_batch_invariant(folder)
        # The kernels round activations, which can turn a router. The plain products do not.
        monkeypatch.setattr(matmul, "_shared_library", lambda _: None)
    with torch.inference_mode():
        expected = reference(twin)(torch.tensor([PROMPT]), use_cache=False).logits[0]
    found = SplitModel(folder).logits([PROMPT], [WINDOW + 3, WINDOW + 4])[0]
    # In a quantised file, the matrix that expands a latent is held in 16 bits.
    assert (found - expected).norm() < (5e-3 if LAYOUTS[name].quantization else 1e-4) * expected.norm()
