"""`logits.py OUTPUT FOLDER...`: a program written against the release. It saves each model's logits."""

import sys

import torch
from petalgate_worker.model.blocks import Blocks, Job
from petalgate_worker.model.checkpoint import Checkpoint
from petalgate_worker.model.ends import Ends

from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement
from petalgate_worker.model.rows import Row

STEPS = [[Row(1, 0, 90, 90), Row(2, 0, 3, 3)], [Row(1, 90, 1, 1), Row(2, 3, 30, 30)]]


def logits(folder, quantize):
    architecture = Architecture(Checkpoint(folder))
    placement = Placement(torch.device("cpu"), torch.float32, quantize=quantize)
    blocks = Blocks(architecture, range(architecture.num_blocks), placement, 2**24)
    ends = Ends(architecture, placement)
    jobs = [Job(0, rows, ends.embed(range(5, 5 + sum(row.length for row in rows)))) for rows in STEPS]
    return torch.cat([ends.logits(blocks.run([job], blocks.span)[0].hidden) for job in jobs])


if __name__ == "__main__":
    output, *folders = sys.argv[1:]
    torch.save(
        {(folder, kind): logits(folder, kind) for folder in folders for kind in ("none", "int8")}, output
    )
