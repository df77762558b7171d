"""A worker that holds the whole model, beside plain transformers. Needs neither hivemind nor any other peer."""

import time
from collections.abc import Iterator
from functools import partial

import torch
import transformers

from benchmarks import load
from benchmarks.report import Row, medians
from petalgate_worker.model.device import choose_dtype, list_devices
from tests.support.cluster import Launcher


def run(launcher: Launcher) -> Iterator[Row]:
    device = list_devices(launcher.device)[0]
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        load.MODEL, dtype=choose_dtype(launcher.dtype, device)
    )
    plain.to(device)
    gateway = launcher.gateway()
    launcher.role("worker", model=load.MODEL, local=True, addr="127.0.0.1:0", gateway=(url := gateway.url))
    gateway.wait_until(lambda status: any(model["ready"] for model in status["models"]), "the worker", 600)

    def plain_rate(clients: int, tokens: int = load.OUTPUT_TOKENS) -> float:
        """All the clients as one batch, with no server."""
        ids = torch.tensor([load.prompt() for _ in range(clients)], device=device)
        options = {"do_sample": True, "top_k": 0, "min_new_tokens": tokens, "max_new_tokens": tokens}
        started = time.perf_counter()
        plain.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu()
        return clients * tokens / (time.perf_counter() - started)

    plain_rate(1, 4)
    for clients in (1, 16):
        rates = medians(
            {"ours": partial(load.tokens_per_second, url, clients, 1), "plain": partial(plain_rate, clients)}
        )
        yield Row(
            f"tokens/s, unsplit, {load.clients(clients)}", rates["ours"], "transformers", rates["plain"]
        )
