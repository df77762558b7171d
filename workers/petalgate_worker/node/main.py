"""The node process: it joins the swarm, loads a span of blocks, and serves steps on it."""

import asyncio
import contextlib
import logging
import math
import os
import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from petalgate_common.async_tasks import race
from petalgate_common.config.settings import NodeSettings
from petalgate_common.errors import StartupError
from petalgate_common.process import SUPERVISED_VARIABLE, Shutdown
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.compute import ComputeThread
from petalgate_worker.model.device import Placement, list_devices
from petalgate_worker.model.footprint import Footprint
from petalgate_worker.model.gpu.cards import use_device
from petalgate_worker.model.kernels.checks import KERNELS
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.model.runner import ModelRunner
from petalgate_worker.node.announcer import Announcer
from petalgate_worker.node.petals_service import PetalsService
from petalgate_worker.node.server import NodeServer
from petalgate_worker.node.step_queue import StepQueue
from petalgate_worker.provision.sizing import most_blocks_within
from petalgate_worker.swarm.naming import STREAM_PROTOCOL, dht_prefix
from petalgate_worker.swarm.p2p.identity import NodeIdentity
from petalgate_worker.swarm.p2p.peer import Peer, open_peer

_log = logging.getLogger(__name__)

# Workers hear of the drain within this time.
_NOTICE_SECONDS = 0.3
_MEASURE_SECONDS = 0.25
_MAX_MEASURE_PERIOD_SECONDS = 300


async def serve(settings: NodeSettings) -> None:
    # A missing device is refused before any download.
    list_devices(settings.device)
    architecture = Architecture(open_source(settings.model, settings.revision, settings.model_folder))
    architecture.require_own_blocks()
    placement = Placement.choose(
        settings, packed=architecture.packed, model_type=architecture.config.model_type
    )
    settings, KERNELS.excluded = settings.for_device(placement.device.type), settings.without_kernel
    use_device(placement.device)
    # Taken once, so that it is the same for each span that the node moves to.
    limit = Footprint.measure(architecture, range(1), placement, settings).own_limit(settings)
    num_blocks = _count_blocks(settings, architecture, placement, limit)

    def kv_bytes(span: range) -> int:
        return Footprint.measure(architecture, span, placement, settings).caches(limit).kv_bytes

    # Too little memory is refused before the swarm hears of the node.
    if settings.blocks:
        kv_bytes(range(*settings.blocks))
    else:
        kv_bytes(architecture.heaviest_span(num_blocks, placement.dtype, placement.quantize))
    prefix = dht_prefix(settings, architecture)
    role = repr((prefix, settings.blocks, settings.listen))

    async with open_peer(settings, NodeIdentity(settings.data_dir, role, settings.peer)) as peer:
        for address in peer.addresses:
            # A supervisor prints its own way to join.
            if SUPERVISED_VARIABLE in os.environ:
                _log.info("its address is %s", address)
            else:
                print(f"Join this swarm with: --peer {address}", flush=True)
        announcer = Announcer(peer, prefix, architecture, settings.announce_period)
        compute = ComputeThread(placement.cores, settings.step_timeout)
        node = _Node(settings, architecture, placement, peer, announcer, compute, Shutdown(), kv_bytes)
        await race(peer.stay_joined(), node.run(num_blocks))


