"""Tokens per second on the standard load, beside stock Petals."""

from collections.abc import Iterator

from benchmarks import load
from benchmarks.report import Row, medians
from benchmarks.stock import swarm as stock
from petalgate_worker.model.checkpoint import Checkpoint
from tests.support.cluster import Launcher


def run(launcher: Launcher) -> Iterator[Row]:
    ours = launcher.up(model=load.MODEL, workers=1, nodes=2)
    folder = Checkpoint(load.MODEL).folder
    peer, _ = stock.servers(launcher, ["0:15", "15:30"], model=folder, env=stock.TUNED)

    def stock_rate(clients: int, each: int) -> float:
        result = stock.generate(
            launcher, load.prompts(clients, each), model=folder, peer=peer, env=stock.TUNED
        )
        return sum(len(reply) for client in result["replies"] for reply in client) / result["seconds"]

    for clients, each, target in [(1, 2, 1), (16, 1, 5)]:
        rates = medians(
            {
                "ours": lambda c=clients, e=each: load.tokens_per_second(ours.url, c, e),
                "stock": lambda c=clients, e=each: stock_rate(c, e),
            }
        )
        yield Row(
            f"tokens/s, {load.clients(clients)}",
            rates["ours"],
            "stock Petals",
            rates["stock"],
            at_least=target,
        )
