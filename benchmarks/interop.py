"""Tokens per second on the standard load: our worker beside the stock client, on the same stock servers."""

from collections.abc import Iterator
from functools import partial

from benchmarks import load
from benchmarks.report import ROUNDS, Row, medians
from benchmarks.stock import swarm as stock
from petalgate_worker.model.checkpoint import Checkpoint
from tests.support.cluster import Launcher


def run(launcher: Launcher) -> Iterator[Row]:
    checkpoint = Checkpoint(load.MODEL)
    checkpoint.require("model.safetensors")
    blocks = checkpoint.config["num_hidden_layers"]
    dtype = "float32" if launcher.device == "cpu" else "bfloat16"
    shared = {"model": checkpoint.folder, "dht_prefix": "stock", "device": launcher.device, "dtype": dtype}
    spans = [f"0:{blocks // 2}", f"{blocks // 2}:{blocks}"]
    peer, _ = stock.servers(launcher, spans, env=stock.TUNED, **shared)
    gateway = launcher.gateway()
    launcher.role("worker", addr="127.0.0.1:0", gateway=gateway.url, peer=peer, **shared)
    gateway.wait_whole(workers=1, nodes=2)

    def stock_rate(clients: int) -> float:
        result = stock.generate(launcher, load.prompts(clients, 1), peer=peer, env=stock.TUNED, **shared)
        return sum(len(reply) for client in result["replies"] for reply in client) / result["seconds"]

    # Stock servers do not batch, so one round of 16 clients takes minutes.
    for clients, rounds in [(1, ROUNDS), (16, 1)]:
        ours = partial(load.tokens_per_second, gateway.url, clients, 1)
        rates = medians({"ours": ours, "stock": partial(stock_rate, clients)}, rounds)
        measure = f"tokens/s on stock servers, {load.clients(clients)}"
        yield Row(measure, rates["ours"], "stock client", rates["stock"], at_least=1)
