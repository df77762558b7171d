"""A node's place in the swarm, by Petals' own rules: what it announces, and which blocks it should hold."""

import asyncio
import contextlib
import logging
import random
import time
from types import SimpleNamespace
from typing import Any

from petals.data_structures import ModelInfo, ServerInfo, ServerState
from petals.server.block_selection import choose_best_blocks, should_choose_other_blocks
from petals.server.server import ModuleAnnouncerThread
from petals.utils.dht import compute_spans

from petalgate_common.block_ranges import uncovered_ranges
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.device import Placement
from petalgate_worker.model.runner import ModelRunner
from petalgate_worker.swarm.naming import SERVER_VERSION, block_uids
from petalgate_worker.swarm.p2p.peer import Peer

_log = logging.getLogger(__name__)

# Petals' default: a move must raise the swarm's throughput by a third.
_BALANCE_QUALITY = 0.75
_LEAVE_TIMEOUT_SECONDS = 3
_RECHECK_SECONDS = (0.5, 2.5)


class _AnnouncerThread(ModuleAnnouncerThread):  # type: ignore[misc]
    def run(self) -> None:
        # Petals' thread ends at the first DHT call that times out.
        while True:
            with contextlib.suppress(TimeoutError):
                super().run()
                return


class Announcer:
    """Owns Petals' announcer thread, which renews the node's DHT records. The event loop calls it."""

    def __init__(self, peer: Peer, prefix: str, architecture: Architecture, period_seconds: float) -> None:
        self._peer = peer
        self._prefix = prefix
        self._architecture = architecture
        self._period_seconds = period_seconds
        self._runner: ModelRunner | None = None
        self._thread: Any = None

    async def claim_most_needed(self, num_blocks: int, placement: Placement) -> range:
        while True:
            others = await self._swarm()
            for block in others:
                # After a crash, what this node announced before is still there.
                block.servers.pop(self._peer.dht.peer_id, None)
            chosen = choose_best_blocks(num_blocks, others)
            span = range(chosen[0], chosen[-1] + 1)
            self.claim(span, placement)
            # Nodes that start together choose alike; the first to check again gives way.
            await asyncio.sleep(random.uniform(*_RECHECK_SECONDS))
            swarm = await self._swarm()
            if not (self._has_gap(swarm) and self._should_move(swarm)):
                return span
            await self.leave()

    def claim(self, span: range, placement: Placement) -> None:
        """Says that the span is being loaded, so that other nodes choose around it."""
        self._runner = None
        info = ServerInfo(
            ServerState.JOINING,
            throughput=1.0,
            version=SERVER_VERSION,
            torch_dtype=str(placement.dtype).removeprefix("torch."),
            quant_type=placement.quantize,
            using_relay=False,
        )
        self._thread = _AnnouncerThread(
            block_uids(self._prefix, span),
            self._peer.dht,
            info,
            ModelInfo(num_blocks=self._architecture.num_blocks),
            block_config=SimpleNamespace(hidden_size=1, num_key_value_groups=1),
            memory_cache=self,
            update_period=self._period_seconds,
            expiration=4 * self._period_seconds,
            daemon=True,
        )
        self._peer.on_new_peer = self._thread.trigger.set
        self._thread.start()

    def serve(self, runner: ModelRunner, speed: float) -> None:
        """`speed` is in blocks per second, for one token."""
        self._runner = runner
        info = self._thread.server_info
        info.inference_rps, info.throughput = speed, speed / len(runner.span)
        self._thread.announce(ServerState.ONLINE)

    async def leave(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LEAVE_TIMEOUT_SECONDS):
                await asyncio.to_thread(self._thread.announce, ServerState.OFFLINE)

    @property
    def bytes_left(self) -> int:
        """Petals' thread divides this by a token's bytes, as `block_config` gives them, to get the tokens left."""
        if not (runner := self._runner):
            return 0
        return 2 * runner.free_tokens * len(runner.span) * runner.placement.dtype.itemsize

    async def wait_until_needed_elsewhere(self, gap_seconds: float) -> None:
        covered_at = time.monotonic()
        # Uneven waits keep two spare nodes from both leaving for one gap.
        delay = gap_seconds + random.uniform(0, gap_seconds / 2)
        while True:
            await asyncio.sleep(self._period_seconds * random.uniform(0.5, 1.5))
            swarm = await self._swarm()
            if not self._has_gap(swarm):
                covered_at = time.monotonic()
            elif time.monotonic() - covered_at >= delay and self._should_move(swarm):
                _log.info("moving, to close a gap in the swarm")
                return

    @staticmethod
    def _has_gap(swarm: Any) -> bool:
        spans = compute_spans(swarm, min_state=ServerState.JOINING).values()
        return bool(uncovered_ranges(((span.start, span.end) for span in spans), len(swarm)))

    def _should_move(self, swarm: Any) -> bool:
        me = self._peer.dht.peer_id
        listed = me in compute_spans(swarm, min_state=ServerState.JOINING)
        return listed and bool(should_choose_other_blocks(me, swarm, _BALANCE_QUALITY))

    async def _swarm(self) -> Any:
        uids = block_uids(self._prefix, range(self._architecture.num_blocks))
        while True:
            with contextlib.suppress(TimeoutError):
                return await self._peer.dht.module_infos(uids)
