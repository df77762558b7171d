import pytest

from tests.support.cluster import Launcher
from tests.support.forks import Forks


@pytest.fixture(scope="session")
def session_forks(request, tmp_path_factory):
    with Launcher(tmp_path_factory.mktemp("forks"), request.config.getoption("--device")) as launcher:
        yield Forks(launcher)


@pytest.fixture
def forks(session_forks):
    with session_forks:
        yield session_forks
