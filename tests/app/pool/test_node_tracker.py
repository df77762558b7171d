"""What the gateway concludes about a node that is no longer reported."""

from petalgate.pool.node_tracker import SEARCH_SECONDS, NodeTracker
from petalgate.pool.registry import NodeReport
from petalgate_proto.v1 import worker_pb2 as pb

NODE = pb.NodeState(peer_id="a", blocks={"start": 0, "end": 4})


def worker(name, *nodes, model="m", **fields):
    return pb.WorkerState(id=name, model=model, nodes=nodes, **fields)


class Cluster:
    def __init__(self):
        self.tracker = NodeTracker()
        assert self.see(0, worker("first", NODE)) == ["joined"]

    def see(self, now, *workers):
        reports = {node.peer_id: NodeReport(each.model, node, 1) for each in workers for node in each.nodes}
        return [change for change, _ in self.tracker.update(reports, workers, now)]


def test_a_node_is_lost_when_a_worker_that_had_it_has_it_no_more():
    cluster = Cluster()
    assert cluster.see(1, worker("first")) == ["lost"]
    assert cluster.see(2, worker("first")) == []
    assert cluster.see(3, worker("first", NODE)) == ["joined"]


def test_a_new_worker_has_time_to_find_a_node_and_another_models_worker_does_not_count():
    cluster = Cluster()
    other = worker("other", model="n")
    assert cluster.see(1, other) == cluster.see(1000, other) == []
    assert cluster.tracker.nodes["a"].phase == "unknown"
    assert cluster.see(1001, worker("second")) == cluster.see(1000 + SEARCH_SECONDS, worker("second")) == []
    assert cluster.see(1001 + SEARCH_SECONDS, worker("second")) == ["lost"]


def test_a_node_that_is_found_again_is_no_news():
    cluster = Cluster()
    assert cluster.see(1) == cluster.see(2, worker("second")) == cluster.see(3, worker("second", NODE)) == []


def test_a_node_that_drained_has_stopped_though_it_was_never_seen_draining():
    assert Cluster().see(1, worker("first", swarm={"stopped_nodes": ["a"]})) == ["stopped"]


def test_the_nodes_of_an_unloaded_model_are_not_lost_when_it_is_loaded_again():
    cluster = Cluster()
    assert cluster.see(1, worker("first", phase=pb.PHASE_DRAINING)) == []
    cluster.tracker.release("m")
    assert cluster.see(2, worker("second")) == cluster.see(1000, worker("second")) == []
    assert not cluster.tracker.nodes


def test_nodes_that_come_and_go_are_forgotten_in_the_end():
    cluster = Cluster()
    for index in range(1, 400):
        cluster.see(index, worker("first", pb.NodeState(peer_id=str(index), blocks={"end": index})))
    assert len(cluster.tracker.nodes) == 257
