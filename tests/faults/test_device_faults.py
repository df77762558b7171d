"""What a node does when its device fails. The errors are torch's own, raised where a GPU would raise them."""

import pytest

from tests.support.cluster import INSTRUMENTED
from tests.support.streams import SHORT, undisturbed


@pytest.fixture
def swarm(launch, tiny):
    swarm = launch.gateway()
    swarm.fault, swarm.options = (
        launch.folder / "fault",
        {"model": tiny, "peer_dir": launch.folder / "peers", "threads": 1},
    )
    environment = {"FAULT_FILE": str(swarm.fault), "LINK_DELAY": "0.02"}
    swarm.node = launch.role("node", blocks="0:4", program=INSTRUMENTED, env=environment, **swarm.options)
    swarm.worker = launch.role("worker", addr="127.0.0.1:0", gateway=swarm.url, speculate=0, **swarm.options)
    swarm.wait_whole(workers=1, nodes=1)
    return swarm


def test_a_fatal_error_ends_the_node_and_its_stream_goes_on_elsewhere(swarm, launch):
    expected = undisturbed(swarm, SHORT)
    stream = swarm.stream(**SHORT[0]).read(lambda stream: stream.text)
    swarm.fault.write_text("fatal")
    assert swarm.node.wait() == 1
    assert "error: the GPU failed (CUDA error: an illegal memory access" in swarm.node.log
    assert swarm.status()["totals"]["completion_tokens"] < 2 * SHORT[0]["max_tokens"]
    launch.role("node", blocks="0:4", **swarm.options)
    assert [stream.read().outcome] == expected


def test_running_out_of_memory_fails_one_step_and_costs_no_node(swarm):
    requests = [*SHORT, {**SHORT[0], "seed": 2}]
    expected = undisturbed(swarm, requests)
    streams = [swarm.stream(**request).read(lambda stream: stream.text) for request in requests]
    swarm.fault.write_text("memory")
    assert [stream.read().outcome for stream in streams] == expected
    assert swarm.node.log.count("a step ran out of memory") == 1
    assert "WARNING" not in swarm.worker.log
    swarm.wait_idle()
