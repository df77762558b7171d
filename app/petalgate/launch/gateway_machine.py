"""The event loop of `up` and `start` on the gateway's machine: the stored models, the gateway, and the banners."""

import asyncio
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from petalgate.cluster.models.catalog import CatalogEntry, at_start, read_catalog, write_catalog
from petalgate.cluster.models.steps import to_order
from petalgate.launch.models.agent import ModelAgent
from petalgate.launch.models.hosted import HostedModel
from petalgate.launch.models.machine import Machine
from petalgate.launch.supervisor.gateway import SupervisedGateway
from petalgate.launch.supervisor.loop import stop_on_signals, supervise
from petalgate_common.async_tasks import race
from petalgate_common.cluster.model_messages import ModelOptions, ModelOrder
from petalgate_common.config.launch_settings import StartSettings, UpSettings
from petalgate_common.config.settings import GatewaySettings


@dataclass
class GatewayMachine:
    """Owns the gateway's process and the `ModelAgent`. It runs on the main thread."""

    settings: UpSettings | StartSettings
    machine: Machine
    create: Callable[[ModelOrder], HostedModel]
    listener: socket.socket
    join_banner: str
    # Takes the model of its example.
    ready_banner: Callable[[str | None], str]

    def __post_init__(self) -> None:
        self._catalog = self.machine.state.folder / "models.json"
        self._agent = ModelAgent(self.machine, self.create)
        # The models of the start, until the cluster has been announced as ready.
        self._awaited: list[HostedModel] | None = []

    async def run(self) -> None:
        agent, stop = self._agent, stop_on_signals()
        try:
            await race(self._start_models(), stop.requested.wait())
            if not (stop.requested.is_set() or agent.check()):
                gateway = self._gateway()

                async def watch(started: asyncio.Event) -> None:
                    def on_reply() -> None:
                        gateway.serving_since = gateway.serving_since or time.monotonic()
                        started.set()
                        self._announce()

                    await agent.run(on_reply)

                await supervise([gateway], watch, self.settings.grace, self.machine.log, stop)
        finally:
            await agent.close(stop.forced, drain=False)
        if agent.error:
            raise agent.error

    async def _start_models(self) -> None:
        """Returns once the first has its weights, so that a wrong --model shows before the gateway starts."""
        settings, machine_id = self.settings, self.machine.state.record.id
        flags = dict.fromkeys(
            [settings.model, *(settings.more_models if isinstance(settings, UpSettings) else ())]
        )
        options = ModelOptions(quantize=settings.quantize)
        entries = at_start(read_catalog(self._catalog), list(flags), options)
        loaded = [entry for entry in entries if entry.step == "loaded"]
        for index, entry in enumerate(entries):
            self._log_state(entry)
            # Several models share the memory by their size.
            if entry in loaded and len(loaded) > 1 and not entry.weight_bytes:
                entries[index] = entry.changed(
                    weight_bytes=await self.create(to_order(entry, machine_id)).weigh()
                )
        loaded = [entry for entry in entries if entry.step == "loaded"]
        begun = self._agent.apply([to_order(entry, machine_id) for entry in loaded])
        self._awaited = [instance for instance in begun if isinstance(instance, HostedModel)]
        for instance, entry in zip(begun, loaded, strict=True):
            instance.required = entry.flag_index is not None
        if begun:
            await begun[0].prepared.wait()
            # For its task to end, if it has failed.
            await asyncio.sleep(0)
        # A mistyped --model leaves the stored set as it was.
        if not self._agent.check():
            write_catalog(self._catalog, entries)

    def _log_state(self, entry: CatalogEntry) -> None:
        if entry.step == "stopping" and entry.problem:
            self.machine.log.info(f"{entry.model} is not loaded: {entry.problem}")
        elif entry.step != "loaded" and entry.flag_index is not None:
            self.machine.log.info(f"{entry.model} stays unloaded; `petalgate models load` loads it again")

    def _gateway(self) -> SupervisedGateway:
        return SupervisedGateway(
            "gateway",
            "gateway",
            GatewaySettings.merge(self.settings, models_file=self._catalog),
            self.machine.logdir,
            self.machine.log,
            remote=False,
            spawner=self.machine.spawner,
            listener=self.listener,
            grace_seconds=self.settings.grace,
        )

    def _announce(self) -> None:
        if self._awaited is None:
            return
        running = [each for each in self._awaited if each in self._agent.instances and not each.error]
        if self.join_banner and all(instance.joinable for instance in running[:1]):
            print(self.join_banner, flush=True)
            self.join_banner = ""
        # A model that `load` added may be waiting for a machine that is gone.
        named = [instance for instance in running if instance.required] or running[:1]
        if not self.join_banner and all(instance.ready for instance in named):
            chat = (instance.order.model for instance in named if instance.report().kind == "chat")
            print(self.ready_banner(next(chat, None)), flush=True)
            self._awaited = None
