"""The model and the load of the benchmarks, and the engine that serves them."""

import asyncio
import contextlib
import random
import statistics
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Self

import torch

from petalgate_common.config.settings import WorkerSettings
from petalgate_worker.engine.engine import Engine
from petalgate_worker.engine.request import Prompt, Request
from petalgate_worker.engine.route import Router
from petalgate_worker.engine.sampling.metadata import SamplingParams
from petalgate_worker.engine.scheduling.scheduler import SchedulerConfig
from petalgate_worker.engine.speculative.speculator import Speculator
from petalgate_worker.model.block_formats import BlockFormat
from petalgate_worker.model.compute import ComputeThread
from petalgate_worker.model.device import Placement, choose_dtype, list_devices
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.gpu.cards import use_device
from petalgate_worker.model.runner import ModelRunner
from petalgate_worker.model.tracing.traced_model import TracedModel
from petalgate_worker.provision.random_source import RandomSource
from petalgate_worker.tokenization.tokenizer import Tokenizer
from tests.support.models import make_tokenizer

_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
_LLAMA3_8B, _TINY = (128256, 4096, 14336, 32, 8), (320, 256, 256, 4, 1)


class _Source(RandomSource):
    def load_tokenizer(self) -> Any:
        return make_tokenizer()


@dataclass(frozen=True)
class Workload:
    placement: Placement
    config: dict[str, Any]
    # Of the large batch. One sequence alone has `short_prompt` tokens.
    sequences: int
    context: int
    short_prompt: int
    reply: int
    rounds: int
    step_tokens: int

    @classmethod
    def on(cls, device_name: str, blocks: int) -> Self:
        use_device(device := list_devices(device_name)[0])
        tiny, placement = device.type == "cpu", Placement(device, choose_dtype("auto", device))
        config = dict(zip(_SIZES, _TINY if tiny else _LLAMA3_8B, strict=True))
        config |= {
            "model_type": "llama",
            "num_hidden_layers": 2 if tiny else blocks,
            "max_position_embeddings": 8192,
        }
        if tiny:
            return cls(placement, config, 2, 20, 4, 4, 1, 20)
        return cls(
            placement, config, 64, 2048, 32, 128, 3, WorkerSettings().for_device("cuda").max_step_tokens
        )

    def model(self, block_format: BlockFormat | None = None) -> TracedModel:
        return TracedModel(_Source(self.config, self.placement.device, block_format))

    def runner(self, model: TracedModel, span: range, sequences: int) -> ModelRunner:
        layout = model.cache_layout(span, self.placement.dtype)
        kv_bytes = sequences * layout.bytes_for(self.context + 3 * self.reply + 32)
        return ModelRunner(model, span, self.placement, kv_bytes, self.step_tokens)

    def prompts(self, count: int, length: int) -> list[tuple[int, ...]]:
        return [tuple(random.choices(range(3, 256), k=length)) for _ in range(count)]

    @contextlib.asynccontextmanager
    async def engine(
        self, model: TracedModel, router: Router, compute: ComputeThread
    ) -> AsyncIterator[Engine]:
        """As a worker's by default, but with no speculation, which would flatter a random model."""
        await compute(use_device, self.placement.device)
        ends, tokenizer = (
            await compute(EmbeddingAndHead, model, self.placement),
            Tokenizer(model.checkpoint, model.vocab_size),
        )
        config = SchedulerConfig(
            self.sequences, self.step_tokens, 1, 60, 2 * self.sequences * self.context, ()
        )
        engine = Engine(ends, tokenizer, router, compute, config, Speculator(0, None, compute))
        async with asyncio.TaskGroup() as tasks:
            loops = [tasks.create_task(loop) for loop in (engine.run(), router.run())]
            yield engine
            for loop in loops:
                loop.cancel()

    async def single_rate(self, engine: Engine) -> float:
        """The median of the rounds, after one that warms up."""
        prompts = (self.prompts(1, self.short_prompt) for _ in range(self.rounds + 1))
        return statistics.median([await decode_rate(engine, each, self.reply) for each in prompts][1:])


def _request(prompts: list[tuple[int, ...]], reply: int) -> Request:
    asked = tuple(Prompt(each, reply) for each in prompts)
    return Request("", asked, SamplingParams(0), time.monotonic(), ignore_eos=True)


async def prefill_rate(engine: Engine, prompts: list[tuple[int, ...]]) -> float:
    started = time.perf_counter()
    with engine.generate(_request(prompts, 1)) as generation:
        async for _ in generation:
            pass
    return sum(map(len, prompts)) / (time.perf_counter() - started)


async def decode_rate(engine: Engine, prompts: list[tuple[int, ...]], reply: int) -> float:
    """Tokens a second, for as long as every sequence is decoding."""
    marks = []
    with engine.generate(_request(prompts, reply)) as generation:
        async for _ in generation:
            if all(0 < each.generated < reply for each in generation.sequences):
                marks.append((time.perf_counter(), sum(each.generated for each in generation.sequences)))
    (start, first), (end, last) = marks[0], marks[-1]
    return (last - first) / (end - start)


def wait_for(device: torch.device) -> float:
    """The time once the device is idle."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
