"""The deprecated names behave as they did, and warn."""

import importlib
import subprocess
import sys

import pytest

from tests.support import release
from tests.support.processes import ROOT

OWN_TESTS = [
    f"tests/unit/test_{name}.py" for name in ("dispatcher", "scheduler", "pages", "text", "step_queue")
]
# These read private attributes.
PRIVATE = "runTest or test_parked_sequences_go_least"


def test_the_releases_own_tests_pass(tmp_path):
    archive = subprocess.check_output(["git", "archive", release.COMMIT, *OWN_TESTS], cwd=ROOT)
    subprocess.run(["tar", "-x"], cwd=tmp_path, input=archive, check=True)
    command = [sys.executable, "-m", "pytest", "--asyncio-mode=auto", "-k", f"not ({PRIVATE})"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-4000:]


def test_an_old_module_warns_and_gives_todays_class(monkeypatch):
    from petalgate.storage.keys import KeyStore

    monkeypatch.delitem(sys.modules, "petalgate.access.keys", raising=False)
    with pytest.warns(DeprecationWarning, match="is now petalgate"):
        assert importlib.import_module("petalgate.access.keys").Keys is KeyStore


def test_an_old_argument_and_attribute_are_the_new_ones():
    from petalgate_worker.engine.scheduling.batcher import SequenceState

    sequence = SequenceState([1], 5, 0.0)
    with pytest.warns(DeprecationWarning, match="is now route_failures"):
        sequence.losses = 2
    assert sequence.route_failures == 2

    from petalgate.chat.conversation import ToolConfig

    with pytest.warns(DeprecationWarning, match="is now parallel"):
        assert ToolConfig(several=False).parallel is False


def test_a_subclass_that_overrides_an_old_method_is_still_called():
    from petalgate.auth.quota import Quotas
    from petalgate.storage.keys import KeyUsage

    class Doubling(Quotas):
        def note(self, digest, usage):
            super().note(digest, KeyUsage(2 * usage.requests))

    quotas = Doubling()
    with pytest.warns(DeprecationWarning, match="is now add_usage"):
        quotas.add_usage("key", KeyUsage(1))
    assert quotas.unsaved == {"key": KeyUsage(2)}
