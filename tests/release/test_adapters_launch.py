import importlib

import pytest

from petalgate_common.config.provision_messages import ResourceRequest
from petalgate_common.config.settings import NodeSettings

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def test_derive_prefers_later_sources_and_passes_over_none():
    derive = importlib.import_module("petalgate.launch.roles").derive
    node = derive(NodeSettings, NodeSettings(device="cpu", threads=1), ResourceRequest(threads=2), parts=3)
    assert (node.device, node.threads, node.parts) == ("cpu", 2, 3)


def test_gaps_are_found_and_named():
    crew = importlib.import_module("petalgate.launch.crew")
    assert crew.name_blocks(spans=crew.find_gaps(spans=[(2, 4)], num_blocks=6)) == "blocks 0:2, 4:6"
