import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import processes
from tests.support.cluster import Launcher
from tests.support.models import SMOL, Zoo

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# A run in the background ignores Ctrl-C, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The processes under test need the cores.
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--model", default=SMOL, help="hub id or folder of the model for the end-to-end tests")
    parser.addoption("--device", default="cpu", help="device of the workers and nodes that the tests start")


def pytest_configure(config):
    if config.getoption("--device").startswith("cuda") and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda needs a GPU, and torch sees none")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for process in processes.RUNNING:
            report.sections.append((" ".join(process.command)[-160:], process.log[-6000:]))
    return report


@pytest.fixture(scope="session")
def zoo(tmp_path_factory, worker_id):
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "models"
    folder.mkdir(exist_ok=True)
    return Zoo(folder)


@pytest.fixture(scope="session")
def tiny(zoo):
    return zoo.get()


def _launcher(request, tmp_path_factory):
    with Launcher(tmp_path_factory.mktemp("run"), request.config.getoption("--device")) as launcher:
        yield launcher


launch = pytest.fixture(_launcher, name="launch")
class_launch = pytest.fixture(_launcher, name="class_launch", scope="class")
module_launch = pytest.fixture(_launcher, name="module_launch", scope="module")
session_launch = pytest.fixture(_launcher, name="session_launch", scope="session")


@pytest.fixture(scope="session")
def tiny_swarm(session_launch, tiny):
    """One worker and two nodes on the tiny model, for tests that leave them as they found them."""
    return session_launch.up(model=tiny, workers=1, nodes=2, max_active=20, max_queued=10, max_step_tokens=64)
