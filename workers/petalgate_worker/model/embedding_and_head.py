"""The parts of a model before and after its blocks, which a worker holds."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from petalgate_worker.model.device import Placement
from petalgate_worker.model.gpu.cards import on_gpu
from petalgate_worker.model.gpu.transfer import to_device
from petalgate_worker.model.loading.weights import load_shells
from petalgate_worker.model.rows import Row
from petalgate_worker.model.tracing.shell import Arguments, EarlyExit, LayerFunction, Shell
from petalgate_worker.model.tracing.trace import Segment
from petalgate_worker.model.tracing.traced_model import TracedModel


class EmbeddingAndHead:
    """Owns the embeddings, the final norm and the LM head. The worker's compute thread calls it."""

    def __init__(self, architecture: TracedModel, placement: Placement) -> None:
        architecture.require_supported()
        self.placement = placement
        self._trace = trace = architecture.trace
        self._embedding, self._head = load_shells(architecture, placement, trace.embedding, trace.head)
        # These spare the rest of a forward pass, which would take a twentieth of a small model's step.
        self._embedding_chain = None if trace.segments[1:] else _chain(self._embedding, trace.embedding_chain)
        self._head_chain = _chain(self._head, trace.head_chain)
        if on_gpu(placement.device):
            # Checks and tunes the kernels now, and not during the first request.
            self.logits(self.embed([0]))

    @torch.inference_mode()
    def embed(self, token_ids: Sequence[int], rows: Sequence[Row] | None = None) -> torch.Tensor:
        """`rows` give the tokens' positions, which a model such as GPT-2 embeds too. Else they count from 0."""
        device = self.placement.device
        if self._embedding_chain:
            return self._embedding_chain(to_device(np.array([token_ids], np.int64), device)).flatten(2)[0]
        ranges = (
            [range(row.start, row.start + row.length) for row in rows] if rows else [range(len(token_ids))]
        )
        inputs = to_device(np.array([[token_ids], [list(itertools.chain(*ranges))]], np.int64), device)
        segments = self._trace.segments
        found: dict[Segment, torch.Tensor] = {}

        def collect(index: int, arguments: Arguments) -> Any:
            layer = self._trace.layers[index]
            found.setdefault(segments[0], arguments[layer.hidden_key])
            found.update({segment: arguments[key] for key, segment in layer.inputs.items()})
            if len(found) < len(segments):
                return layer.skip(arguments)
            parts = [found[segment].reshape(len(token_ids), -1) for segment in segments]
            raise EarlyExit(torch.cat(parts, 1) if parts[1:] else parts[0])

        return self._embedding.decode(inputs[0], inputs[1], collect).to(self.placement.dtype)

    @torch.inference_mode()
    def final_states(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._head.decode(*self._after_layers(hidden))[0]

    @torch.inference_mode()
    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        if self._head_chain:
            return self._head_chain(self._hidden_states(hidden))[0].float()
        return self._head.logits(*self._after_layers(hidden))[0].float()

    def _hidden_states(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._trace.segments[0].read(to_device(hidden, self.placement.device).to(self.placement.dtype))

    def _after_layers(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, LayerFunction]:
        """The arguments for a pass in which the layers give `hidden`."""
        layers, states = self._trace.layers, self._hidden_states(hidden)
        zeros = torch.zeros(1, len(hidden), dtype=torch.int64, device=self.placement.device)
        return zeros, zeros, lambda index, _: layers[index].result(states)


def _chain(shell: Shell, paths: list[str] | None) -> Callable[[torch.Tensor], torch.Tensor] | None:
    return torch.nn.Sequential(*map(shell.model.get_submodule, paths)).forward if paths else None
