"""With packed weights, a token's logits have the same bits however its sequence is cut and batched."""

import pytest

from tests.support.families import family_model
from tests.support.gguf import GGUF_FAMILIES, as_gguf, family_folder
from tests.support.quantized import FORMATS, quantize
from tests.support.runner import assert_batch_invariant


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_a_gguf_file(zoo, family):
    assert_batch_invariant(as_gguf(family_folder(zoo, family), "Q8_0"))


@pytest.mark.parametrize("family", ["llama3", "qwen3_moe"])
def test_quantised_safetensors_with_some_matrices_in_floats(zoo, tmp_path, family):
    assert_batch_invariant(quantize(family_model(zoo, family), tmp_path, FORMATS["awq"])[0])
