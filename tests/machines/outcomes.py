"""What every cluster here must do, however it was started."""

import json

from tests.support.models import reference
from tests.support.streams import undisturbed

# Long enough to be under way when a link is cut.
_STREAMS = [{"prompt": "hi", "max_tokens": 700, "ignore_eos": True, "seed": seed} for seed in (1, 2)]


def shards_of(model, blocks, *, ends=False):
    index = json.loads((model / "model.safetensors.index.json").read_text())["weight_map"]
    return {
        shard
        for name, shard in index.items()
        if (int(name.split(".")[2]) in range(*blocks) if name.startswith("model.layers.") else ends)
    }


def assert_serves(gateway, folder, **named):
    prompt, plain = [0, 40, 41, 42], reference(folder)
    expected = plain.text(plain.greedy(prompt, 24))
    assert gateway.text(prompt=prompt, max_tokens=24, temperature=0, ignore_eos=True, **named) == expected


def places(gateway):
    """What must last across a restart."""
    status = gateway.status()
    return (
        {node["peer_id"]: node["blocks"] for node in status["nodes"]},
        {worker["address"] for worker in status["workers"] if not worker["address"].startswith("unix:")},
    )


def without_a_cut(gateway):
    return undisturbed(gateway, _STREAMS)


def assert_outlasts_a_cut_link(gateway, replicas, expected):
    """`replicas` gives, by peer id, the machines of two nodes that hold the same blocks."""
    gateway.wait_until(lambda status: not any(node["active"] for node in status["nodes"]), "idle nodes")
    streams = [gateway.stream(**request).read(lambda stream: len(stream.text) > 10) for request in _STREAMS]

    def busy(status):
        return [node["peer_id"] for node in status["nodes"] if node["active"] and node["peer_id"] in replicas]

    victim = gateway.wait_until(busy, "a busy replica")[0]
    cut_at = gateway.status()["time"]

    def connected(status):
        return victim in [node["peer_id"] for node in status["nodes"]]

    def displaced(status):
        kinds = {event["kind"] for event in status["events"] if event["time"] > cut_at}
        return kinds & {"stream_rerouted", "stream_moved"}

    with replicas[victim].unplugged():
        assert [stream.read().outcome for stream in streams] == expected
        # Shows that the cut came before the streams' end. An event lasts, and a busy replica does not.
        gateway.wait_until(displaced, "a stream to have left the replica")
        gateway.wait_until(lambda status: not connected(status), "the connection to be given up")
    gateway.wait_until(connected, "the connection to be made again")
