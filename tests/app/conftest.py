import pytest

from tests.support.scripted_worker import ScriptedWorker


def _workers():
    started = []

    def start(*args, **state):
        started.append(ScriptedWorker(*args, **state))
        return started[-1]

    yield start
    for worker in started:
        worker.die()


scripted = pytest.fixture(_workers, name="scripted")
module_scripted = pytest.fixture(_workers, name="module_scripted", scope="module")


@pytest.fixture
def pool(launch, scripted):
    """Starts a real gateway in front of scripted workers, one for each dict of state."""

    def start(*states, **options):
        workers = [scripted(**state) for state in states]
        gateway = launch.gateway(worker=[worker.address for worker in workers], **options)
        gateway.wait_until(lambda status: all(worker["id"] for worker in status["workers"]), "the workers")
        return gateway, *sorted(workers, key=lambda worker: worker.address)

    return start
