"""Runs a small random model and the common weight formats on a device, which checks the kernels that they use."""

import torch

from petalgate_worker.model.block_formats import (
    PackedWeight,
    fp8_groups,
    ggml_format,
    integer_groups,
    nf4_groups,
    random_blocks,
)
from petalgate_worker.model.device import Placement
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.layers.packed import PackedLinear
from petalgate_worker.model.rows import Outcome, Row
from petalgate_worker.model.runner import ModelRunner, StepInput
from petalgate_worker.model.tracing.traced_model import TracedModel
from petalgate_worker.provision.random_source import RandomSource

_WIDTH = 256
_PROMPT_TOKENS = 130
# It has every kind of layer: attention, a convolution, a scan and experts.
_CONFIG = {
    "model_type": "qwen3_next",
    "layer_types": ["linear_attention", "full_attention"],
    "num_hidden_layers": 2,
    "vocab_size": 256,
    "hidden_size": _WIDTH,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}


def try_device(placement: Placement) -> None:
    """Raises unless the device can serve."""
    device, model = placement.device, TracedModel(RandomSource(_CONFIG, placement.device))
    ends, span = EmbeddingAndHead(model, placement), range(model.num_blocks)
    runner = ModelRunner(model, span, placement, 2**24, _PROMPT_TOKENS)
    for row in (Row(0, 0, _PROMPT_TOKENS, 1), Row(0, _PROMPT_TOKENS, 1, 1)):
        ((answers, hidden),) = runner.run([StepInput(0, [row], ends.embed([1] * row.length, [row]))], span)
        if answers[0].outcome is not Outcome.DONE or not ends.logits(hidden).isfinite().all():
            raise ArithmeticError("a small random model gives no finite logits")
    formats = [integer_groups(4, 128), integer_groups(8, 128), fp8_groups(128), nf4_groups(64)]
    for block in (*formats, *map(ggml_format, ("MXFP4", "Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K"))):
        data = random_blocks(block, _WIDTH // block.block_size, torch.Generator()).view(1, -1)
        product = PackedLinear([PackedWeight(block, data.to(device))])
        product.forward(torch.ones(1, _WIDTH, dtype=placement.dtype, device=device))
