"""Tokens per second on the small load: our worker beside the stock client, on the same stock servers."""

from collections.abc import Iterator
from functools import partial

from benchmarks import load
from benchmarks.report import ROUNDS, Row, medians
from benchmarks.stock import swarm as stock
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from tests.support.cluster import Launcher


def run(launcher: Launcher) -> Iterator[Row]:
    checkpoint = SafetensorsSource(load.MODEL)
    checkpoint.require("model.safetensors")
    dtype = "float32" if launcher.device == "cpu" else "bfloat16"
    shared = {"model": checkpoint.folder, "dht_prefix": "stock", "device": launcher.device, "dtype": dtype}
    peer, _ = stock.servers(launcher, list(load.halves()), env=stock.TUNED, **shared)
    gateway = launcher.gateway()
    launcher.role("worker", addr="127.0.0.1:0", gateway=gateway.url, peer=peer, **shared)
    gateway.wait_whole(workers=1, nodes=2)
    client = stock.Client(launcher, peer=peer, env=stock.TUNED, **shared)
    contenders = {"ours": partial(load.tokens_per_second, gateway.url), "stock": client.tokens_per_second}

    # Nine tenths of a token's time are the servers', so a lone client's small difference needs many rounds.
    for clients, rounds in [(1, 9), (16, ROUNDS)]:
        rates = medians({name: partial(rate, clients, 1) for name, rate in contenders.items()}, rounds)
        measure = f"tokens/s on stock servers, {load.clients(clients)}"
        yield Row(measure, rates["ours"], "stock client", rates["stock"], at_least=1)
