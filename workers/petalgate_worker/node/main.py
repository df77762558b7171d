"""The node process."""

import asyncio
import contextlib
import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Callable

from petalgate_proto.process import Shutdown, StartupError
from petalgate_proto.settings import NodeSettings
from petalgate_proto.tasks import race
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.compute import Compute
from petalgate_worker.model.device import Placement, list_devices
from petalgate_worker.model.footprint import Footprint
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.runner import ModelRunner
from petalgate_worker.sizing import most_blocks_within
from petalgate_worker.swarm.announcer import Announcer
from petalgate_worker.swarm.identity import Identity
from petalgate_worker.swarm.naming import STREAM_PROTOCOL, dht_prefix
from petalgate_worker.swarm.peer import Peer, open_peer
from petalgate_worker.swarm.server import NodeServer
from petalgate_worker.swarm.step_queue import StepQueue
from petalgate_worker.swarm.stock.service import StockService

_log = logging.getLogger(__name__)

# Workers hear of the drain within this time.
_NOTICE_SECONDS = 0.3
_MEASURE_SECONDS = 0.25
_MAX_MEASURE_PERIOD_SECONDS = 300


async def serve(settings: NodeSettings) -> None:
    # A missing device is refused before any download.
    list_devices(settings.device)
    architecture = Architecture(open_source(settings.model, settings.revision, settings.model_folder))
    placement = Placement.choose(settings, packed=architecture.packed)
    # Taken once, so that it is the same for each span that the node moves to.
    limit = Footprint.measure(architecture, range(1), placement, settings).own_limit(settings)
    num_blocks = _count_blocks(settings, architecture, placement, limit)

    def kv_bytes(span: range) -> int:
        return Footprint.measure(architecture, span, placement, settings).caches(limit).kv_bytes

    # Too little memory is refused before the swarm hears of the node.
    kv_bytes(
        range(*settings.blocks)
        if settings.blocks
        else architecture.heaviest_span(num_blocks, placement.dtype, placement.quantize)
    )
    prefix = dht_prefix(settings, architecture)
    identity = Identity(settings.data_dir, repr((prefix, settings.blocks, settings.listen)), settings.peer)

    async with open_peer(settings, identity) as peer:
        for address in peer.addresses:
            print(f"Join this swarm with: --peer {address}", flush=True)
        announcer = Announcer(peer, prefix, architecture, settings.announce_period)
        node = _Node(settings, architecture, placement, peer, announcer, kv_bytes)
        await race(peer.stay_joined(), node.run(num_blocks))


class _Node:
    def __init__(
        self,
        settings: NodeSettings,
        architecture: Architecture,
        placement: Placement,
        peer: Peer,
        announcer: Announcer,
        kv_bytes: Callable[[range], int],
    ) -> None:
        self._settings = settings
        self._architecture = architecture
        self._placement = placement
        self._peer = peer
        self._announcer = announcer
        self._kv_bytes = kv_bytes
        self._compute = Compute(placement.cores, settings.step_timeout)
        self._shutdown = Shutdown()

    async def run(self, num_blocks: int) -> None:
        while not self._shutdown.asked.is_set():
            if self._settings.blocks:
                self._announcer.claim(range(*self._settings.blocks), self._placement)
                await self._hold(range(*self._settings.blocks))
            elif self._peer.stranded:
                # Choosing now would be choosing for an empty swarm.
                await asyncio.sleep(0.2)
            else:
                await self._hold(await self._announcer.claim_most_needed(num_blocks, self._placement))

    async def _hold(self, span: range) -> None:
        """Loads the span and serves it, until the node is stopped or is needed elsewhere."""
        _log.info(
            "loading blocks %d:%d of %s (%s)", span.start, span.stop, self._settings.model, self._placement
        )
        loading = self._compute(self._load, span)
        await race(asyncio.shield(loading), self._shutdown.asked.wait())
        if not loading.done():
            await self._announcer.leave()
            return
        blocks, shards = loading.result()
        queue = StepQueue(blocks, self._compute, self._settings.max_step_tokens)
        membership = self._peer.membership
        server = NodeServer(
            blocks, queue, self._architecture.checkpoint.config_fingerprint, shards, membership
        )
        server.speed = await self._measure(blocks)
        await self._peer.p2p.add_binary_stream_handler(STREAM_PROTOCOL, server.serve_stream)
        prefix = dht_prefix(self._settings, self._architecture)
        stock = StockService(
            blocks, queue, prefix, self._settings.max_stock_step_tokens, lambda: server.draining
        )
        # A stock client cannot prove a secret.
        async with stock.offered(self._peer.p2p) if membership.open else contextlib.nullcontext():
            self._announcer.serve(blocks, server.speed)
            _log.info(
                "serving blocks %d:%d, with room for %d tokens", span.start, span.stop, blocks.capacity_tokens
            )
            await race(queue.run(), self._compute.watch(), self._stay(blocks, server))
        await self._peer.p2p.remove_binary_stream_handler(STREAM_PROTOCOL)
        server.close()
        await self._compute(blocks.close)

    async def _stay(self, blocks: ModelRunner, server: NodeServer) -> None:
        reasons = [self._shutdown.asked.wait(), self._keep_measuring(blocks, server)]
        if not self._settings.blocks:
            reasons.append(self._announcer.wait_until_needed_elsewhere(self._settings.rebalance_after))
        await race(*reasons)
        _log.info("draining")
        server.draining = True
        await asyncio.gather(self._announcer.leave(), asyncio.sleep(_NOTICE_SECONDS))
        await self._shutdown.drain(lambda: bool(blocks.occupancy.active), self._settings.grace)

    def _load(self, span: range) -> tuple[ModelRunner, dict[str, str]]:
        blocks = ModelRunner(self._architecture, span, self._placement, self._kv_bytes(span))
        # The first step pays for choosing kernels, and must not count towards the speed.
        blocks.time_one_token()
        return blocks, self._architecture.checkpoint.digests(self._architecture.block_shards(span))

    async def _keep_measuring(self, blocks: ModelRunner, server: NodeServer) -> None:
        """The first figure is often taken while other processes start, so it is taken again when idle."""
        recent = deque([server.speed], maxlen=3)
        period = 1.0
        while True:
            await asyncio.sleep(period)
            if not blocks.occupancy.active:
                recent.append(await self._measure(blocks))
                server.speed = max(recent)
                self._announcer.serve(blocks, server.speed)
                period = min(3 * period, _MAX_MEASURE_PERIOD_SECONDS)

    async def _measure(self, blocks: ModelRunner) -> float:
        """Blocks per second. A mean, since a throttled machine is quick in bursts."""
        deadline = time.monotonic() + _MEASURE_SECONDS
        seconds = [await self._compute(blocks.time_one_token)]
        while time.monotonic() < deadline and not blocks.occupancy.active:
            seconds.append(await self._compute(blocks.time_one_token))
        return len(blocks.span) / statistics.fmean(seconds)


def _count_blocks(
    settings: NodeSettings, architecture: Architecture, placement: Placement, limit: int
) -> int:
    total = architecture.num_blocks
    if (settings.blocks[1] if settings.blocks else settings.num_blocks or 0) > total:
        raise StartupError(f"{settings.model} has {total} blocks, 0:{total}; ask for some of those")
    if settings.blocks:
        return len(range(*settings.blocks))
    if settings.parts:
        return math.ceil(total / settings.parts)
    return settings.num_blocks or max(most_blocks_within(limit, architecture, placement, settings), 1)
