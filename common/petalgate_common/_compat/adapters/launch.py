"""Functions of the launcher that today's code does without."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import TypeVar

from petalgate.launch.process_group import ProcessGroup, StatusCallback
from petalgate.launch.supervisor.child import SupervisedProcess
from petalgate_common.block_ranges import uncovered_ranges
from petalgate_common.config.provision_messages import JoinParams, MachinePlan, MemoryBudget
from petalgate_common.config.settings import GatewaySettings, Settings

_S = TypeVar("_S", bound=Settings)


def derive(kind: type[_S], *sources: Settings, **own: object) -> _S:
    return kind.merge(*sources, **own)


def find_gaps(spans: Sequence[tuple[int, int]], num_blocks: int) -> list[tuple[int, int]]:
    return uncovered_ranges(spans, num_blocks)


def prepare(self: ProcessGroup, enrolment: JoinParams | None = None) -> MachinePlan:
    return asyncio.run(self.provision(enrolment, MemoryBudget()))


def run(self: ProcessGroup, plan: MachinePlan, look: StatusCallback | None = None, banner: str = "") -> bool:
    """A group on the gateway's machine ran the gateway too."""
    beside = []
    if self.gateway.is_child_process:
        settings = GatewaySettings.merge(self.settings, worker=self.local_worker_addresses())
        beside.append(SupervisedProcess("gateway", "gateway", settings, self.logdir, self.log, remote=False))
    with contextlib.closing(self.spawner):
        return asyncio.run(self.serve(plan, None, look, banner, beside))
