"""A real engine on a local route, in this process."""

import asyncio
import threading

import pytest
import torch

from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.engine import engine as engine_module
from petalgate_worker.engine.engine import Engine
from petalgate_worker.engine.local_route import LocalRouter
from petalgate_worker.engine.request import Prompt, Request
from petalgate_worker.engine.sampling.metadata import SamplingParams
from petalgate_worker.engine.scheduling.cost_model import StepCostModel
from petalgate_worker.engine.scheduling.scheduler import SchedulerConfig
from petalgate_worker.engine.speculative.draft_model import DraftModel
from petalgate_worker.engine.speculative.speculator import Speculator
from petalgate_worker.engine.structured.grammar import GrammarCompiler
from petalgate_worker.errors import OverloadedError
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.compute import ComputeThread
from petalgate_worker.model.device import Placement
from petalgate_worker.model.embedding_and_head import EmbeddingAndHead
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from petalgate_worker.model.rows import Outcome
from petalgate_worker.model.runner import ModelRunner
from petalgate_worker.tokenization.tokenizer import Tokenizer
from tests.support.families import SWITCH, family_model
from tests.support.gguf import mixed_gguf
from tests.support.models import VOCAB_SIZE, reference

CPU = Placement(torch.device("cpu"), torch.float32)
# Few tokens to choose from, so the text repeats itself.
NARROW = tuple((token, 9.0 + 2 * (token == 70)) for token in (70, 71))
SAMPLINGS = [
    SamplingParams(temperature=0, logit_bias=NARROW),
    SamplingParams(seed=1, logit_bias=NARROW),
    SamplingParams(seed=2, top_p=0.9, frequency_penalty=0.3, repetition_penalty=1.1),
]


class CountingRouter(LocalRouter):
    steps = draft_tokens = 0

    def __init__(self, *args):
        super().__init__(*args)
        self.missed = []

    async def step(self, rows, hidden):
        self.steps += 1
        self.draft_tokens += sum(max(row.outputs - 1, 0) for row in rows)
        result = await super().step(rows, hidden)
        pairs = zip(rows, result.answers, strict=True)
        self.missed += [row.start for row, answer in pairs if answer.outcome is Outcome.MISS]
        return result


@pytest.fixture
def slow_route(monkeypatch):
    """Whatever the clock says: a second a step, and next to nothing a token."""
    monkeypatch.setattr(StepCostModel, "seconds", lambda self, tokens: 1 + tokens * self.token_seconds)
    monkeypatch.setattr(StepCostModel, "token_seconds", 0.001)


