"""Each quantised safetensors format through a real swarm of two nodes, against plain transformers."""

import pytest
import torch

from petalgate_proto.v1 import worker_pb2 as pb
from tests.e2e.test_families import start_swarm, tokens
from tests.support import rpc
from tests.support.families import family_model
from tests.support.models import reference
from tests.support.quantized import FORMATS, quantize


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("awq", "qwen2"),
        ("gptq-ordered", "mixtral"),
        ("gptq-v2", "qwen3"),
        ("compressed-mixed", "llama3"),
        ("fp8-blocks", "qwen3_moe"),
        ("mxfp4", "phi3"),
        ("nf4-nested", "mistral"),
    ],
)
def test_a_format_matches_its_dequantised_twin(launch, zoo, tmp_path, name, family):
    original = family_model(zoo, family)
    model, twin = quantize(original, tmp_path, FORMATS[name], shards=3)
    stub, _ = start_swarm(launch, model)
    prompt = tokens(60)
    request = pb.GenerateRequest(
        prompts=[pb.Prompt(token_ids=prompt, max_tokens=0)], score_prompt=True, logprobs=0
    )
    found = torch.tensor([score.logprob for score in rpc.collect(stub.Generate(request)).prompt_logprobs[1:]])

    def error(folder):
        return (
            (found - reference(folder).logits(prompt).log_softmax(-1)[range(59), prompt[1:]]).abs().median()
        )

    # Activations in 8 bits cost about a tenth of what the quantisation does, and a wrong zero point or order
    # costs more than all of it. A mean would not do, since rounding sends a few tokens to other experts.
    assert error(twin) < error(original) / 4
