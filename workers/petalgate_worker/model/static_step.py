"""Decoding steps on a GPU: padded to one of a few sizes, in buffers that never move, and replayed as CUDA graphs."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from petalgate_worker.model.attention import PackedStep
from petalgate_worker.model.attention.device_metadata import (
    SHORT_ROW_TOKENS,
    DeviceMetadata,
    HostMetadata,
    describe_admitted,
    describe_step,
)
from petalgate_worker.model.device import Placement
from petalgate_worker.model.gpu.graphs import GraphRecorder
from petalgate_worker.model.gpu.transfer import upload
from petalgate_worker.model.kernels.checks import KERNELS, TOLERANCES, KernelName
from petalgate_worker.model.kv_cache.manager import Admission
from petalgate_worker.model.kv_cache.span_cache import SpanCache
from petalgate_worker.model.rows import Row

# In tokens. The interpreter would take minutes to check as many as a card does.
_SIZES = {"cuda": (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256), "cpu": (2, 8)}
# A step whose page tables are longer, with 16 million tokens in all, runs without a graph.
_MAX_PAGES = 2**20
# More than the other arrays take for a token, and than their alignment.
_METADATA_BYTES = 256
# No worker or client has this id.
_CHECK_OWNER = -1


class StaticSteps:
    """Owns the buffers and graphs of one span. Its `ModelRunner` calls it, on the compute thread."""

    def __init__(
        self,
        cache: SpanCache,
        span: range,
        placement: Placement,
        hidden_size: int,
        max_step_tokens: int,
        forward: Callable[[Tensor, PackedStep], Tensor],
    ) -> None:
        self._cache, self._span, self._placement, self._forward = cache, span, placement, forward
        sizes = _SIZES[placement.device.type]
        self.sizes = sizes[: 1 + sum(size < max_step_tokens for size in sizes)]
        self._outputs = torch.zeros(
            self.sizes[-1], hidden_size, dtype=placement.dtype, device=placement.device
        )
        input_bytes = self._outputs.nbytes + self.sizes[-1] * _METADATA_BYTES + 4 * _MAX_PAGES
        self._inputs = self._outputs.new_zeros(input_bytes, dtype=torch.uint8)
        self._recorder = GraphRecorder(placement.device)
        self._forget_graphs()

    def passes(self, model: str) -> bool:
        """Records each graph, and compares it with the same step run as usual. The cache must be empty."""
        device, dtype = self._placement.device, self._placement.dtype
        variant = model, self._span, str(self._placement)
        return KERNELS.passes(
            KernelName("graphs"), device, variant, self._cases, TOLERANCES[dtype], cached=False
        )

    def size_for(self, rows: Sequence[Row], admission: Admission) -> int | None:
        """The padded number of tokens, if a graph can run the step."""
        tables = (*admission.pages.values(), *(each.pages for each in admission.window_pages.values()))
        if any(row.length > SHORT_ROW_TOKENS for row in rows) or sum(map(len, tables)) >= _MAX_PAGES:
            return None
        tokens = sum(row.length for row in rows)
        return next((size for size in self.sizes if size >= tokens), None)

    def run(self, size: int, hidden: Tensor, arrays: HostMetadata) -> Tensor:
        """`arrays` are on the host, and padded to `size`."""
        replay = self._graph(size)
        upload([_padded(hidden, size), *arrays], self._placement.device, self._inputs)
        replay()
        # The next step may run before this result is read.
        return self._outputs[: len(hidden)].clone()

    def _graph(self, size: int) -> Callable[[], object]:
        if self._version != self._cache.version:
            self._forget_graphs()
        if size not in self._graphs:
            # A step of nothing but padding, which leaves the cache alone.
            padding = torch.zeros(size, self._outputs.shape[1], dtype=self._placement.dtype)
            inputs = upload(
                [padding, *describe_step((), (), padded=size)], self._placement.device, self._inputs
            )
            self._graphs[size] = self._recorder.record(
                functools.partial(self._compute, inputs, self._outputs[:size])
            )
        return self._graphs[size]

    def _compute(self, inputs: Sequence[Tensor], outputs: Tensor) -> Tensor:
        """It is shown no rows, so nothing but `inputs` can tell one step from another."""
        pages, tensors, hybrid = self._cache.for_step(Admission([]))
        step = PackedStep((), pages, tensors, self._placement, hybrid, DeviceMetadata._make(inputs[1:]))
        return outputs.copy_(self._forward(inputs[0], step))

    def _forget_graphs(self) -> None:
        self._graphs: dict[int, Callable[[], object]] = {}
        self._version = self._cache.version
        self._recorder.renew()

    def _cases(self) -> Iterator[tuple[Tensor, Tensor]]:
        generator, device = torch.Generator().manual_seed(0), self._placement.device

        def without_graph(size: int, hidden: Tensor, arrays: HostMetadata) -> Tensor:
            inputs = upload([_padded(hidden, size), *arrays], device)
            return self._compute(inputs, torch.empty_like(inputs[0]))[: len(hidden)]

        def two_steps(run: Callable[..., Tensor], size: int, states: Tensor) -> Tensor:
            results = []
            try:
                for index, hidden in enumerate(states):
                    row = Row(0, index * len(hidden), len(hidden), len(hidden))
                    admission = self._cache.admit([(_CHECK_OWNER, row)], self._span)
                    results.append(run(size, hidden, describe_admitted([row], admission, padded=size)))
            finally:
                self._cache.release(_CHECK_OWNER, None, ())
            return torch.cat(results)

        # The largest first, so that the others fit in its memory.
        for size in reversed(self.sizes):
            states = torch.randn(2, min(size, 3), self._outputs.shape[1], generator=generator)
            states = states.to(self._placement.dtype)
            yield two_steps(self.run, size, states), two_steps(without_graph, size, states)


def _padded(hidden: Tensor, size: int) -> Tensor:
    return torch.nn.functional.pad(hidden, (0, 0, 0, size - len(hidden)))
