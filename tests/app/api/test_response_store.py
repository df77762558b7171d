"""How gateways that share a data folder tell, by its lock file, whether another one is alive."""

import fcntl

import pytest

from petalgate.storage.responses import ResponseStore


async def is_running_after_a_cleanup(folder):
    return (await (await ResponseStore.open(folder, 1, 10)).get("resp_1")).running


@pytest.fixture
async def store(tmp_path):
    store = await ResponseStore.open(tmp_path, 1, 10)
    await store.create("resp_1", "", b"[]", b"{}", [])
    return store


async def test_a_cleanup_in_the_same_process_leaves_the_lock_held(store, tmp_path):
    assert [await is_running_after_a_cleanup(tmp_path) for _ in range(2)] == [True, True]
    # Gateways of earlier releases probe with flock.
    (path,) = tmp_path.glob("gateways/*")
    with path.open("rb") as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)


async def test_a_gateway_that_holds_a_plain_flock_is_alive_until_it_lets_go(store, tmp_path):
    (path,) = tmp_path.glob("gateways/*")
    path.unlink()
    with path.open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert await is_running_after_a_cleanup(tmp_path)
    assert not await is_running_after_a_cleanup(tmp_path)
    assert not path.exists()
