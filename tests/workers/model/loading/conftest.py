import pytest

from tests.support.hub import StandInHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = StandInHub(tmp_path / "repos")
    hub.use(monkeypatch, tmp_path / "home")
    yield hub
    hub.close()
