"""On a card these tests run in the types that users get. Without one they run in Triton's interpreter."""

import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    from tests.kernels.interpreter import adapt_interpreter

    adapt_interpreter()


def pytest_generate_tests(metafunc):
    if "dtype" in metafunc.fixturenames:
        # The interpreter cannot compute in bfloat16.
        ampere = HAS_GPU and torch.cuda.get_device_capability() >= (8, 0)
        types = [torch.bfloat16] if ampere else [torch.float16] if HAS_GPU else [torch.float32, torch.float16]
        metafunc.parametrize("dtype", types, ids=lambda dtype: str(dtype).removeprefix("torch."))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory, worker_id):
    base = tmp_path_factory.getbasetemp()
    return base if worker_id == "master" else base.parent


@pytest.fixture(scope="session", autouse=True)
def _no_earlier_verdicts(shared_folder):
    os.environ["XDG_CACHE_HOME"] = str(shared_folder / "cache")


@pytest.fixture(autouse=True)
def kernels():
    """The registry, as in a new process."""
    from petalgate_worker.model.kernels.checks import KERNELS

    KERNELS.__init__()
    return KERNELS


@pytest.fixture(scope="session")
def device():
    from petalgate_worker.model.gpu.cards import use_device

    use_device(found := torch.device("cuda:0" if HAS_GPU else "cpu"))
    return found


@pytest.fixture(scope="session")
def zoo(shared_folder):
    from tests.support.models import Zoo

    (shared_folder / "models").mkdir(exist_ok=True)
    return Zoo(shared_folder / "models")
