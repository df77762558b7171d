"""The command that `/admin/status` gives for a gap. A browser test runs one."""

from petalgate.api.admin.gaps import JoinOptions, find_gaps
from petalgate_proto.v1 import worker_pb2 as pb

OWN, NODE = "/ip4/10.0.0.1/tcp/1/p2p/w", "/ip4/10.0.0.2/tcp/1/p2p/n"


def gap(options, **state):
    (found,) = find_gaps([pb.WorkerState(model="a b", missing_blocks=[{"end": 2}], **state)], options)
    return found


def test_join_names_the_blocks_only_where_they_can_only_mean_this_model():
    assert gap(JoinOptions("http://a:1")).command == "petalgate join http://a:1 --blocks 0:2"
    assert gap(JoinOptions("http://a:1", one_chat_model=False)).command == "petalgate join http://a:1"


def test_a_node_joins_through_one_that_stays_or_else_through_the_worker():
    options, swarm = JoinOptions(has_secret=True, one_chat_model=False), {"addresses": [OWN], "revision": "r"}
    for draining, peer in ((False, NODE), (True, OWN)):
        found = gap(options, swarm=swarm, nodes=[{"address": NODE, "draining": draining}])
        assert found.command == (
            f"""petalgate node --model 'a b' --revision r --peer {peer} --secret "$PETALGATE_SECRET" --blocks 0:2"""
        )
        assert "set PETALGATE_SECRET" in found.note
