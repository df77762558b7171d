"""The gateway's connection to one worker."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from petalgate.pool.dispatcher import WorkerView
from petalgate.pool.exchange import ExchangeClient, Listener
from petalgate_common.async_tasks import Watchdog, race
from petalgate_common.block_ranges import format_ranges
from petalgate_common.config.values import split_address
from petalgate_common.rpc.channel_options import CHANNEL_OPTIONS
from petalgate_common.security.tls import Tls
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_proto.v1.worker_pb2_grpc import WorkerStub

_log = logging.getLogger(__name__)

_SILENCE_SECONDS = 5
_PROBE_SECONDS = 0.2
# gRPC has no code for a failed TLS handshake. This only adds a hint to the log.
_HANDSHAKE_HINT = re.compile(r"(?i)ssl_error|certificate|socket closed")
_PHASES = {pb.PHASE_READY: "ready", pb.PHASE_INCOMPLETE: "incomplete", pb.PHASE_DRAINING: "draining"}


class WorkerClient:
    """Follows the state of the worker at one address, and reconnects when it is lost.

    It owns the gRPC channel and the calls on it. `WorkerRegistry` runs it on the event loop.
    """

    def __init__(
        self, address: str, on_change: Callable[[], None], tls: Tls | None = None, name: str = ""
    ) -> None:
        """`name` is the host that was looked up to get the address, and that its certificate must show."""
        self.address = address
        # The latest state, kept after the worker is lost.
        self.state: pb.WorkerState | None = None
        self.updated_at = 0.0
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
        self._failing = self._hinted = False
        self._exchange: ExchangeClient | None = None

    @property
    def phase(self) -> str:
        if self.state is None:
            return "connecting"
        return _PHASES.get(self.state.phase, "unknown") if self.connected else "lost"

    def view(self) -> WorkerView | None:
        if (state := self.state) is None:
            return None
        problem = ""
        if self.phase == "incomplete":
            problem = f"no node serves blocks {format_ranges((r.start, r.end) for r in state.missing_blocks)}"
        elif self.phase != "ready" or self._failing:
            problem = f"a worker is {'failing' if self.phase == 'ready' else self.phase}"
        return WorkerView(
            self.address,
            state.model,
            state.fingerprint,
            state.max_active,
            state.window,
            problem,
            self.connected,
            state.reports_queued,
            state.prompt_fingerprint,
            full=state.active >= state.max_active,
            idle=not state.active and not state.waiting,
        )

    def generate(self, request: pb.GenerateRequest, listener: Listener) -> asyncio.Future[None]:
        if self._exchange is None or self._exchange.closed:
            self._exchange = ExchangeClient(self.stub)
        return self._exchange.generate(request, listener)

    def mark_failing(self) -> None:
        """Excludes the worker until its next state arrives, since a call can fail before the state shows why."""
        self._failing = True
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
                    self._disconnect("it ended its state stream")
                except grpc.aio.AioRpcError as error:
                    self._disconnect(error.details() or error.code().name)
                except TimeoutError as error:
                    self._disconnect(str(error))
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
                self.state, self.updated_at = state, time.monotonic()
                self.connected, self._failing = True, False
                if self.view() != before:
                    self._on_change()
        finally:
            call.cancel()

    def _disconnect(self, reason: str) -> None:
        if self.connected:
            if self.phase == "draining":
                _log.info("lost worker %s: it shut down", self.address)
            else:
                _log.warning("lost worker %s: %s", self.address, reason)
            self.connected = False
            self._on_change()
        elif self.state is None and not self._hinted and _HANDSHAKE_HINT.search(reason):
            self._hinted = True
            hint = "may differ in their secret or certificates"
            _log.warning("worker %s and this gateway %s: %s", self.address, hint, reason)
        self.cancel_calls()
        if self._exchange:
            self._exchange.close()
