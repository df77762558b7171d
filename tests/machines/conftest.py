import pytest

from tests.machines.network import Network


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("network")) as network:
        yield network


@pytest.fixture(scope="session")
def sharded(zoo):
    return zoo.get("six", shard_size="100KB", num_hidden_layers=6)
