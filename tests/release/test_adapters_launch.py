import importlib
import sys

import pytest

from petalgate.launch.supervisor.runtime_dir import temporary_runtime_dir
from petalgate_common.config.provision_messages import ResourceRequest
from petalgate_common.config.settings import NodeSettings
from tests.machines.outcomes import assert_serves
from tests.support.processes import free_port

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def test_derive_prefers_later_sources_and_passes_over_none():
    derive = importlib.import_module("petalgate.launch.roles").derive
    node = derive(NodeSettings, NodeSettings(device="cpu", threads=1), ResourceRequest(threads=2), parts=3)
    assert (node.device, node.threads, node.parts) == ("cpu", 2, 3)


def test_gaps_are_found_and_named():
    crew = importlib.import_module("petalgate.launch.crew")
    assert crew.name_blocks(spans=crew.find_gaps(spans=[(2, 4)], num_blocks=6)) == "blocks 0:2, 4:6"


_RUN_A_CREW = """
import sys
from pathlib import Path
from petalgate.launch.crew import Crew
from petalgate.launch.seats import Layout, Site
from petalgate.launch.voice import Voice
from petalgate_proto.rendezvous import Rendezvous
from petalgate_proto.secret import Secret
from petalgate_proto.launching import UpSettings
model, port, folder = sys.argv[1], int(sys.argv[2]), Path.cwd()
settings = UpSettings(model=model, port=port, secret="s" * 24, device="cpu")
gateway = Rendezvous(f"http://127.0.0.1:{port}", Secret("s" * 24), None, True)
layout = Layout.uniform(Site.at("127.0.0.1"), 1, 0, 1, None)
scratch = Path(sys.argv[3])
crew = Crew(settings, layout, gateway, voice=Voice("up", "text"), local=True, scratch=scratch, logdir=folder)
crew.run(crew.prepare(enrolment=None), look=None, banner="all serve")
"""


def test_a_crew_still_prepares_and_runs_a_gateway_with_its_workers(launch, tiny):
    port = free_port()
    with temporary_runtime_dir() as scratch:
        process = launch.run([sys.executable, "-c", _RUN_A_CREW, tiny, str(port), scratch])
        process.wait_for_log("all serve")
        assert_serves(launch._client(f"http://127.0.0.1:{port}", process, {}), tiny)
