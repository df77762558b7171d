"""A model in this process, cut in two as on two nodes."""

import itertools

import torch

from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.rows import Outcome, Row
from petalgate_worker.model.runner import ModelRunner, StepInput


class SplitModel:
    def __init__(self, model, dtype=torch.float32, kv_dtype="float32", device="cpu"):
        self.architecture = architecture = Architecture(open_source(str(model)))
        placement = Placement(torch.device(device), dtype, kv_dtype=kv_dtype)
        blocks = range(architecture.num_blocks)
        spans = filter(None, (blocks[: len(blocks) // 2], blocks[len(blocks) // 2 :]))
        self.runners = [ModelRunner(architecture, span, placement, 2**30) for span in spans]
        self.ends = EmbeddingAndHead(architecture, placement)
        self._ids = itertools.count()

    def logits(self, sequences, cuts=()):
        """Of sequences of one length, which share steps that end at `cuts`."""
        length, ids, parts = len(sequences[0]), [next(self._ids) for _ in sequences], []
        for start, end in itertools.pairwise([0, *cuts, length]):
            rows = [Row(each, start, end - start, end - start, reserve=length) for each in ids]
            hidden = self.ends.embed([token for tokens in sequences for token in tokens[start:end]], rows)
            for runner in self.runners:
                ((answers, hidden),) = runner.run([StepInput(0, rows, hidden)], runner.span)
                assert all(answer.outcome is Outcome.DONE for answer in answers)
            parts.append(self.ends.logits(hidden).view(len(rows), end - start, -1))
        return torch.cat(parts, 1).cpu()


def assert_batch_invariant(model, length=200):
    """A token's logits have the same bits however its sequence is cut and batched."""
    split = SplitModel(model, kv_dtype="auto")
    sequences = torch.randint(256, (3, length), generator=torch.Generator().manual_seed(0)).tolist()
    threads = torch.get_num_threads()
    # torch splits an operator among threads by its size, and the parts' ends take another path.
    torch.set_num_threads(3)
    try:
        whole = split.logits(sequences)
        assert torch.equal(split.logits(sequences[:1], [1, 3, 70, 71, 76, 85, 150, 151, 167]), whole[:1])
        assert torch.equal(split.logits(sequences[1:], [2, 3, 99]), whole[1:])
    finally:
        torch.set_num_threads(threads)
