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


def assert_serves(gateway, model):
    prompt, plain = [0, 40, 41, 42], reference(model)
    expected = plain.text(plain.greedy(prompt, 24))
    assert gateway.text(prompt=prompt, max_tokens=24, temperature=0, ignore_eos=True) == expected


def places(gateway):
    """What must last across a restart."""
    status = gateway.status()
    return (
        {node["peer_id"]: node["blocks"] for node in status["nodes"]},
        {worker["address"] for worker in status["workers"] if not worker["address"].startswith("unix:")},
    )


def assert_outlasts_a_cut_link(gateway, replicas):
    """`replicas` gives, by peer id, the machines of two nodes that hold the same blocks."""
    expected = undisturbed(gateway, _STREAMS)
    gateway.wait_until(lambda status: not any(node["active"] for node in status["nodes"]), "idle nodes")
    streams = [gateway.stream(**request).read(lambda stream: len(stream.text) > 10) for request in _STREAMS]

    def busy(status):
        return [node["peer_id"] for node in status["nodes"] if node["active"] and node["peer_id"] in replicas]

    victim = gateway.wait_until(busy, "a busy replica")[0]
    with replicas[victim].unplugged():
        # Also shows that the cut came before the streams' end.
        gateway.wait_until(
            lambda status: victim not in [node["peer_id"] for node in status["nodes"]] and busy(status),
            "the other replica to take over",
        )
        assert [stream.read().outcome for stream in streams] == expected
    gateway.wait_until(
        lambda status: victim in [node["peer_id"] for node in status["nodes"]], "the link to be used again"
    )
