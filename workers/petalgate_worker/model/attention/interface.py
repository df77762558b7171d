"""The attention function that is registered with transformers, so that its own layers call ours."""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from petalgate_worker.model.attention.latent import LatentProjection
from petalgate_worker.model.forward_context import ACTIVE, ForwardContext

ATTENTION_NAME = "petalgate"


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    packed_step: ForwardContext | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    context: ForwardContext = packed_step or ACTIVE.get()
    layer = module.layer_idx if context.layer is None else context.layer
    options["attention_mask"] = attention_mask
    if scale_queries := vars(module).get("scale_queries"):
        query = scale_queries(query, context.positions)
    projection = module._modules.get("kv_b_proj")
    if not isinstance(projection, LatentProjection):
        return context.attend_heads(layer, query, key, value, options), None
    options["scaling"] = options.get("scaling") or query.shape[3] ** -0.5
    attended = context.attend_heads(layer, *projection.absorb(query, key), None, options)
    return projection.expand(attended), None


AttentionInterface.register(ATTENTION_NAME, attention)
