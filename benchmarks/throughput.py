"""Tokens per second on the small model, beside stock Petals, and with --quantize."""

import math
import statistics
from collections.abc import Iterator
from functools import partial

import psutil

from benchmarks import load
from benchmarks.report import Row, medians
from benchmarks.stock import swarm as stock
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from tests.support.cluster import Gateway, Launcher
from tests.support.processes import ROOT

_STANDARD = {"model": load.MODEL, "workers": 1, "nodes": 2}
# Speculation changes these loads by less than the rounds differ.
_SPECULATION_ROUNDS = 15


def run(launcher: Launcher) -> Iterator[Row]:
    ours, plain = launcher.up(**_STANDARD), launcher.up(**_STANDARD, speculate=0)
    checkpoint = SafetensorsSource(load.MODEL)
    options = {"model": checkpoint.folder, "env": stock.TUNED, "device": launcher.device}
    options["dtype"] = "float32" if launcher.device == "cpu" else "bfloat16"
    peer, _ = stock.servers(launcher, list(load.halves()), **options)
    contenders = {
        "ours": partial(load.tokens_per_second, ours.url),
        "stock": stock.Client(launcher, peer=peer, **options).tokens_per_second,
    }
    for clients, each, over_stock in [(1, 2, 1.8), (16, 1, 8)]:
        rates = medians({name: partial(rate, clients, each) for name, rate in contenders.items()})
        row = partial(Row, f"tokens/s, {load.clients(clients)}", rates["ours"])
        yield row("stock Petals", rates["stock"], at_least=over_stock)
        yield _beside_plain(f"tokens/s, {load.clients(clients)}", clients, ours, plain)


def _beside_plain(measure: str, clients: int, ours: Gateway, plain: Gateway) -> Row:
    urls = {"ours": ours.url, "plain": plain.url}
    contenders = {name: partial(load.tokens_per_second, url, clients, 1) for name, url in urls.items()}
    rates = medians(contenders, _SPECULATION_ROUNDS)
    return Row(measure, rates["ours"], "without speculation", rates["plain"], at_least=0.95)


def quantized(launcher: Launcher) -> Iterator[Row]:
    swarms = {kind: launcher.up(**_STANDARD, quantize=kind) for kind in ("none", "int8", "nf4")}
    # Before any load, which fills the prefix caches.
    for kind in ("int8", "nf4"):
        yield Row(
            f"MiB of both nodes, {kind}", _mebibytes(swarms[kind]), "unquantised", _mebibytes(swarms["none"])
        )
    plain = launcher.up(**_STANDARD, quantize="int8", speculate=0)
    contenders = {kind: partial(load.tokens_per_second, swarms[kind].url) for kind in ("int8", "none")}
    rates = medians({name: partial(rate, 16, 1) for name, rate in contenders.items()})
    yield Row("tokens/s, int8, 16 clients", rates["int8"], "unquantised", rates["none"])
    yield _beside_plain("tokens/s, int8, 16 clients", 16, swarms["int8"], plain)
    exact = _perplexity(swarms["none"])
    yield Row("perplexity, int8", _perplexity(swarms["int8"]), "unquantised", exact, at_most=1.03)
    yield Row("perplexity, nf4", _perplexity(swarms["nf4"]), "unquantised", exact)


def _mebibytes(gateway: Gateway) -> float:
    """Their own memory, without mapped libraries."""
    sizes = (psutil.Process(node["pid"]).memory_info() for node in gateway.status()["nodes"])
    return sum(size.rss - size.shared for size in sizes) / 2**20


def _perplexity(gateway: Gateway) -> float:
    """Of the first 1,024 tokens of our licence, with its line breaks taken out."""
    text = " ".join((ROOT / "LICENSE").read_text().split())
    tokens = gateway.http.post("/tokenize", json={"prompt": text}).json()["tokens"][:1024]
    scores = gateway.complete(prompt=tokens, echo=True, logprobs=0, max_tokens=0)["choices"][0]["logprobs"]
    return math.exp(-statistics.fmean(scores["token_logprobs"][1:]))
