"""Models with experts, recurrent layers, windows and latents, in published shapes with random weights."""

import asyncio
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks import llama, load, random_model
from benchmarks.report import ROUNDS, Row, medians
from benchmarks.standard import PEER_SETTINGS, best_peer_row
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.kv_cache.span_cache import SpanCache
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.rows import Outcome
from petalgate_worker.model.rows import Row as StepRow
from petalgate_worker.model.tracing.traced_model import STEP_TOKENS
from tests.support.cluster import Launcher

_CLIENTS = 16
_CACHED_TOKENS = 32_000
# After the longer reply, the snapshot of the prompt's end shares no page with the current window.
_REPLY_TOKENS = (256, 2048)
_GEMMA_27B = {
    "num_hidden_layers": 62,
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "sliding_window": 1024,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
}
_GEMMA_31B = _GEMMA_27B | {
    "num_hidden_layers": 60,
    "head_dim": 256,
    "hidden_size_per_layer_input": 0,
    "global_head_dim": 512,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
}
# For each shape: its type and config, and by hand the 16-bit values that its windows or latents need.
_CACHES = {
    "Gemma 3 27B": ("gemma3_text", _GEMMA_27B, (52 * 1024 + 10 * _CACHED_TOKENS) * 2 * 16 * 128),
    "Gemma 4 31B": ("gemma4_text", _GEMMA_31B, 2 * (50 * 1024 * 16 * 256 + 10 * _CACHED_TOKENS * 4 * 512)),
    "DeepSeek-V3": ("deepseek_v3", {}, 61 * _CACHED_TOKENS * (512 + 64)),
}


def experts(launcher: Launcher) -> Iterator[Row]:
    path = random_model.qwen3_moe_gguf()
    yield from _rates(
        launcher, launcher.up(model=path, workers=1, nodes=2).url, path, "Qwen3-30B-A3B", 0.75, 1.25
    )


def hybrid(launcher: Launcher) -> Iterator[Row]:
    path = random_model.qwen3_5_moe_gguf()
    url = launcher.up(model=path, workers=1, nodes=2).url
    yield from _rates(launcher, url, path, "Qwen3.5-35B-A3B", 0.6, 1)
    rounds = [asyncio.run(_two_turns(url)) for _ in range(ROUNDS)]
    cold, warm = map(statistics.median, zip(*rounds, strict=True))
    yield Row("s to a hybrid model's second turn, after 1,500 tokens", warm, "cold", cold, at_most=0.1)


def _rates(launcher: Launcher, url: str, path: Path, shape: str, *targets: float) -> Iterator[Row]:
    for clients, target in zip((1, _CLIENTS), targets, strict=True):
        with Launcher(launcher.folder) as peers:
            urls = {
                name: llama.serve(peers, path, clients, 256, options)
                for name, options in PEER_SETTINGS.items()
            }
            urls = {"ours": url, **urls}
            rates = medians(
                {name: partial(load.tokens_per_second, each, clients, 1) for name, each in urls.items()}
            )
        yield best_peer_row(f"tokens/s, {shape}'s shape, {load.clients(clients)}", rates, target)


async def _two_turns(url: str) -> tuple[float, float]:
    """As in a chat, the second prompt drops the last tokens of the first, so it has to start from a snapshot."""
    async with load.open_session() as session:
        first = load.prompt(1500)
        cold = await load.first_token_seconds(session, url, first)
        return cold, await load.first_token_seconds(session, url, first[:-2] + load.prompt(18))


def cache(launcher: Launcher) -> Iterator[Row]:
    """A node's own cache goes through a prompt and a reply. Its tensors are on `meta`, and no layer runs."""
    for shape, (kind, options, needed_values) in _CACHES.items():
        transformers.AutoConfig.for_model(kind, **options).save_pretrained(launcher.folder / kind)
        model = Architecture(open_source(str(launcher.folder / kind)))
        for reply in _REPLY_TOKENS:
            measure = (
                f"peak MiB of cache, {shape}'s shape, {_CACHED_TOKENS:,} tokens with a reply of {reply:,}"
            )
            yield Row(
                measure, _peak_bytes(model, reply) / 2**20, "needed", 2 * needed_values / 2**20, at_most=1.25
            )


def _peak_bytes(model: Architecture, reply: int) -> int:
    span, prompt = range(model.num_blocks), _CACHED_TOKENS - reply
    layout = model.cache_layout(span, torch.float16)
    held = SpanCache(model.cache_specs(span, torch.float16), layout, 2**40, torch.device("meta"))
    rows = [
        StepRow(0, at, min(STEP_TOKENS, prompt - at), 1, reserve=prompt)
        for at in range(0, prompt, STEP_TOKENS)
    ]
    rows += [StepRow(0, at, 1, 1, reserve=at + 1) for at in range(prompt, _CACHED_TOKENS)]
    peak = 0
    for row in rows:
        if held.admit([(0, row)], span).answers[0].outcome is not Outcome.DONE:
            raise RuntimeError(f"the cache refused {row}")
        peak = max(peak, held.manager.used_bytes)
    return peak
