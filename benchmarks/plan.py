"""What `plan` foretells beside what a machine then takes, and a node beside its tensors. Linux only: it reads /proc."""

import contextlib
import io
import mmap
import re
import shlex
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import psutil
import torch

from benchmarks import llama, load
from benchmarks.memory import IMPORTED_NODE, peak_mebibytes
from benchmarks.report import Row
from petalgate_common.config.launch_settings import PlanSettings
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.provision.plan import print_plan
from tests.support.cluster import Gateway, Launcher, flags, multiaddr
from tests.support.processes import PETALGATE, Process

_MIB = 2**20
_PLANNED_TOKENS = 2048
# Two full steps.
_NODE_TOKENS = 512
_SAMPLE_SECONDS = 0.25
_TIMEOUT_SECONDS = 900


def run(launcher: Launcher) -> Iterator[Row]:
    path = llama.standard_gguf()
    for measure in (machine, node):
        with Launcher(launcher.folder) as own:
            yield from measure(own, str(path))


def safetensors(launcher: Launcher) -> Iterator[Row]:
    return machine(launcher, load.MODEL)


def machine(launcher: Launcher, model: str) -> Iterator[Row]:
    """Runs the command that `plan` prints for a worker and two nodes, and fills the KV cache that it plans."""
    tokens, planned, command = re.search(r" ([\d,]+) tokens .* ([\d,]+) MiB +(up .*)", _plan(model)).groups()
    tokens, planned = (int(number.replace(",", "")) for number in (tokens, planned))
    options = {"model": model, "device": "cpu", "port": 0, "logdir": launcher.folder / "logs"}
    up = launcher.run([PETALGATE, *shlex.split(command), *flags(options)], name="up")
    with _FamilyMemory(up) as memory:
        gateway = Gateway(up.wait_for_log(r"ready at (\S+)/v1", _TIMEOUT_SECONDS)[1], up)
        launcher.callback(gateway.http.close)
        assert {node["kv_capacity_tokens"] for node in gateway.status()["nodes"]} == {tokens}
        # Logits for many rows at once are a worker's largest activations.
        gateway.complete(prompt=[load.prompt(4) for _ in range(32)], max_tokens=4, ignore_eos=True)
        _fill(gateway, tokens)
    name = f"plan's MiB for a machine, {Path(model).name}"
    yield Row(f"{name}: never too low", planned, "its peak", memory.peak_bytes / _MIB, at_least=1)
    yield Row(f"{name}: not much too high", planned, "its peak", memory.peak_bytes / _MIB, at_most=1.15)


def node(launcher: Launcher, path: str) -> Iterator[Row]:
    """Started role by role, so that a node has imported what the bare process has, and shares no memory."""
    model = Architecture(open_source(path))
    spans = range(model.num_blocks // 2), range(model.num_blocks // 2, model.num_blocks)
    bare = launcher.run([sys.executable, "-c", IMPORTED_NODE])
    gateway = launcher.gateway()
    first = launcher.role("node", model=path, blocks=f"0:{spans[0].stop}")
    shared = {"model": path, "peer": multiaddr(first)}
    second = launcher.role("node", blocks=f"{spans[1].start}:{spans[1].stop}", **shared)
    launcher.role("worker", addr="127.0.0.1:0", gateway=gateway.url, **shared)
    bare.wait_for_log("imported")
    gateway.wait_whole(workers=1, nodes=2)
    _fill(gateway, _NODE_TOKENS)
    tensors = gguf.GGUFReader(path).tensors
    for process, span in zip((first, second), spans, strict=True):
        prefixes = tuple(f"blk.{block}." for block in span)
        stored = sum(int(tensor.n_bytes) for tensor in tensors if tensor.name.startswith(prefixes)) / _MIB
        kv = model.cache_layout(span, torch.float32).bytes_for(_NODE_TOKENS) / _MIB
        above = peak_mebibytes(process.pid) - peak_mebibytes(bare.pid) - kv
        name = f"node's peak MiB above its imports, KV aside, blocks {span.start}:{span.stop}"
        yield Row(name, above, "its tensors in the file", stored, at_most=1.15)


def _plan(model: str) -> str:
    """What `plan` prints for a machine that has memory for `_PLANNED_TOKENS`."""

    def printed(mebibytes: int) -> str:
        options = {"workers": 1, "nodes": 2, "device": "cpu", "dtype": "float32", "quantize": "none"}
        with contextlib.redirect_stdout(io.StringIO()) as output:
            print_plan(PlanSettings(model=model, memory=f"{mebibytes}M", **options))
        return output.getvalue()

    plenty = 2**20
    overhead = plenty - int(re.search(r"--max-memory (\d+)M", printed(plenty))[1])
    shape, dtype = Architecture(open_source(model)), torch.float32
    weights = (
        shape.block_bytes(range(shape.num_blocks), dtype) + shape.embedding_and_head_size(dtype).total_bytes
    )
    # On a CPU, the cache gets half of what the weights leave.
    limit = weights + 2 * shape.cache_layout(range(shape.num_blocks), dtype).bytes_for(_PLANNED_TOKENS)
    return printed(overhead + limit // _MIB + 2)


def _fill(gateway: Gateway, tokens: int) -> None:
    gateway.http.timeout = _TIMEOUT_SECONDS
    usage = gateway.complete(prompt=load.prompt(tokens - 8), max_tokens=8, ignore_eos=True)["usage"]
    assert usage["total_tokens"] == tokens


class _FamilyMemory:
    """The peak of a process and its descendants, with each page counted once, whether it is mapped or not.

    Anonymous memory is sampled. A file's pages count in full once any of the processes has them, even where a
    stranger has them too, which would lower a plain sum of PSS.
    """

    def __init__(self, process: Process) -> None:
        self.peak_bytes = 0
        self._process = process
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> "_FamilyMemory":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        self.peak_bytes = max(self.peak_bytes, self._anonymous_bytes()) + self._file_bytes()

    def _watch(self) -> None:
        while not self._ended.wait(_SAMPLE_SECONDS):
            self.peak_bytes = max(self.peak_bytes, self._anonymous_bytes())

    def _anonymous_bytes(self) -> int:
        total = 0
        for process in self._process.family():
            with contextlib.suppress(OSError, psutil.Error):
                rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                total += 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem):\s*(\d+)", rollup)))
        return total

    def _file_bytes(self) -> int:
        pages: dict[str, set[int]] = defaultdict(set)
        for process in self._process.family():
            with Path(f"/proc/{process.pid}/pagemap").open("rb", buffering=0) as pagemap:
                for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
                    addresses, _, offset, device, inode = line.split()[:5]
                    if inode != "0":
                        start, stop = (int(address, 16) // mmap.PAGESIZE for address in addresses.split("-"))
                        pagemap.seek(8 * start)
                        entries = np.frombuffer(pagemap.read(8 * (stop - start)), np.uint64)
                        # Bit 63 is "present", and bit 61 "a file's page".
                        present = np.flatnonzero(entries >> 61 == 0b101) + int(offset, 16) // mmap.PAGESIZE
                        pages[f"{device} {inode}"].update(present.tolist())
        return sum(map(len, pages.values())) * mmap.PAGESIZE
