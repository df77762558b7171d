"""Reports this machine's models to the gateway, and starts and stops them as it orders."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from petalgate.launch.models.instance import ModelInstance
from petalgate.launch.models.machine import Machine
from petalgate_common.async_tasks import race, wait_and_clear
from petalgate_common.cluster.model_messages import (
    MAX_STORED_MODELS,
    DiskUse,
    MachineReport,
    ModelOrder,
    ModelOrders,
)
from petalgate_common.cluster.signed_http import RefusedError
from petalgate_common.errors import StartupError
from petalgate_common.model_store.download_log import DownloadLog
from petalgate_common.version import VERSION

_PERIOD_SECONDS = 1
_BUSY_PERIOD_SECONDS = 0.25
# A gateway that gives no orders logs each report as a request that it does not know.
_UNMANAGED_PERIOD_SECONDS = 10
_DISK_SECONDS = 10
# A model that has failed here is tried again after this long, and then after twice as long each time.
_FIRST_RETRY_SECONDS = 15
_LAST_RETRY_SECONDS = 3600


@dataclass
class _Running:
    instance: ModelInstance
    task: asyncio.Task[None]
    retry_seconds: float = _FIRST_RETRY_SECONDS
    # Set once its failure has been seen.
    retry_at: float | None = None


class ModelAgent:
    """Owns a `ModelInstance` and its task for each order. It runs on the launcher's event loop."""

    def __init__(self, machine: Machine, create: Callable[[ModelOrder], ModelInstance]) -> None:
        self._machine, self._create = machine, create
        self._running: dict[str, _Running] = {}
        self._disk: dict[str, DiskUse] = {}
        self._disk_due = 0.0
        self._managed = True
        # Ends the command.
        self.error: StartupError | None = None
        self.in_touch = False

    @property
    def instances(self) -> list[ModelInstance]:
        return [running.instance for running in self._running.values()]

    async def run(self, on_reply: Callable[[], None] = lambda: None) -> None:
        """Returns once there is an `error`."""
        while not self.check():
            with contextlib.suppress(StartupError):
                self.apply(await self.exchange())
                on_reply()
            busy = any(each.report().state not in ("serving", "failed") for each in self.instances)
            period = _BUSY_PERIOD_SECONDS if busy else _PERIOD_SECONDS
            if not self.in_touch and self._machine.gateway.is_child_process:
                period = 0.1
            await wait_and_clear(
                self._machine.changed, period if self._managed else _UNMANAGED_PERIOD_SECONDS
            )

    async def exchange(self) -> Sequence[ModelOrder]:
        """A gateway of a release, or one that no launcher runs, serves only the model of its /cluster/card."""
        machine = self._machine
        instances = tuple(instance.report() for instance in self.instances)
        # After `instances`, so that a download or a removal that is reported as done is counted whole.
        if time.monotonic() > self._disk_due or any(each.state != "serving" for each in instances):
            self._disk = await asyncio.to_thread(self._measure_disk, {each.model for each in instances})
            self._disk_due = time.monotonic() + _DISK_SECONDS * all(
                each.state == "serving" for each in instances
            )
        report = MachineReport(
            id=machine.state.record.id,
            host=machine.host,
            version=VERSION,
            runs_gateway=machine.gateway.is_child_process,
            instances=instances,
            disk=self._disk,
        )
        try:
            reply = await asyncio.to_thread(
                machine.gateway.request, "POST", "/cluster/models", ModelOrders, report
            )
        except StartupError as error:
            self.in_touch = False
            if not (isinstance(cause := error.__cause__, RefusedError) and cause.status == 404):
                raise
            reply = ModelOrders(managed=False)
        self.in_touch, self._managed = True, reply.managed
        return reply.orders if reply.managed else [ModelOrder()]

    def apply(self, orders: Sequence[ModelOrder]) -> list[ModelInstance]:
        """Returns those that it has begun. None begins while another stops, since it may need that one's memory."""
        self.check()
        wanted, now = {order.key: order for order in orders}, time.monotonic()
        stopping, retries = False, {}
        for key, running in list(self._running.items()):
            instance, order = running.instance, wanted.get(key)
            if order and order.run == instance.order.run and not instance.stop.requested.is_set():
                instance.update(order)
                if running.retry_at and now > running.retry_at and order.action == "serve":
                    retries[key] = min(2 * self._running.pop(key).retry_seconds, _LAST_RETRY_SECONDS)
            elif running.task.done():
                del self._running[key]
            else:
                stopping = True
                self._stop(running)
        if stopping:
            return []
        # Of a machine that joins, the models that lack blocks get the memory first.
        new = [
            order for order in sorted(orders, key=lambda each: each.ready) if order.key not in self._running
        ]
        begun = [self._create(order) for order in new]
        serving = [instance for instance in begun if instance.order.action == "serve"]
        for index, instance in enumerate(serving):
            instance.earlier, instance.later = serving[:index], serving[index + 1 :]
        for instance in begun:
            task, key = asyncio.create_task(instance.run()), instance.order.key
            task.add_done_callback(lambda _: self._machine.changed.set())
            self._running[key] = _Running(instance, task, retries.get(key, _FIRST_RETRY_SECONDS))
        return begun

    def check(self) -> bool:
        """Looks at the instances that have ended, and returns whether the command must end."""
        for running in self._running.values():
            instance, task = running.instance, running.task
            if not task.done() or task.cancelled() or running.retry_at:
                continue
            task.result()
            if not instance.error:
                continue
            running.retry_at = time.monotonic() + running.retry_seconds
            alone = all(other.task.done() for other in self._running.values())
            first = not (instance.order.key or instance.order.run)
            if (instance.required and not instance.has_served) or (first and alone):
                self.error = self.error or instance.error
            else:
                instance.log.info(f"{instance.order.model} has failed on this machine: {instance.error}")
        return self.error is not None

    async def close(self, forced: asyncio.Event, *, drain: bool) -> None:
        """Stops every model. Without `drain`, no stream is left to wait for."""
        tasks = [running.task for running in self._running.values()]
        for running in self._running.values():
            running.instance.stop.drain = drain
            self._stop(running)
        try:
            if tasks:
                await race(asyncio.wait(tasks), forced.wait())
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._machine.spawner.close()

    def _stop(self, running: _Running) -> None:
        if not running.instance.stop.requested.is_set() and not running.instance.request_stop():
            running.task.cancel()

    def _measure_disk(self, running: set[str]) -> dict[str, DiskUse]:
        logs = DownloadLog.all_in(self._machine.data_dir)
        found = {model: log.disk_use() for log in logs if (model := log.model())}
        listed = [model for model, use in found.items() if use.fetched_bytes or model in running]
        listed.sort(key=lambda model: (model not in running, -found[model].fetched_bytes))
        return {model: found[model] for model in listed[:MAX_STORED_MODELS]}
