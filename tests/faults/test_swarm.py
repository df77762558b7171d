"""A swarm put together by hand, as on several machines."""

import signal

import pytest

from tests.interop.swarms import peer_id, wait_equally_near
from tests.support.cluster import INSTRUMENTED, multiaddr
from tests.support.models import EOS
from tests.support.processes import is_gone, wait_for
from tests.support.streams import SHORT, undisturbed

QUICK = {"threads": 1, "announce_period": 0.5}


def spans(status):
    return sorted(node["blocks"] for node in status["nodes"])


def equally_quick(status):
    speeds = [node["blocks_per_second"] for node in status["nodes"]]
    return max(speeds) < 2.5 * min(speeds)


def start_worker(launch, gateway, **options):
    return launch.role("worker", addr="127.0.0.1:0", gateway=gateway.url, threads=1, **options)


class TestFaultyNode:
    """The faulty node is quick and its replica slow, so it is the one in use."""

    @pytest.fixture(scope="class")
    @classmethod
    def swarm(cls, class_launch, tiny):
        gateway = class_launch.gateway()
        gateway.fault, gateway.slow = class_launch.folder / "fault", class_launch.folder / "slow"
        gateway.slow.write_text("slower 4")
        shared = {"model": tiny, "peer_dir": class_launch.folder / "peers"}
        gateway.nodes = [
            class_launch.role(
                "node", blocks="0:4", program=INSTRUMENTED, env={"FAULT_FILE": str(path)}, **shared, **QUICK
            )
            for path in (gateway.fault, gateway.slow)
        ]
        gateway.worker = start_worker(
            class_launch, gateway, step_timeout=8, recovery_timeout=2, prefix_cache=0, speculate=0, **shared
        )
        gateway.wait_whole(workers=1, nodes=2)
        return gateway

    def begin(self, swarm):
        def quicker(status):
            speeds = {node["peer_id"]: node["blocks_per_second"] for node in status["nodes"]}
            faulty, slow = (speeds.get(peer_id(node), 0) for node in swarm.nodes)
            return faulty > 1.5 * slow > 0

        swarm.wait_until(quicker, "the nodes to have measured themselves")
        wait_equally_near(swarm)
        swarm.wait_idle()
        return undisturbed(swarm, SHORT)

    def test_one_requests_overflow_costs_nobody_else_a_node(self, swarm):
        expected, poison = self.begin(swarm), {"prompt": [5] * 50, "temperature": 0}
        sound = swarm.text(**poison)
        stream = swarm.stream(**SHORT[0]).read(lambda stream: stream.text)
        swarm.fault.write_text("overflow 50")
        # It stays slow meanwhile: a node keeps the best of its last speeds for minutes.
        swarm.slow.write_text("slower 4\noverflow 50")
        try:
            assert "NaN on every route" in swarm.post(**poison).json()["error"]["message"]
            swarm.slow.write_text("slower 4")
            assert swarm.text(**poison) == sound
        finally:
            swarm.fault.unlink()
        assert [stream.read().outcome] == expected
        assert "not using node" not in swarm.worker.log

    def test_a_long_step_is_not_a_hang(self, swarm):
        expected = self.begin(swarm)
        swarm.fault.write_text("pause 6.5")
        try:
            assert undisturbed(swarm, SHORT) == expected
        finally:
            swarm.fault.unlink()
        assert "node" not in "".join(line for line in swarm.worker.log.splitlines() if "WARNING" in line)

    @pytest.mark.parametrize(
        ("fault", "reason"), [("nan", "NaN"), ("shape", "not the states"), ("hang", "its step")]
    )
    def test_a_node_that_answers_wrongly_counts_as_lost(self, swarm, fault, reason):
        expected = self.begin(swarm)
        stream = swarm.stream(**SHORT[0]).read(lambda stream: stream.text)
        swarm.fault.write_text(fault)
        try:
            assert [stream.read().outcome] == expected
        finally:
            swarm.fault.unlink()
        assert reason in swarm.worker.log

    def test_with_no_node_left_a_stream_ends_in_an_error_and_no_p2pd_stays(self, swarm):
        stream = swarm.stream(prompt="hi", max_tokens=4000, ignore_eos=True).read(lambda stream: stream.text)
        family = [process for node in swarm.nodes for process in node.family()]
        for node in swarm.nodes:
            node.signal(signal.SIGKILL)
        assert "blocks 0:4" in stream.read().error["message"]
        assert (stream.finishes, stream.done) == ({}, False)
        wait_for(lambda: all(map(is_gone, family)), "p2pd to end")


