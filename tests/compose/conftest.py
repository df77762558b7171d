import pytest

from tests.support.scripted_worker import ScriptedWorker


@pytest.fixture
def worker():
    worker = ScriptedWorker(num_blocks=4, nodes=[{"peer_id": "Qm123456", "blocks": {"start": 0, "end": 4}}])
    yield worker
    worker.die()


@pytest.fixture
def gateway(launch, worker):
    """With a key, and with no keep-alive events to hide a silence."""
    gateway = launch.gateway(worker=worker.address, api_key="the-key-of-these-tests", ping_interval=600)
    gateway.wait_whole(workers=1, nodes=1)
    return gateway
