from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from petalgate_worker.engine.sampling.logits_processors import process_logits
from petalgate_worker.engine.sampling.metadata import SamplingMetadata, SamplingParams
from petalgate_worker.engine.sampling.sampler import Sampler
from petalgate_worker.engine.sampling.token_counts import TokenCounter
from petalgate_worker.worker.rpc.requests import sampling_defaults

VOCAB = 50
SAMPLER = Sampler(VOCAB, torch.device("cpu"))
LOGITS = 2 * torch.randn(VOCAB, generator=torch.Generator().manual_seed(0))

samplings = st.builds(
    SamplingParams,
    temperature=st.sampled_from([0, 1e-30, 0.5, 1, 2]),
    top_p=st.sampled_from([0, 0.3, 0.9, 1]),
    top_k=st.sampled_from([0, 1, 5, 1000]),
    seed=st.integers(0, 2**64 - 1),
)


def sample(metadata):
    return SAMPLER.sample(LOGITS.repeat(len(metadata), 1), metadata)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1), (0.6, 0, 1), (1.5, 6, 1), (1.0, 0, 0.7), (2.0, 10, 0.8)]
)
def test_tokens_follow_the_distribution_that_transformers_defines(temperature, top_k, top_p):
    scores = LOGITS[None]
    for warper in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or VOCAB),
        TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    expected, count = scores[0].softmax(-1), 10_000
    tokens = sample(
        [
            SamplingMetadata(SamplingParams(temperature, top_p, top_k, seed=1), 0, position)
            for position in range(count)
        ]
    )
    seen = torch.bincount(tokens, minlength=VOCAB)
    assert not seen[expected == 0].any()
    assert ((seen - count * expected).abs() <= 4 * (count * expected).sqrt() + 1).all()


@given(
    st.lists(
        st.tuples(samplings, st.integers(0, 3), st.integers(0, 10**6)).map(
            lambda args: SamplingMetadata(*args)
        ),
        min_size=1,
        max_size=6,
    )
)
def test_a_row_gets_the_same_token_in_any_batch(metadata):
    assert sample(metadata).tolist() == [sample([item]).item() for item in metadata]


@pytest.mark.parametrize(
    "sampling", [SamplingParams(temperature=0), SamplingParams(top_p=0), SamplingParams(top_k=1)]
)
def test_the_narrowest_settings_are_greedy(sampling):
    assert set(sample([SamplingMetadata(sampling, 0, position) for position in range(50)]).tolist()) == {
        LOGITS.argmax().item()
    }


def test_seed_choice_and_position_each_change_the_noise():
    metadata = [
        SamplingMetadata(SamplingParams(seed=0), 0, 0),
        SamplingMetadata(SamplingParams(seed=1), 0, 0),
        SamplingMetadata(SamplingParams(), 1, 0),
        SamplingMetadata(SamplingParams(), 0, 1),
    ]
    correlations = torch.corrcoef(Sampler(20_000, torch.device("cpu")).noise(metadata))
    assert (correlations - torch.eye(4)).abs().max() < 0.03


def test_the_noise_is_fixed_so_that_streams_can_move_between_versions():
    assert sample(
        [SamplingMetadata(SamplingParams(2.0, seed=7), 0, position) for position in range(8)]
    ).tolist() == [
        43,
        43,
        43,
        24,
        42,
        46,
        11,
        23,
    ]


def test_each_row_gets_its_own_penalties_bias_and_mask():
    history = [3, 4, 4, 5, 5, 5]
    metadata = [
        SamplingMetadata(SamplingParams(), 0, 4, history),
        SamplingMetadata(SamplingParams(repetition_penalty=1.7), 0, 4, history),
        SamplingMetadata(
            SamplingParams(presence_penalty=0.5, frequency_penalty=-0.25, logit_bias=((5, 2.0), (9, -100))),
            0,
            4,
            history,
        ),
        SamplingMetadata(SamplingParams(), 0, 0, banned=[1], allowed=bytes([200] * 10 + [0] * (VOCAB - 10))),
    ]
    logits, expected = LOGITS.repeat(4, 1), LOGITS.repeat(4, 1)
    process_logits(logits, metadata)
    expected[1] = RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor([history]), LOGITS[None].clone())
    expected[2, [4, 5, 9]] += torch.tensor([-0.5 + 0.25, -0.5 + 0.75 + 2, -100])
    expected[3, 1] = expected[3, 10:] = -torch.inf
    torch.testing.assert_close(logits, expected)


def test_min_p_keeps_what_transformers_keeps():
    kept = MinPLogitsWarper(0.2)(None, LOGITS[None] / 2)[0].isfinite().nonzero()[:, 0]
    tokens = sample(
        [SamplingMetadata(SamplingParams(2.0, min_p=0.2), 0, position) for position in range(2000)]
    )
    assert tokens.unique().tolist() == kept.tolist()


def test_defaults_come_from_the_generation_config_where_they_are_usable():
    found = sampling_defaults({"temperature": 0.6, "top_k": 20, "top_p": None, "repetition_penalty": -1})
    assert (found.temperature, found.top_k, found.top_p, found.repetition_penalty) == (0.6, 20, 1, 1)
    assert sampling_defaults({"do_sample": False, "temperature": 0.6}).temperature == 0


_TOKENS = st.lists(st.integers(0, 9), max_size=5)


@given(_TOKENS, st.lists(st.tuples(_TOKENS, _TOKENS), max_size=5))
def test_running_counts_equal_a_count_of_the_whole_history(prompt, steps):
    counter, reply = TokenCounter(len(prompt)), []
    for added, draft in steps:
        reply += added
        tokens, counts = counter.count(prompt + reply, draft)
        assert dict(zip(tokens, counts, strict=True)) == dict.fromkeys(prompt, 0) | Counter(reply + draft)
        assert len(tokens) == len({*prompt, *reply, *draft})
