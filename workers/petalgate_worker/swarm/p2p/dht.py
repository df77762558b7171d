"""hivemind's DHT, run on our event loop."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import hivemind
from hivemind.dht import DHTNode
from petals.utils.dht import get_remote_module_infos

_CALL_TIMEOUT_SECONDS = 60


class LoopDHT(hivemind.DHT):  # type: ignore[misc]
    """The part of `hivemind.DHT` that Petals uses, without the forked process.

    The fork is unsafe beside gRPC and CUDA. It would also outlive a killed parent and keep p2pd alive,
    whereas p2pd ends by itself once its last client has gone.
    """

    num_workers = 8

    def __init__(self, node: DHTNode) -> None:
        self.node = node
        self._loop = asyncio.get_running_loop()

    @property
    def peer_id(self) -> Any:
        return self.node.peer_id

    def is_alive(self) -> bool:
        return True

    def run_coroutine(
        self, coro: Callable[..., Coroutine[Any, Any, Any]], return_future: bool = False
    ) -> Any:
        """Blocks, for Petals' threads. With `return_future` it gives an awaitable, for the event loop."""
        call = asyncio.wait_for(coro(self, self.node), _CALL_TIMEOUT_SECONDS)
        return call if return_future else asyncio.run_coroutine_threadsafe(call, self._loop).result()

    async def module_infos(self, uids: list[str]) -> Any:
        """The servers that announce each of these blocks, as Petals' `RemoteModuleInfo`."""
        return await get_remote_module_infos(self, uids, latest=True, return_future=True)

    def store(self, **record: Any) -> Any:
        return self.run_coroutine(lambda _, node: node.store(**record))

    def __del__(self) -> None:
        pass
