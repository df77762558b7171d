"""The standard load: SmolLM2-1.7B at Q4_K_M on a worker and two nodes, beside llama.cpp on the same file."""

import asyncio
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from benchmarks import llama, load
from benchmarks.report import ROUNDS, Row, medians
from tests.support.cluster import Gateway, Launcher
from tests.support.processes import ROOT

_CLIENTS = 16
_LONG_PROMPT = 2048
_PERPLEXITY_CONTEXT, _PERPLEXITY_CHUNKS = 512, 4
# Which is faster depends on the processor and on the load, so both run and the better one counts.
PEER_SETTINGS = {f"flash attention {state}": ["--flash-attn", state] for state in ("on", "off")}


class _Server(NamedTuple):
    url: str
    # Of each request.
    options: dict[str, object]

    def rate(self, clients: int) -> float:
        return load.tokens_per_second(self.url, clients, 1, **self.options)

    def long_prompt(self) -> tuple[float, float]:
        """The tokens per second of its prefill, and of the reply."""

        async def run() -> tuple[float, float]:
            async with load.open_session() as session:
                started = time.perf_counter()
                reply = await load.stream(
                    session, self.url, load.body(load.prompt(_LONG_PROMPT), **self.options)
                )
            first, last = reply.times[0], reply.times[-1]
            return _LONG_PROMPT / (first - started), (reply.tokens - 1) / (last - first)

        return asyncio.run(run())


def run(launcher: Launcher) -> Iterator[Row]:
    path = llama.standard_gguf()
    options = llama.whole_characters(llama.STANDARD_MODEL)
    gateway = launcher.up(model=path, workers=1, nodes=2)

    def compare(
        measure: Callable[[_Server], float],
        slots: int = 1,
        context: int = 256,
        rpc_servers: int = 0,
        rounds: int = ROUNDS,
    ) -> tuple[dict[str, float], dict[str, _Server]]:
        with Launcher(launcher.folder) as peers:
            servers = {"ours": _Server(gateway.url, {})}
            for name, settings in PEER_SETTINGS.items():
                split = llama.rpc_servers(peers, rpc_servers) if rpc_servers else []
                servers[name] = _Server(
                    llama.serve(peers, path, slots, context, [*settings, *split]), options
                )
            return medians(
                {name: partial(measure, server) for name, server in servers.items()}, rounds
            ), servers

    yield best_peer_row("tokens/s, 1 client", compare(lambda server: server.rate(1))[0], 0.85)
    rates, _ = compare(lambda server: server.rate(1), rpc_servers=2)
    yield best_peer_row("tokens/s, 1 client", rates, 1.3, "llama.cpp over two RPC servers")
    rates, _ = compare(lambda server: server.rate(_CLIENTS), slots=_CLIENTS)
    yield best_peer_row(f"tokens/s, {_CLIENTS} clients", rates, 1.75)

    replies: dict[str, list[float]] = {}

    def prefill(server: _Server) -> float:
        prompt_rate, reply_rate = server.long_prompt()
        print(f"  then {reply_rate:.4g}", file=sys.stderr)
        replies.setdefault(server.url, []).append(reply_rate)
        return prompt_rate

    rates, servers = compare(prefill, context=_LONG_PROMPT + 256, rounds=2)
    yield best_peer_row(f"tokens/s, prefill of {_LONG_PROMPT:,} tokens", rates, 1.25)
    rates = {name: statistics.median(replies[server.url]) for name, server in servers.items()}
    yield best_peer_row(f"tokens/s, 1 client after {_LONG_PROMPT:,} tokens", rates, 0.85)


def best_peer_row(measure: str, rates: dict[str, float], at_least: float, peer: str = "llama.cpp") -> Row:
    best = max(PEER_SETTINGS, key=rates.__getitem__)
    return Row(measure, rates["ours"], f"{peer}, {best},", rates[best], at_least=at_least)


def perplexity(launcher: Launcher) -> Iterator[Row]:
    path, text = llama.standard_gguf(), launcher.folder / "text"
    text.write_text(" ".join((ROOT / "LICENSE").read_text().split()))
    ours = _perplexity(launcher.up(model=path, workers=1, nodes=2), text.read_text())
    # llama.cpp rounds activations more coarsely than we do, except beside weights in floats.
    peers = {"llama-perplexity": path, "llama-perplexity, the file dequantised,": llama.dequantized(path)}
    for name, file in peers.items():
        peer = llama.perplexity(file, text, _PERPLEXITY_CONTEXT, _PERPLEXITY_CHUNKS)
        yield Row("perplexity", ours, name, peer, at_most=1.005)


def _perplexity(gateway: Gateway, text: str) -> float:
    """Scores the tokens that `llama.perplexity` scores."""
    tokens = gateway.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    scores = []
    for start in range(0, _PERPLEXITY_CHUNKS * _PERPLEXITY_CONTEXT, _PERPLEXITY_CONTEXT):
        reply = gateway.complete(
            prompt=tokens[start : start + _PERPLEXITY_CONTEXT], echo=True, logprobs=0, max_tokens=0
        )
        scores += reply["choices"][0]["logprobs"]["token_logprobs"][_PERPLEXITY_CONTEXT // 2 + 1 :]
    return math.exp(-statistics.fmean(scores))
