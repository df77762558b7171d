"""Where the time of one decoding step goes, in one process with no transport."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch

from benchmarks import llama, load
from benchmarks.report import Row
from petalgate_worker.engine.sampling.metadata import SamplingMetadata, SamplingParams
from petalgate_worker.engine.sampling.sampler import Sampler
from petalgate_worker.model import rows
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement, choose_dtype, list_devices
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.runner import ModelRunner, StepInput
from tests.support.cluster import Launcher


def run(launcher: Launcher) -> Iterator[Row]:
    device = list_devices(launcher.device)[0]
    for quantize, clients in [("none", 1), ("none", 16), ("int8", 16)]:
        placement = Placement(device, choose_dtype(launcher.dtype, device), quantize=quantize)
        for part, seconds in _profile(load.MODEL, placement, clients).items():
            yield Row(f"ms per step, {load.clients(clients)}, quantize {quantize}: {part}", 1000 * seconds)


def standard(_: Launcher) -> Iterator[Row]:
    path, placement = str(llama.standard_gguf()), Placement(torch.device("cpu"), torch.float32)
    for part, seconds in _profile(path, placement, 1).items():
        yield Row(f"ms per step of the standard load, 1 client: {part}", 1000 * seconds)


def _profile(model: str, placement: Placement, clients: int) -> dict[str, float]:
    architecture = Architecture(open_source(model))
    blocks = ModelRunner(architecture, range(architecture.num_blocks), placement, 2**30)
    ends, sampler = (
        EmbeddingAndHead(architecture, placement),
        Sampler(architecture.vocab_size, placement.device),
    )
    seconds: dict[str, list[float]] = defaultdict(list)

    def step(start: int, length: int) -> torch.Tensor:
        packed = [rows.Row(client, start, length, 1) for client in range(clients)]
        return blocks.run([StepInput(0, packed, ends.embed(load.prompt(clients * length)))], blocks.span)[
            0
        ].hidden

    def timed(part: str, work: Callable[..., torch.Tensor], *args: object) -> torch.Tensor:
        started = time.perf_counter()
        result = work(*args)
        # Waits for a GPU.
        result.flatten()[0].item()
        seconds[part].append(time.perf_counter() - started)
        return result

    for _ in range(3):
        timed("prefill", step, 0, load.PROMPT_TOKENS)
    positions = range(load.PROMPT_TOKENS, load.PROMPT_TOKENS + load.OUTPUT_TOKENS)
    for position in positions:
        logits = timed("head", ends.logits, timed("blocks", step, position, 1))
        timed("sampler", sampler.sample, logits, [SamplingMetadata(SamplingParams(), 0, position)] * clients)
    found = {part: statistics.median(values) for part, values in seconds.items()}
    found["prefill"] /= load.OUTPUT_TOKENS
    return found