def test_nodes_choose_their_blocks_close_gaps_and_outlive_the_founder(launch, tiny, zoo):
    gateway = launch.gateway()
    founder = launch.role("node", model=tiny, blocks="0:2", **QUICK)
    address = multiaddr(founder)
    founder.wait_for_log("serving blocks 0:2")
    roaming = {"model": tiny, "peer": address, "num_blocks": 2, "rebalance_after": 1, **QUICK}
    worker = start_worker(launch, gateway, model=tiny, peer=address)
    launch.role("node", **roaming).wait_for_log("serving blocks 2:4")
    gateway.wait_whole(workers=1, nodes=2)
    expected = undisturbed(gateway, SHORT)

    # With a fixed replica of 2:4, the roaming node is free to take over the founder's blocks.
    launch.role("node", model=tiny, peer=address, blocks="2:4", **QUICK)
    gateway.wait_whole(workers=1, nodes=3)
    founder.close()
    gateway.wait_until(lambda status: spans(status) == [[0, 2], [2, 4]], "a node to move to 0:2")
    gateway.wait_whole(workers=1, nodes=2)
    assert undisturbed(gateway, SHORT) == expected

    # The founder was given no --peer: it is back, under its old address, through those that it knew.
    founder.start()
    impostor = {"model": zoo.get("other-weights", seed=1), "dht_prefix": "tiny-hf", "blocks": "0:4"}
    assert multiaddr(founder) == address
    launch.role("node", peer=address, **impostor, **QUICK)
    recut = zoo.get("other-shards", seed=1, shard_size="100KB")
    launch.role("node", peer=address, **{**impostor, "model": recut}, **QUICK)
    worker.wait_for_log(r"holds other weights under the same name \(model.safetensors differs")
    worker.wait_for_log(r"holds other weights under the same name \(ours have no 'model-0")
    gateway.wait_until(lambda status: spans(status) == [[0, 2], [0, 2], [2, 4]], "the founder's return")


def test_a_stream_outgrows_a_small_replica_and_a_hung_node_ends_itself(launch, tiny):
    gateway, fault = launch.gateway(), launch.folder / "fault"
    shared = {"model": tiny, "peer_dir": launch.folder / "peers"}
    faulty = {"program": INSTRUMENTED, "env": {"FAULT_FILE": str(fault)}, "step_timeout": 2}
    large = launch.role("node", blocks="0:4", **faulty, **shared, **QUICK)
    launch.role("node", blocks="0:4", kv_memory=256 * 1024, **shared, **QUICK)
    start_worker(launch, gateway, **shared)
    gateway.wait_whole(workers=1, nodes=2)
    gateway.wait_until(equally_quick, "the nodes to have measured themselves")
    wait_equally_near(gateway)
    growing = gateway.stream(prompt="hi", max_tokens=300, n=12, ignore_eos=True)
    gateway.wait_until(lambda status: all(node["active"] for node in status["nodes"]), "work on both")
    assert growing.read().usage["completion_tokens"] == 3600

    # With no limit of its own, a chat must not need the largest node: it ends at a token that it is made to write.
    fault.write_text("hang")
    chat = {"messages": [{"role": "user", "content": "hi"}], "min_tokens": 5, "logit_bias": {EOS: 100}}
    assert gateway.complete(**chat, n=12)["usage"]["completion_tokens"] == 12 * 6
    assert large.wait() == 1
    assert "raise --step-timeout" in large.log
