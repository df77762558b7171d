"""Tokens per second on the standard load, beside stock Petals and llama.cpp."""

import math
import statistics
from collections.abc import Iterator
from functools import partial

from benchmarks import llama, load
from benchmarks.report import Row, medians
from benchmarks.stock import swarm as stock
from petalgate_worker.model.checkpoint import Checkpoint
from tests.support.cluster import Gateway, Launcher
from tests.support.processes import ROOT

_STANDARD = {"model": load.MODEL, "workers": 1, "nodes": 2}


def run(launcher: Launcher) -> Iterator[Row]:
    ours, plain = launcher.up(**_STANDARD), launcher.up(**_STANDARD, speculate=0)
    urls = {"ours": ours.url, "plain": plain.url, "llama": llama.serve(launcher, load.MODEL, "F32")}
    folder = Checkpoint(load.MODEL).folder
    peer, _ = stock.servers(launcher, ["0:15", "15:30"], model=folder, env=stock.TUNED)

    def stock_rate(clients: int, each: int) -> float:
        result = stock.generate(
            launcher, load.prompts(clients, each), model=folder, peer=peer, env=stock.TUNED
        )
        return sum(len(reply) for client in result["replies"] for reply in client) / result["seconds"]

    for clients, each, over_stock, over_llama in [(1, 2, 1.8, 0.8), (16, 1, 8, 1.25)]:
        contenders = {name: partial(load.tokens_per_second, url, clients, each) for name, url in urls.items()}
        rates = medians({**contenders, "stock": partial(stock_rate, clients, each)})
        row = partial(Row, f"tokens/s, {load.clients(clients)}", rates["ours"])
        yield row("stock Petals", rates["stock"], at_least=over_stock)
        yield row("llama.cpp F32", rates["llama"], at_least=over_llama)
        yield row("without speculation", rates["plain"], at_least=0.95)


def quantized(launcher: Launcher) -> Iterator[Row]:
    swarms = {kind: launcher.up(**_STANDARD, quantize=kind) for kind in ("none", "int8", "nf4")}
    urls = {"ours": swarms["int8"].url, "llama": llama.serve(launcher, load.MODEL, "Q8_0")}
    rates = medians({name: partial(load.tokens_per_second, url, 16, 1) for name, url in urls.items()})
    yield Row("tokens/s, int8, 16 clients", rates["ours"], "llama.cpp Q8_0", rates["llama"], at_least=2)
    exact = _perplexity(swarms["none"])
    yield Row("perplexity, int8", _perplexity(swarms["int8"]), "float32", exact, at_most=1.03)
    yield Row("perplexity, nf4", _perplexity(swarms["nf4"]), "float32", exact)


def _perplexity(gateway: Gateway) -> float:
    """Of the first 1,024 tokens of our licence, with its line breaks taken out."""
    text = " ".join((ROOT / "LICENSE").read_text().split())
    tokens = gateway.http.post("/tokenize", json={"prompt": text}).json()["tokens"][:1024]
    scores = gateway.complete(prompt=tokens, echo=True, logprobs=0, max_tokens=0)["choices"][0]["logprobs"]
    return math.exp(-statistics.fmean(scores["token_logprobs"][1:]))
