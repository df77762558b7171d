import queue
from types import SimpleNamespace

from petalgate.cluster import heartbeat
from petalgate.cluster.machine_state import MachineState
from petalgate.launch.supervisor.log_mux import LogMux
from petalgate_common.cluster.messages import ClusterConfig, ClusterDefaults, HeartbeatReply
from petalgate_common.model_store.store import Manifest

NODE = "/ip4/127.0.0.1/tcp/31337/p2p/Qm1"


def test_a_node_that_has_started_is_reported_without_waiting_for_the_period(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "_PERIOD_SECONDS", 600)
    config = ClusterConfig(
        manifest=Manifest(model="m", revision=None, num_blocks=1, texts={}, shards={}),
        local=False,
        dht_prefix=None,
        chat_template=None,
        defaults=ClusterDefaults(dtype="auto", quantize="none", max_context=None),
    )
    received = queue.Queue()

    def request(_method, _target, _kind, machine):
        received.put(machine)
        return HeartbeatReply(card_digest=config.digest(), peers=())

    gateway, state = SimpleNamespace(request=request), MachineState(tmp_path, tmp_path)
    sender = heartbeat.HeartbeatSender(gateway, state, config, {}, tmp_path, LogMux("join", "text"))
    with sender.running():
        assert received.get(timeout=30).peers == ()
        (tmp_path / "Qm1.peer").write_text(NODE)
        sender.send_if_changed()
        assert received.get(timeout=30).peers == (NODE,)
