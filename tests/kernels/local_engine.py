"""The engine of a `--local` worker, in this process."""

import asyncio

from petalgate_worker.engine.engine import Engine
from petalgate_worker.engine.local_route import LocalRouter
from petalgate_worker.engine.request import Prompt, Request
from petalgate_worker.engine.sampling.metadata import SamplingParams
from petalgate_worker.engine.scheduling.scheduler import SchedulerConfig
from petalgate_worker.engine.speculative.speculator import Speculator
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.compute import ComputeThread
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.runner import ModelRunner
from petalgate_worker.tokenization.tokenizer import Tokenizer

STEP_TOKENS = 32


class LocalEngine:
    def __init__(self, model, placement, kv_bytes=2**22):
        self.architecture = architecture = Architecture(open_source(str(model)))
        self.ends = EmbeddingAndHead(architecture, placement)
        self.runner = ModelRunner(
            architecture, range(architecture.num_blocks), placement, kv_bytes, STEP_TOKENS
        )
        self.tokenizer = Tokenizer(architecture.checkpoint, architecture.vocab_size)

    def generate(self, *batches, count):
        """Greedy sequences for each batch of prompts. A batch finds the prefixes of those before it cached."""
        return asyncio.run(self._generate(batches, count))

    async def _generate(self, batches, count):
        model, compute = self.architecture, ComputeThread(None, 600)
        config = SchedulerConfig(
            8, STEP_TOKENS, 1, 60, 1024, model.kv_reset_lengths, needs_snapshots=model.needs_snapshots
        )
        router = LocalRouter(self.runner, compute, STEP_TOKENS)
        engine = Engine(self.ends, self.tokenizer, router, compute, config, Speculator(0, None, compute))
        running, sequences = asyncio.create_task(engine.run()), []
        for index, batch in enumerate(batches):
            prompts = tuple(Prompt(tuple(each), count) for each in batch)
            with engine.generate(
                Request("", prompts, SamplingParams(0), index, ignore_eos=True)
            ) as generation:
                async for _ in generation:
                    pass
            sequences += generation.sequences
        running.cancel()
        await compute.wait_idle()
        return sequences
