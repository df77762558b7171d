import pytest

from tests.support import release


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The environment of a process that runs the last release."""
    return release.unpack(tmp_path_factory.mktemp("release"))
