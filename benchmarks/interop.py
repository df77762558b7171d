"""Tokens per second on the standard load: our worker beside the stock client, on the same stock servers."""

from collections.abc import Iterator
from functools import partial

from benchmarks import load
from benchmarks.report import Row, medians
from benchmarks.stock import swarm as stock
from petalgate_worker.model.checkpoint import Checkpoint
from tests.support.cluster import Launcher


def run(launcher: Launcher) -> Iterator[Row]:
    checkpoint = Checkpoint(load.MODEL)
    checkpoint.require("model.safetensors")
    shared = {"model": checkpoint.folder, "dht_prefix": "stock"}
    peer, _ = stock.servers(launcher, ["0:15", "15:30"], env=stock.TUNED, **shared)
    gateway = launcher.gateway()
    launcher.role("worker", addr="127.0.0.1:0", gateway=gateway.url, peer=peer, **shared)
    gateway.wait_whole(workers=1, nodes=2)

    def stock_rate(clients: int, each: int) -> float:
        result = stock.generate(launcher, load.prompts(clients, each), peer=peer, env=stock.TUNED, **shared)
        return sum(len(reply) for client in result["replies"] for reply in client) / result["seconds"]

    for clients, each in [(1, 2), (16, 1)]:
        ours = partial(load.tokens_per_second, gateway.url, clients, each)
        rates = medians({"ours": ours, "stock": partial(stock_rate, clients, each)})
        measure = f"tokens/s on stock servers, {load.clients(clients)}"
        yield Row(measure, rates["ours"], "stock client", rates["stock"], at_least=1)
