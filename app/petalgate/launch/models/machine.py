"""What the models of one launcher share."""

import asyncio
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from petalgate.cluster.machine_state import MachineState
from petalgate.launch.models.memory import MachineMemory
from petalgate.launch.supervisor.log_mux import LogMux
from petalgate.launch.supervisor.spawner import Spawner
from petalgate_common.cluster.gateway_client import GatewayClient
from petalgate_common.cluster.model_messages import ModelOrder
from petalgate_common.config.launch_settings import MachineOptions

_O = TypeVar("_O", bound=MachineOptions)

# They describe the first --model, and no other.
_FIRST_MODEL_OPTIONS = (
    *("revision", "model_folder", "dht_prefix", "draft_model"),
    *("chat_template", "tool_format", "reasoning_format", "quantize"),
)


@dataclass
class Machine:
    """It lives on the launcher's event loop."""

    gateway: GatewayClient
    state: MachineState
    data_dir: Path
    log: LogMux
    logdir: Path
    # How the list of models names this machine.
    host: str
    spawner: Spawner = field(default_factory=Spawner)
    memory: MachineMemory = field(default_factory=MachineMemory)
    # By `ModelOrder.key`. A port is unbound while its process starts, and no other model may take it then.
    ports: dict[str, set[int]] = field(default_factory=dict)
    # Held from the budget of a model until its plan, so that no two count on the same memory.
    sizing: asyncio.Lock = field(default_factory=asyncio.Lock)
    # Brings the next report to the gateway forward.
    changed: asyncio.Event = field(default_factory=asyncio.Event)


def settings_for(settings: _O, order: ModelOrder) -> _O:
    """The machine's options as they apply to one model."""
    own = order.options.model_dump(exclude_none=True, exclude={"max_memory"})
    if not order.key:
        return settings.model_copy(update=own)
    kept = {key: getattr(settings, key) for key in settings.model_fields_set - set(_FIRST_MODEL_OPTIONS)}
    # Without a prefix, a model such as "." would have the name of each machine's current folder in the swarm.
    prefix = {} if Path(order.model).name else {"dht_prefix": "model"}
    rest = {key: value for key, value in settings if key not in _FIRST_MODEL_OPTIONS}
    return settings.model_construct(set(kept), **rest).model_copy(
        update={"model": order.model, **prefix, **own}
    )


def short_name(order: ModelOrder) -> str:
    """Marks the model's log lines, and names the folder of its log files. The first model needs none."""
    name = re.sub(r"[^A-Za-z0-9._]+", "-", Path(order.model).name).strip(".-")[:32]
    return order.key and f"{name or 'model'}-{order.key[:4]}"