async def generate(model, samplings, speculate, draft=None, prompt=range(3, 303), **options):
    architecture, compute = Architecture(open_source(str(model))), ComputeThread(None, 60)
    tokenizer = Tokenizer(architecture.checkpoint, VOCAB_SIZE)
    draft_model = draft and DraftModel(Architecture(open_source(str(draft))), CPU, tokenizer)
    router = CountingRouter(ModelRunner(architecture, range(4), CPU, 2**24), compute, 256)
    config = SchedulerConfig(8, 256, 1, 1, kv_reset_lengths=architecture.kv_reset_lengths)
    speculator = Speculator(speculate, draft_model, compute)
    engine = Engine(EmbeddingAndHead(architecture, CPU), tokenizer, router, compute, config, speculator)

    async def reply(sampling):
        request = Request(
            "", (Prompt(tuple(prompt), 60),), sampling, 0, ignore_eos=True, logprobs=0, **options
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
    assert not (draft_model and draft_model._runner.occupancy.used_tokens)
    return replies, router


def same(replies, expected):
    return replies == [
        (tokens, text, pytest.approx(logprobs, abs=1e-3)) for tokens, text, logprobs in expected
    ]


@pytest.mark.parametrize("draft", [None, "tiny", "other-weights"])
async def test_speculation_changes_no_token(zoo, tiny, slow_route, draft):
    expected, plain = await generate(tiny, SAMPLINGS, speculate=0)
    replies, speculative = await generate(
        tiny, SAMPLINGS, 8, draft and zoo.get(draft, seed=int(draft != "tiny"))
    )
    assert same(replies, expected)
    assert plain.draft_tokens == 0 < speculative.draft_tokens
    if draft == "tiny":
        # A draft model that is the model itself is always right, sampled or not.
        assert speculative.steps < plain.steps / 4


@pytest.mark.parametrize("drafts_itself", [False, True])
async def test_speculation_changes_no_bit_of_a_quantised_model(zoo, slow_route, drafts_itself):
    model = mixed_gguf(zoo)
    expected, _ = await generate(model, SAMPLINGS, speculate=0)
    replies, speculative = await generate(model, SAMPLINGS, 8, model if drafts_itself else None)
    assert replies == expected and speculative.draft_tokens


async def test_a_draft_stops_at_a_kv_reset_length_and_the_sequence_is_computed_again(zoo, slow_route):
    model, prompt = family_model(zoo, "phi3-longrope"), list(range(3, SWITCH - 2))
    ((tokens, _, _),), router = await generate(model, [SamplingParams(temperature=0)], 8, model, prompt)
    for count, token in enumerate(tokens):
        assert token == reference(model).logits(prompt + tokens[:count])[-1].argmax()
    assert router.draft_tokens
    assert router.missed == [SWITCH]


async def test_ngram_lookup_saves_steps_and_respects_stop_strings(tiny, slow_route):
    ((_, text, _),), _ = await generate(tiny, SAMPLINGS[:1], speculate=0)
    options = {"stop": (text[40:52],), "min_tokens": 30}
    expected, plain = await generate(tiny, SAMPLINGS[:1], 0, **options)
    replies, speculative = await generate(tiny, SAMPLINGS[:1], 8, **options)
    assert same(replies, expected)
    assert 30 < len(expected[0][0]) < 60
    assert speculative.steps < plain.steps


async def test_nothing_is_drafted_where_a_token_costs_as_much_as_a_step(tiny, slow_route, monkeypatch):
    monkeypatch.setattr(StepCostModel, "token_seconds", 10)
    assert (await generate(tiny, SAMPLINGS[:1], 8, tiny))[1].draft_tokens == 0


def test_the_cost_model_splits_a_step_into_a_fixed_part_and_a_part_per_token():
    cost_model = StepCostModel()
    for tokens in (1, 200, 3, 90, 16):
        cost_model.record(tokens, 0.05 + 0.002 * tokens)
    assert (cost_model.token_seconds, cost_model.seconds(10)) == pytest.approx((0.002, 0.07))


async def test_the_batch_runs_on_while_a_grammar_compiles(tiny):
    grammars, held = GrammarCompiler(Tokenizer(SafetensorsSource(str(tiny)), VOCAB_SIZE)), threading.Event()
    compile_ = grammars._cached
    grammars._cached = lambda *args: held.wait(60) and compile_(*args)
    compiling = asyncio.create_task(grammars.compile(pb.Constraint(regex="a")))
    ((tokens, _, _),), _ = await generate(tiny, SAMPLINGS[:1], speculate=0)
    assert (len(tokens), compiling.done()) == (60, False)
    held.set()
    await compiling


async def test_a_keys_large_requests_do_not_shut_out_small_ones_or_other_keys(tiny, monkeypatch):
    monkeypatch.setattr(engine_module, "MAX_WAITING", 20)
    architecture, compute = Architecture(open_source(str(tiny))), ComputeThread(None, 60)
    router = LocalRouter(ModelRunner(architecture, range(4), CPU, 2**20), compute, 256)
    tokenizer, config = Tokenizer(architecture.checkpoint, VOCAB_SIZE), SchedulerConfig(8, 256, 1, 1)
    engine = Engine(
        EmbeddingAndHead(architecture, CPU), tokenizer, router, compute, config, Speculator(0, None, compute)
    )

    def add(n, salt):
        return engine.generate(Request("", (Prompt((5,), 1),), SamplingParams(), 0, n, cache_salt=salt))

    with add(20, "a"), add(1, "a"), add(20, "b"):
        assert engine.load == (0, 41)
        with pytest.raises(OverloadedError, match="of a key"), add(9, "a"):
            pass
