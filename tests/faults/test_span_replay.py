"""One of three real nodes is lost, and only its blocks are computed again."""

import os
import signal

import pytest

from tests.support import rpc
from tests.support.families import family_model
from tests.support.gguf import mixed_gguf
from tests.support.streams import LONG, under_way, undisturbed

PROMPT = list(range(3, 303)) * 2
REQUEST = {**LONG, "prompt": PROMPT, "seed": 1, "n": 2, "max_tokens": 200}


def counts(swarm):
    swarm.wait_idle()
    with rpc.connect(swarm.status()["workers"][0]["address"], secret_file=swarm.secret_file) as stub:
        return rpc.state(stub).counts


def lose(swarm, choose_node, number=signal.SIGKILL):
    """Gives the tokens that went down the whole route, and those that went through the new hops alone."""
    expected, before = undisturbed(swarm, [REQUEST]), counts(swarm)
    (stream,) = under_way(swarm, [REQUEST])
    os.kill(swarm.wait_until(lambda status: choose_node(status["nodes"]), "a busy node")["pid"], number)
    assert [stream.read().outcome] == expected
    after = counts(swarm)
    assert after.reroutes > before.reroutes
    return after.tokens - before.tokens, after.replayed_tokens - before.replayed_tokens


def up(launch, model, **options):
    return launch.up(model=model, workers=1, threads=1, speculate=0, steps_in_flight=2, **options)


class TestWithoutReplicas:
    @pytest.fixture(scope="class")
    @classmethod
    def swarm(cls, class_launch, zoo):
        return up(class_launch, mixed_gguf(zoo), nodes=3)

    @pytest.mark.parametrize("index", range(3))
    def test_the_others_keep_their_cache_and_a_shared_prompt_is_replayed_once(self, swarm, index):
        swarm.wait_whole(workers=1, nodes=3)
        whole, replayed = lose(swarm, lambda nodes: nodes[index])
        assert whole <= 2 * 200 < len(PROMPT) <= replayed < 2 * len(PROMPT)


def test_a_draining_node_hands_over_only_its_span_of_a_recurrent_model(launch, zoo):
    swarm = up(launch, family_model(zoo, "qwen3_5"), nodes=2, replicas=2, grace=300)
    swarm.wait_whole(workers=1, nodes=4)
    whole, replayed = lose(
        swarm, lambda nodes: next((n for n in nodes[2:] if n["active"]), None), signal.SIGTERM
    )
    assert replayed >= len(PROMPT) and whole < 2 * 200 + len(PROMPT) + 64


def test_beyond_the_memory_bound_the_whole_route_replays(launch, tiny):
    whole, replayed = lose(up(launch, tiny, nodes=2, replay_memory="64K"), lambda nodes: nodes[1])
    assert (whole > len(PROMPT), replayed) == (True, 0)
