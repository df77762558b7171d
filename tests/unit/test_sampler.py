import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from petalgate_worker.engine.draw import Draw, Sampling
from petalgate_worker.engine.sampler import Sampler

VOCAB = 50
SAMPLER = Sampler(VOCAB, torch.device("cpu"))
LOGITS = 2 * torch.randn(VOCAB, generator=torch.Generator().manual_seed(0))

samplings = st.builds(
    Sampling,
    temperature=st.sampled_from([0, 1e-30, 0.5, 1, 2]),
    top_p=st.sampled_from([0, 0.3, 0.9, 1]),
    top_k=st.sampled_from([0, 1, 5, 1000]),
    seed=st.integers(0, 2**64 - 1),
)


def sample(draws):
    return SAMPLER.sample(LOGITS.repeat(len(draws), 1), draws)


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
        [Draw(Sampling(temperature, top_p, top_k, seed=1), 0, position) for position in range(count)]
    )
    seen = torch.bincount(tokens, minlength=VOCAB)
    assert not seen[expected == 0].any()
    assert ((seen - count * expected).abs() <= 4 * (count * expected).sqrt() + 1).all()


@given(st.lists(st.builds(Draw, samplings, st.integers(0, 3), st.integers(0, 10**6)), min_size=1, max_size=6))
def test_a_row_gets_the_same_token_in_any_batch(draws):
    assert sample(draws).tolist() == [sample([draw]).item() for draw in draws]


@pytest.mark.parametrize("sampling", [Sampling(temperature=0), Sampling(top_p=0), Sampling(top_k=1)])
def test_the_narrowest_settings_are_greedy(sampling):
    assert set(sample([Draw(sampling, 0, position) for position in range(50)]).tolist()) == {
        LOGITS.argmax().item()
    }


def test_seed_choice_and_position_each_change_the_noise():
    draws = [
        Draw(Sampling(seed=0), 0, 0),
        Draw(Sampling(seed=1), 0, 0),
        Draw(Sampling(), 1, 0),
        Draw(Sampling(), 0, 1),
    ]
    correlations = torch.corrcoef(Sampler(20_000, torch.device("cpu")).noise(draws))
    assert (correlations - torch.eye(4)).abs().max() < 0.03


def test_the_noise_is_fixed_so_that_streams_can_move_between_versions():
    assert sample([Draw(Sampling(2.0, seed=7), 0, position) for position in range(8)]).tolist() == [
        43,
        43,
        43,
        24,
        42,
        46,
        11,
        23,
    ]
