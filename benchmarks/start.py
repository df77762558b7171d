"""Seconds from `petalgate up` to ready, with a worker and two nodes and the model cached, beside the last release."""

import functools
import tempfile
import time
from collections.abc import Iterator

from benchmarks import llama
from benchmarks.report import Row, medians
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from tests.support import release
from tests.support.cluster import Launcher


def run(launcher: Launcher, rounds: int = 2) -> Iterator[Row]:
    """The release reads no GGUF, so its side is the same model's safetensors with `--quantize int8`."""
    checkpoint = SafetensorsSource(llama.STANDARD_MODEL)
    for name in [*checkpoint.fetch_tokenizer(), *checkpoint.shards]:
        checkpoint.require(name)
    start = functools.partial(_seconds_to_ready, launcher)
    int8 = functools.partial(start, model=checkpoint.folder, quantize="int8")
    contenders = {
        "release, int8": functools.partial(int8, env=release.unpack(launcher.folder / "release")),
        "Q4_K_M": functools.partial(start, model=llama.standard_gguf()),
        "int8": int8,
    }
    # A first start fills the caches of pages, hashes, bytecode and kernels, and does not count.
    for measure in contenders.values():
        measure()
    seconds = medians(contenders, rounds)
    peer = "release, int8", seconds["release, int8"]
    yield Row("seconds from up to ready, Q4_K_M", seconds["Q4_K_M"], *peer, at_most=0.5)
    yield Row("seconds from up to ready, int8", seconds["int8"], *peer)


def _seconds_to_ready(parent: Launcher, **options: object) -> float:
    with Launcher(tempfile.mkdtemp(dir=parent.folder), parent.device, parent.dtype) as launcher:
        started = time.perf_counter()
        gateway = launcher.up(workers=1, nodes=2, **options)
        seconds = time.perf_counter() - started
        # Fails if it said that it was ready too early.
        gateway.complete(prompt="Hello", max_tokens=1)
    return seconds
