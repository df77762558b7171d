"""The stand-ins for what the release's model and swarm packages had."""

import pytest
import torch

from petalgate_common.config.settings import ModelSettings
from petalgate_common.errors import StartupError
from petalgate_worker.model import device
from petalgate_worker.worker.grpc_server import GrpcServer

CPU = torch.device("cpu")


def test_kv_store_takes_the_shape_as_numbers():
    with pytest.deprecated_call():
        from petalgate_worker.model.kv import KvStore

    placement = device.Placement(CPU, torch.bfloat16)
    store = KvStore(layers=3, kv_heads=2, head_dim=8, max_pages=4, placement=placement)
    store.grow(4)
    assert [(layer.shape, layer.dtype) for layer in store.layers] == [((64, 2, 2, 8), torch.bfloat16)] * 3
    assert len({layer.data_ptr() for layer in store.layers}) == 3


def test_the_kv_budget_is_a_share_of_what_the_weights_leave():
    with pytest.deprecated_call():
        budget = device.kv_budget_bytes
    assert budget(ModelSettings(max_memory=5000), CPU, 1000) == 2000
    assert budget(ModelSettings(max_memory=5000, kv_memory=300), CPU, 1000) == 300
    with pytest.raises(StartupError, match="too little memory"):
        budget(ModelSettings(max_memory=5000), CPU, 5001)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_hops_take_their_link_by_name_and_are_equal_by_link_and_span():
    from petalgate_worker.swarm.link import NodeHop
    from petalgate_worker.swarm.stock.link import StockHop

    for kind in (NodeHop, StockHop):
        hop = kind(link="a", span=range(2))
        assert hop.link == "a"
        assert len({hop, kind("a", range(2)), kind("b", range(2)), kind("a", range(3))}) == 3


def test_the_grpc_server_is_still_in_the_rpc_package():
    with pytest.deprecated_call():
        from petalgate_worker.rpc.server import Server

    assert Server is GrpcServer
