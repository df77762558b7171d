"""A real engine on local blocks, in this process."""

import asyncio
import threading

import pytest
import torch

from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.engine.draft_model import DraftModel
from petalgate_worker.engine.draw import Sampling
from petalgate_worker.engine.engine import Engine
from petalgate_worker.engine.grammar import Grammars
from petalgate_worker.engine.local import LocalBlocks
from petalgate_worker.engine.pace import Pace
from petalgate_worker.engine.request import Prompt, Request
from petalgate_worker.engine.scheduler import Limits
from petalgate_worker.engine.speculation import Speculator
from petalgate_worker.engine.tokenizer import Tokenizer
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.compute import Compute
from petalgate_worker.model.device import Placement
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.loading.checkpoint import Checkpoint
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.runner import ModelRunner
from tests.support.gguf import mixed_gguf
from tests.support.models import VOCAB_SIZE

CPU = Placement(torch.device("cpu"), torch.float32)
# Few tokens to choose from, so the text repeats itself.
NARROW = tuple((token, 9.0 + 2 * (token == 70)) for token in (70, 71))
SAMPLINGS = [
    Sampling(temperature=0, logit_bias=NARROW),
    Sampling(seed=1, logit_bias=NARROW),
    Sampling(seed=2, top_p=0.9, frequency_penalty=0.3, repetition_penalty=1.1),
]


class CountingBlocks(LocalBlocks):
    steps = guesses = 0

    async def step(self, rows, hidden):
        self.steps += 1
        self.guesses += sum(max(row.outputs - 1, 0) for row in rows)
        return await super().step(rows, hidden)


@pytest.fixture
def pace(monkeypatch):
    """A slow link, whatever the clock says: a second a step, and next to nothing a token."""
    monkeypatch.setattr(Pace, "seconds", lambda self, tokens: 1 + tokens * self.token_seconds)
    monkeypatch.setattr(Pace, "token_seconds", 0.001)


async def generate(model, samplings, speculate, draft=None, **options):
    architecture, compute = Architecture(open_source(str(model))), Compute(None, 60)
    tokenizer = Tokenizer(architecture.checkpoint, VOCAB_SIZE)
    drafter = draft and DraftModel(Architecture(open_source(str(draft))), CPU, tokenizer)
    blocks = CountingBlocks(ModelRunner(architecture, range(4), CPU, 2**24), compute, 256)
    limits, speculator = Limits(8, 256, 1, 1), Speculator(speculate, drafter, compute)
    engine = Engine(EmbeddingAndHead(architecture, CPU), tokenizer, blocks, compute, limits, speculator)

    async def reply(sampling):
        request = Request(
            "", (Prompt(tuple(range(3, 303)), 60),), sampling, 0, ignore_eos=True, logprobs=0, **options
        )
        with engine.generate(request) as generation:
            deltas = [delta async for batch in generation for delta in batch]
        scores = [score for delta in deltas for score in delta.logprobs]
        return [s.token for s in scores], "".join(d.text for d in deltas), [s.logprob for s in scores]

    running = asyncio.create_task(engine.run())
    try:
        replies = await asyncio.gather(*map(reply, samplings))
    finally:
        running.cancel()
    await compute(lambda: None)
    assert not (drafter and drafter._blocks.occupancy.used_tokens)
    return replies, blocks


def same(replies, expected):
    return replies == [
        (tokens, text, pytest.approx(logprobs, abs=1e-3)) for tokens, text, logprobs in expected
    ]


@pytest.mark.parametrize("draft", [None, "tiny", "other-weights"])
async def test_speculation_changes_no_token(zoo, tiny, pace, draft):
    expected, plain = await generate(tiny, SAMPLINGS, speculate=0)
    replies, guessing = await generate(
        tiny, SAMPLINGS, 8, draft and zoo.get(draft, seed=int(draft != "tiny"))
    )
    assert same(replies, expected)
    assert plain.guesses == 0 < guessing.guesses
    if draft == "tiny":
        # A draft model that is the model itself is always right, sampled or not.
        assert guessing.steps < plain.steps / 4


@pytest.mark.parametrize("drafts_itself", [False, True])
async def test_speculation_changes_no_bit_of_a_quantised_model(zoo, pace, drafts_itself):
    model = mixed_gguf(zoo)
    expected, _ = await generate(model, SAMPLINGS, speculate=0)
    replies, guessing = await generate(model, SAMPLINGS, 8, model if drafts_itself else None)
    assert replies == expected and guessing.guesses


async def test_looking_up_repeats_saves_steps_and_respects_stop_strings(tiny, pace):
    ((_, text, _),), _ = await generate(tiny, SAMPLINGS[:1], speculate=0)
    options = {"stop": (text[40:52],), "min_tokens": 30}
    expected, plain = await generate(tiny, SAMPLINGS[:1], 0, **options)
    replies, guessing = await generate(tiny, SAMPLINGS[:1], 8, **options)
    assert same(replies, expected)
    assert 30 < len(expected[0][0]) < 60
    assert guessing.steps < plain.steps


async def test_nothing_is_guessed_where_a_token_costs_as_much_as_a_step(tiny, pace, monkeypatch):
    monkeypatch.setattr(Pace, "token_seconds", 10)
    assert (await generate(tiny, SAMPLINGS[:1], 8, tiny))[1].guesses == 0


def test_the_pace_splits_a_step_into_a_fixed_part_and_a_part_per_token():
    pace = Pace()
    for tokens in (1, 200, 3, 90, 16):
        pace.record(tokens, 0.05 + 0.002 * tokens)
    assert (pace.token_seconds, pace.seconds(10)) == pytest.approx((0.002, 0.07))


async def test_the_batch_runs_on_while_a_grammar_compiles(tiny):
    grammars, held = Grammars(Tokenizer(Checkpoint(str(tiny)), VOCAB_SIZE)), threading.Event()
    compile_ = grammars._cached
    grammars._cached = lambda *args: held.wait(60) and compile_(*args)
    compiling = asyncio.create_task(grammars.compile(pb.Constraint(regex="a")))
    ((tokens, _, _),), _ = await generate(tiny, SAMPLINGS[:1], speculate=0)
    assert (len(tokens), compiling.done()) == (60, False)
    held.set()
    await compiling
