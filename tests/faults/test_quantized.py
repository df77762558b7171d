"""A quantised model rounds its activations, so a last bit would become another text. It must never differ."""

import psutil
import pytest

from tests.support.gguf import mixed_gguf
from tests.support.streams import REQUESTS, one_busy, under_way, undisturbed


@pytest.fixture(scope="module")
def swarm(module_launch, zoo):
    return module_launch.up(model=mixed_gguf(zoo), workers=1, nodes=2, threads=1, grace=0, max_step_tokens=48)


@pytest.fixture(scope="module")
def alone(swarm):
    return [swarm.stream(**request).read().outcome for request in REQUESTS]


def test_the_text_is_the_same_in_a_batch(swarm, alone):
    assert "Q4_K uses the" in swarm.process.log
    assert undisturbed(swarm) == alone


def test_the_text_is_the_same_after_a_killed_node(swarm, alone):
    streams = under_way(swarm, REQUESTS)
    victim = one_busy(swarm, "nodes")["pid"]
    psutil.Process(victim).kill()
    assert [stream.read().outcome for stream in streams] == alone
    assert victim not in [node["pid"] for node in swarm.status()["nodes"]]
