import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.support import processes, warm_start
from tests.support.cluster import Launcher

pytest_plugins = ["tests.support.model_servers", "tests.support.postgres"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# A run in the background ignores Ctrl-C, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Several tests run at once, each with several processes, and OpenMP's threads would spin for one another.
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--model", help="hub id or folder of the model for tests/e2e/test_truth.py")
    parser.addoption("--device", default="cpu", help="device of the workers and nodes that the tests start")
    parser.addoption(
        "--every-family", action="store_true", help="run every family on nodes, not one of each kind"
    )
    parser.addoption("--cold-start", action="store_true", help="start each process as a new interpreter")


def _has_gpu():
    # Not at the top, since the gateway's tests start sooner without it.
    import torch

    return torch.cuda.is_available()


def pytest_configure(config):
    if config.getoption("--device").startswith("cuda") and not _has_gpu():
        raise pytest.UsageError("--device cuda needs a GPU, and torch sees none")
    if not config.getoption("--cold-start"):
        preload = processes.ROOT / "tests/support/preload.py"
        warm_start.enable(
            sys.executable,
            [preload, "gateway"],
            subcommands={"gateway", "database", "keys", "status", "chat", "backup", "restore", "models"},
        )
        warm_start.enable(sys.executable, [preload, "worker"])


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not _has_gpu():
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
    from tests.support.models import Zoo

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
