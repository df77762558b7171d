"""Tokens per second on the standard load, beside stock Petals and llama.cpp."""

import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import psutil

from benchmarks import llama, load
from benchmarks.report import Row, medians
from benchmarks.stock import swarm as stock
from petalgate_worker.model.loading.checkpoint import Checkpoint
from tests.support.cluster import Gateway, Launcher
from tests.support.processes import ROOT

_STANDARD = {"model": load.MODEL, "workers": 1, "nodes": 2}
# Speculation changes these loads by less than the rounds differ.
_SPECULATION_ROUNDS = 15


def run(launcher: Launcher) -> Iterator[Row]:
    ours, plain = launcher.up(**_STANDARD), launcher.up(**_STANDARD, speculate=0)
    checkpoint = Checkpoint(load.MODEL)
    options = {"model": checkpoint.folder, "env": stock.TUNED, "device": launcher.device}
    options["dtype"] = "float32" if launcher.device == "cpu" else "bfloat16"
    peer, _ = stock.servers(launcher, list(load.halves()), **options)
    contenders = {
        "ours": partial(load.tokens_per_second, ours.url),
        "stock": stock.Client(launcher, peer=peer, **options).tokens_per_second,
        **_llama(launcher, "F32"),
    }
    for clients, each, over_stock, over_llama in [(1, 2, 1.8, 0.8), (16, 1, 8, 1.25)]:
        rates = medians({name: partial(rate, clients, each) for name, rate in contenders.items()})
        row = partial(Row, f"tokens/s, {load.clients(clients)}", rates["ours"])
        yield row("stock Petals", rates["stock"], at_least=over_stock)
        if "llama" in rates:
            yield row("llama.cpp F32", rates["llama"], at_least=over_llama)
        yield _beside_plain(f"tokens/s, {load.clients(clients)}", clients, ours, plain)


def _beside_plain(measure: str, clients: int, ours: Gateway, plain: Gateway) -> Row:
    urls = {"ours": ours.url, "plain": plain.url}
    contenders = {name: partial(load.tokens_per_second, url, clients, 1) for name, url in urls.items()}
    rates = medians(contenders, _SPECULATION_ROUNDS)
    return Row(measure, rates["ours"], "without speculation", rates["plain"], at_least=0.95)


def _llama(launcher: Launcher, kind: str) -> dict[str, Callable[[int, int], float]]:
    """Its build is for the CPU, and its converter for the standard model."""
    if (launcher.device, load.MODEL) != ("cpu", load.STANDARD_MODEL):
        return {}
    url = llama.serve(launcher, load.MODEL, kind)
    return {"llama": partial(load.tokens_per_second, url, **llama.whole_characters(load.MODEL))}


def quantized(launcher: Launcher) -> Iterator[Row]:
    swarms = {kind: launcher.up(**_STANDARD, quantize=kind) for kind in ("none", "int8", "nf4")}
    # Before any load, which fills the prefix caches.
    for kind in ("int8", "nf4"):
        yield Row(
            f"MiB of both nodes, {kind}", _mebibytes(swarms[kind]), "unquantised", _mebibytes(swarms["none"])
        )
    plain = launcher.up(**_STANDARD, quantize="int8", speculate=0)
    contenders = {kind: partial(load.tokens_per_second, swarms[kind].url) for kind in ("int8", "none")}
    rates = medians(
        {name: partial(rate, 16, 1) for name, rate in (contenders | _llama(launcher, "Q8_0")).items()}
    )
    if "llama" in rates:
        yield Row("tokens/s, int8, 16 clients", rates["int8"], "llama.cpp Q8_0", rates["llama"], at_least=2)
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
