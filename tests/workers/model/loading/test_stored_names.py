"""Checkpoints as they are published give the tensors and the logits that plain transformers has."""

import pytest
import torch

from tests.support.published import LAYOUTS, publish, reference
from tests.support.stored_tensors import filled

TOKENS = torch.arange(3, 40)[None]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_published_layout_gives_transformers_tensors_and_logits(layout, tmp_path):
    folder, twin = publish(layout, tmp_path)
    ours, plain = filled(folder), reference(twin)
    mine, theirs = (
        getattr(each.get_decoder(), "model", each.get_decoder()).state_dict() for each in (ours, plain)
    )
    assert mine.keys() == theirs.keys()
    for name, tensor in mine.items():
        torch.testing.assert_close(tensor, theirs[name], rtol=1e-6, atol=0, msg=name)
    with torch.no_grad():
        found, expected = (model(TOKENS, use_cache=False).logits for model in (ours, plain))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
