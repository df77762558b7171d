"""The parts of a model before and after its blocks, which a worker holds."""

from collections.abc import Sequence

import torch
from torch import nn

from petalgate_worker.model.architecture import HEAD, Architecture
from petalgate_worker.model.device import Placement
from petalgate_worker.model.layers.dense import fastest_linear
from petalgate_worker.model.layers.packed import PackedEmbedding, PackedLinear
from petalgate_worker.model.layers.quantized import computes_in_integers, int8_linear
from petalgate_worker.model.loading.weights import load_module, read_tensor


class EmbeddingAndHead:
    """Owns the token embedding, the final norm and the LM head. The worker's compute thread calls it."""

    def __init__(self, architecture: Architecture, placement: Placement) -> None:
        self.placement = placement
        family = architecture.family
        self._embedding = [load_module(architecture, name, placement) for name in family.embedding]
        # Gemma scales its embeddings by a buffer that no checkpoint holds.
        scaled = hasattr(architecture.empty_module(family.embedding[0]), "embed_scale")
        scale = torch.tensor(architecture.hidden_size**0.5, dtype=placement.dtype)
        self._scale = float(scale) if scaled else None
        if scaled:
            self._embedding[0].embed_scale = torch.ones((), device=placement.device)
        self._norm = load_module(architecture, family.norm, placement)
        self._logit_cap: float | None = getattr(architecture.config, "final_logit_softcapping", None)
        self._head = self._load_head(architecture, placement)

    def _load_head(self, architecture: Architecture, placement: Placement) -> nn.Module:
        head = nn.Linear(architecture.hidden_size, architecture.vocab_size, bias=False, device="meta")
        name, shape = f"{HEAD}.weight", head.weight.shape
        if method := architecture.linear_method(name, shape):
            embedding = self._embedding[0]
            stored = architecture.linear_method(f"{architecture.family.embedding[0]}.weight", shape)
            if isinstance(embedding, PackedEmbedding) and stored and stored.stored_name == method.stored_name:
                return PackedLinear([embedding.weight])
            return PackedLinear([method.load().to(placement.device)])
        head.weight = nn.Parameter(read_tensor(architecture, name, shape, placement), requires_grad=False)
        # The config alone cannot say so: a fine-tune may have trained a head and still call it tied.
        shared = self._embedding[0].get_parameter("weight")
        # A tensor on `meta` has no values to compare.
        if not shared.is_meta and torch.equal(head.weight, shared):
            head.weight = shared
        # nf4 would cost the head too much precision, and int8 pays only where it also computes in integers.
        in_int8 = placement.quantize == "int8" and computes_in_integers(head)
        return int8_linear(head) if in_int8 else fastest_linear(head)

    @torch.inference_mode()
    def embed(self, token_ids: Sequence[int]) -> torch.Tensor:
        hidden = torch.tensor(token_ids, device=self.placement.device)
        for module in self._embedding:
            hidden = module(hidden)
        return hidden * self._scale if self._scale else hidden

    @torch.inference_mode()
    def final_states(self, hidden: torch.Tensor) -> torch.Tensor:
        states: torch.Tensor = self._norm(hidden.to(self.placement.device, self.placement.dtype))
        return states

    @torch.inference_mode()
    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._head(self.final_states(hidden)).float()
        return logits.div_(self._logit_cap).tanh_().mul_(self._logit_cap) if self._logit_cap else logits
