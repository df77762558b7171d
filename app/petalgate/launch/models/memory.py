"""How one machine's memory is divided among its models."""

from collections import Counter
from collections.abc import Mapping

from petalgate_common.config.provision_messages import DeviceMemory, MemoryBudget


class MachineMemory:
    """What each running model was given. It does no I/O, and lives on the launcher's event loop.

    The free memory that a system reports is not enough to go by: it includes mapped weights, and KV caches that
    have yet to fill.
    """

    def __init__(self) -> None:
        self._models: dict[object, Mapping[str, DeviceMemory]] = {}
        # By device, what was free before its first model.
        self._capacity: dict[str, int] = {}

    @property
    def in_use(self) -> bool:
        return bool(self._models)

    def budget(self) -> MemoryBudget:
        taken, overhead = Counter[str](), Counter[str]()
        for device, memory in (each for devices in self._models.values() for each in devices.items()):
            taken[device] += memory.taken_bytes
            overhead[device] += memory.overhead_bytes
        left = {device: self._capacity[device] - taken[device] - overhead[device] for device in taken}
        return MemoryBudget(taken_bytes=taken, left_bytes=left)

    def take(self, owner: object, devices: Mapping[str, DeviceMemory]) -> None:
        used = self.budget().taken_bytes
        self._capacity |= {device: each.free_bytes for device, each in devices.items() if device not in used}
        self._models[owner] = devices

    def release(self, owner: object) -> None:
        self._models.pop(owner, None)

    def bytes_of(self, owner: object) -> int:
        return sum(each.taken_bytes + each.overhead_bytes for each in self._models.get(owner, {}).values())
