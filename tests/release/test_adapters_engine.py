"""The stand-ins for what the release's engine had, called as the release spelt them."""

import dataclasses
import importlib

import pytest
import torch

from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.engine.generation import Generation
from petalgate_worker.engine.local_route import LocalRouter
from petalgate_worker.engine.request import Prompt, Request
from petalgate_worker.engine.sampling.metadata import SamplingParams
from petalgate_worker.engine.structured.grammar import GrammarCompiler
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from petalgate_worker.model.rows import Outcome
from petalgate_worker.model.runner import ModelRunner
from petalgate_worker.tokenization.tokenizer import Tokenizer
from tests.support.families import SWITCH, family_model
from tests.support.models import VOCAB_SIZE

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def old(module):
    return importlib.import_module(f"petalgate_worker.{module}")


def open_model(folder):
    return Architecture(SafetensorsSource(str(folder)))


@pytest.mark.parametrize(("table_switch", "draft"), [(None, [7, 8, 9]), (12, [7])])
def test_a_scheduler_cuts_a_draft_at_the_table_switch_of_its_limits(tiny, table_switch, draft):
    runner = ModelRunner(open_model(tiny), range(1), Placement(torch.device("cpu"), torch.float32), 2**20)
    limits = old("engine.scheduler").Limits(4, 64, 1, 1.0, 0, table_switch)
    assert dataclasses.replace(limits, max_active=2).table_switch == table_switch
    scheduler = old("engine.scheduler").Scheduler(LocalRouter(runner, None, 64), limits=limits, give_up=None)
    sequence = old("engine.lane").Sequence(list(range(10)), 100, 0.0)
    scheduler.add(sequence)
    (prefill,) = scheduler.plan(0.0)

    sequence.draft, sequence.losses = [1], 3
    scheduler.extend(sequence, 5)
    assert (sequence.tokens[10:], sequence.draft, sequence.losses) == ([5], [], 0)
    scheduler.complete(prefill, [Outcome.DONE], 0.0)
    sequence.draft = [7, 8, 9]
    (step,) = scheduler.plan(0.0)
    assert step.token_ids == [5, *draft]
    assert [seat.sequence for seat in step.seats] == [sequence]


def test_a_prefix_index_matches_only_on_one_side_of_the_table_switch():
    prefixes = old("engine.prefixes")
    index = prefixes.PrefixIndex(max_parked_tokens=100, table_switch=40)
    holder = prefixes.Holder(1, (), list(range(32)))
    index.grow(holder=holder, length=32)
    assert index.park(holder=holder) == []
    assert index.table_switch == 40
    assert index.match(list(range(40)), 39) == (holder, 32)
    assert index.match(list(range(41)), 40) == (None, 0)
    assert index.forget(holder=holder)
    assert index.match(list(range(40)), 39) == (None, 0)


@pytest.mark.parametrize(("family", "expected"), [("phi3", None), ("phi3-longrope", SWITCH)])
def test_only_longrope_has_a_table_switch(zoo, family, expected):
    model = open_model(family_model(zoo, family))
    assert model.table_switch == old("model.rotary").table_switch(model.config) == expected


def test_the_ends_are_two_matrices_and_a_tied_head_has_two_spellings(zoo):
    model = open_model(family_model(zoo, "llama3"))
    assert model.ends_bytes(torch.bfloat16) == 2 * VOCAB_SIZE * model.hidden_size * 2
    found = model.spellings("lm_head.weight", VOCAB_SIZE)
    assert list(found.items()) == [("lm_head.weight", None), ("model.embed_tokens.weight", None)]


def test_an_expert_is_also_spelt_as_a_part_of_the_stacked_tensor(zoo):
    found = open_model(family_model(zoo, "mixtral")).spellings(
        "model.layers.0.mlp.experts.1.up_proj.weight", 8
    )
    assert found["model.layers.0.mlp.experts.gate_up_proj"] == (1, slice(8, 16))


def test_one_expert_loads_as_a_module(zoo):
    model, cpu = open_model(family_model(zoo, "mixtral")), Placement(torch.device("cpu"), torch.float32)
    expert, experts = (
        old("model.weights").load_module(model, f"model.layers.0.mlp.{name}", cpu)
        for name in ("experts.1", "experts")
    )
    hidden = torch.randn(1, model.hidden_size, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(expert(hidden), experts(hidden, torch.tensor([[1]]), torch.ones(1, 1)))


async def test_a_choice_is_guided_if_its_request_has_a_grammar(tiny):
    tokenizer = Tokenizer(SafetensorsSource(str(tiny)), VOCAB_SIZE)
    request = Request("", (Prompt((5, 6), 4),), SamplingParams(), 0.0)
    grammar = await GrammarCompiler(tokenizer).compile(pb.Constraint(regex="a"))
    free, guided = (Generation(request, tokenizer, each) for each in (None, grammar))
    assert (free.choices[0].guided, guided.choices[0].guided) == (False, True)
    assert free.choices[0].generation is free
    assert free.choices[0].draw(guessed=[7, 8]).position == 2
