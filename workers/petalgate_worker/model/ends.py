"""The parts of a model before and after its blocks, which a worker holds."""

from collections.abc import Sequence

import torch
from torch import nn

from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement
from petalgate_worker.model.linear import fastest
from petalgate_worker.model.weights import load_module, read_tensor


class Ends:
    def __init__(self, architecture: Architecture, placement: Placement) -> None:
        self.placement = placement
        self._embedding = load_module(architecture, "model.embed_tokens", placement)
        self._norm = load_module(architecture, "model.norm", placement)
        head = nn.Linear(architecture.hidden_size, architecture.vocab_size, bias=False, device="meta")
        if architecture.config.tie_word_embeddings:
            head.weight = self._embedding.get_parameter("weight")
        else:
            weight = read_tensor(architecture, architecture.head_tensor, head.weight.shape, placement)
            head.weight = nn.Parameter(weight, requires_grad=False)
        self._head = fastest(head)

    @torch.inference_mode()
    def embed(self, token_ids: Sequence[int]) -> torch.Tensor:
        hidden: torch.Tensor = self._embedding(torch.tensor(token_ids, device=self.placement.device))
        return hidden

    @torch.inference_mode()
    def final_states(self, hidden: torch.Tensor) -> torch.Tensor:
        states: torch.Tensor = self._norm(hidden.to(self.placement.device, self.placement.dtype))
        return states

    @torch.inference_mode()
    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._head(self.final_states(hidden))
        return logits.float()
