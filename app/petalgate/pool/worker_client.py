"""The gateway's connection to one worker address: its state while it answers, and probes while it does not."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from petalgate.pool.dispatcher import WorkerView
from petalgate.pool.exchange import Exchange, Listener
from petalgate_proto.tasks import Watchdog, race
from petalgate_proto.tls import Tls
from petalgate_proto.transport import CHANNEL_OPTIONS
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_proto.v1.worker_pb2_grpc import WorkerStub
from petalgate_proto.values import split_address

_log = logging.getLogger(__name__)

_SILENCE_SECONDS = 5
_PROBE_SECONDS = 0.2
# Something listens there, and does not speak as we do.
_HANDSHAKE = re.compile(r"(?i)ssl_error|certificate|socket closed")
_PHASES = {pb.PHASE_READY: "ready", pb.PHASE_INCOMPLETE: "incomplete", pb.PHASE_DRAINING: "draining"}


class Member:
    def __init__(
        self, address: str, on_change: Callable[[], None], tls: Tls | None = None, name: str = ""
    ) -> None:
        """`name` is the host that was looked up to get the address, and that its certificate must show."""
        self.address = address
        # The last one heard, also after the worker is lost.
        self.state: pb.WorkerState | None = None
        self.heard_at = 0.0
        self.connected = False
        self._on_change = on_change
        if tls:
            host = "localhost" if address.startswith("unix:") else split_address(address)[0]
            expected = ("grpc.ssl_target_name_override", tls.name or name or host)
            self._channel = grpc.aio.secure_channel(address, tls.for_client(), [*CHANNEL_OPTIONS, expected])
        else:
            self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self.stub = WorkerStub(self._channel)
        self._calls: set[grpc.aio.Call] = set()
        self._doubted = self._explained = False
        self._exchange: Exchange | None = None

    @property
    def phase(self) -> str:
        if self.state is None:
            return "connecting"
        return _PHASES.get(self.state.phase, "unknown") if self.connected else "lost"

    def view(self) -> WorkerView | None:
        state = self.state
        if state is None:
            return None
        problem = ""
        if self.phase == "incomplete":
            problem = "no node serves blocks " + ", ".join(
                f"{gap.start}:{gap.end}" for gap in state.missing_blocks
            )
        elif self.phase != "ready" or self._doubted:
            problem = f"a worker is {'failing' if self.phase == 'ready' else self.phase}"
        return WorkerView(
            self.address,
            state.model,
            state.fingerprint,
            state.max_active,
            state.window,
            problem,
            self.connected,
        )

    def generate(self, request: pb.GenerateRequest, listener: Listener) -> asyncio.Future[None]:
        if self._exchange is None or self._exchange.closed:
            self._exchange = Exchange(self.stub)
        return self._exchange.generate(request, listener)

    def doubt(self) -> None:
        """Takes the worker out until its next state, since a failed call can be ahead of the state stream."""
        self._doubted = True
        self._on_change()

    def cancel_calls(self) -> None:
        for call in self._calls:
            call.cancel()

    @contextlib.contextmanager
    def track(self, call: Any) -> Iterator[None]:
        """The call is cancelled when the block ends, or when the worker is lost."""
        self._calls.add(call)
        try:
            yield
        finally:
            self._calls.remove(call)
            call.cancel()

    async def run(self) -> None:
        try:
            while True:
                watchdog = Watchdog(_SILENCE_SECONDS)
                try:
                    await race(self._listen(watchdog), watchdog.watch())
                    self._lose("it ended its state stream")
                except grpc.aio.AioRpcError as error:
                    self._lose(error.details() or error.code().name)
                except TimeoutError as error:
                    self._lose(str(error))
                await asyncio.sleep(_PROBE_SECONDS)
        finally:
            await self._channel.close()

    async def _listen(self, watchdog: Watchdog) -> None:
        call = self.stub.WatchState(pb.WatchStateRequest())
        try:
            async for state in call:
                watchdog.feed()
                before = self.view()
                if not self.connected:
                    _log.info("worker %s serves %r", self.address, state.model)
                self.state, self.heard_at, self.connected, self._doubted = (
                    state,
                    time.monotonic(),
                    True,
                    False,
                )
                if self.view() != before:
                    self._on_change()
        finally:
            call.cancel()

    def _lose(self, reason: str) -> None:
        if self.connected:
            left = self.phase == "draining"
            _log.log(
                logging.INFO if left else logging.WARNING,
                "lost worker %s: %s",
                self.address,
                "it shut down" if left else reason,
            )
            self.connected = False
            self._on_change()
        elif self.state is None and not self._explained and _HANDSHAKE.search(reason):
            self._explained = True
            _log.warning(
                "worker %s and this gateway may differ in their secret or certificates: %s",
                self.address,
                reason,
            )
        self.cancel_calls()
        if self._exchange:
            self._exchange.close()