@dataclass
class _Node:
    """Serves one span after another, on the event loop. It owns each span's runner, step queue and servers."""

    settings: NodeSettings
    architecture: Architecture
    placement: Placement
    peer: Peer
    announcer: Announcer
    compute: ComputeThread
    shutdown: Shutdown
    kv_bytes: Callable[[range], int]

    async def run(self, num_blocks: int) -> None:
        while not self.shutdown.requested.is_set():
            if self.settings.blocks:
                self.announcer.claim(range(*self.settings.blocks), self.placement)
                await self._serve_span(range(*self.settings.blocks))
            elif self.peer.isolated:
                # Choosing now would be choosing for an empty swarm.
                await asyncio.sleep(0.2)
            else:
                await self._serve_span(await self.announcer.claim_most_needed(num_blocks, self.placement))

    async def _serve_span(self, span: range) -> None:
        """Loads the span and serves it, until the node is stopped or is needed elsewhere."""
        settings, membership, blocks = self.settings, self.peer.membership, f"{span.start}:{span.stop}"
        _log.info("loading blocks %s of %s (%s)", blocks, settings.model, self.placement)
        loading = self.compute(self._load, span)
        await race(asyncio.shield(loading), self.shutdown.requested.wait())
        if not loading.done():
            await self.announcer.leave()
            return
        runner, shards = loading.result()
        queue = StepQueue(runner, self.compute, settings.max_step_tokens)
        fingerprint = self.architecture.checkpoint.config_fingerprint
        server = NodeServer(runner, queue, fingerprint, shards, membership)
        server.speed = await self._measure_speed(runner)
        await self.peer.p2p.add_binary_stream_handler(STREAM_PROTOCOL, server.serve_stream)
        prefix = dht_prefix(settings, self.architecture)
        stock = PetalsService(runner, queue, prefix, settings.max_stock_step_tokens, lambda: server.draining)
        # A stock client cannot prove a secret.
        async with stock.registered(self.peer.p2p) if membership.open else contextlib.nullcontext():
            self.announcer.serve(runner, server.speed)
            _log.info("serving blocks %s, with room for %d tokens", blocks, runner.capacity_tokens)
            await race(queue.run(), self.compute.watch(), self._wait_then_drain(runner, server))
        await self.peer.p2p.remove_binary_stream_handler(STREAM_PROTOCOL)
        server.close()
        await self.compute(runner.close)

    async def _wait_then_drain(self, runner: ModelRunner, server: NodeServer) -> None:
        reasons = [self.shutdown.requested.wait(), self._keep_measuring(runner, server)]
        if not self.settings.blocks:
            reasons.append(self.announcer.wait_until_needed_elsewhere(self.settings.rebalance_after))
        await race(*reasons)
        _log.info("draining")
        server.draining = True
        await asyncio.gather(self.announcer.leave(), asyncio.sleep(_NOTICE_SECONDS))
        await self.shutdown.drain(lambda: bool(runner.occupancy.active), self.settings.grace)

    def _load(self, span: range) -> tuple[ModelRunner, dict[str, str]]:
        step_tokens = self.settings.max_step_tokens
        use_device(self.placement.device)
        Footprint.measure(self.architecture, span, self.placement, self.settings).enforce(self.settings)
        runner = ModelRunner(self.architecture, span, self.placement, self.kv_bytes(span), step_tokens)
        # The first step pays for choosing kernels, and must not count towards the speed.
        runner.time_one_token()
        return runner, self.architecture.checkpoint.digests(self.architecture.block_shards(span))

    async def _keep_measuring(self, runner: ModelRunner, server: NodeServer) -> None:
        """The first figure is often taken while other processes start, so it is taken again when idle."""
        recent = deque([server.speed], maxlen=3)
        period = 1.0
        while True:
            await asyncio.sleep(period)
            if not runner.occupancy.active:
                recent.append(await self._measure_speed(runner))
                server.speed = max(recent)
                self.announcer.serve(runner, server.speed)
                period = min(3 * period, _MAX_MEASURE_PERIOD_SECONDS)

    async def _measure_speed(self, runner: ModelRunner) -> float:
        """Blocks per second. A mean, since a throttled machine is quick in bursts."""
        deadline = time.monotonic() + _MEASURE_SECONDS
        seconds = [await self.compute(runner.time_one_token)]
        while time.monotonic() < deadline and not runner.occupancy.active:
            seconds.append(await self.compute(runner.time_one_token))
        return len(runner.span) / statistics.fmean(seconds)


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
