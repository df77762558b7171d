"""The plan of a load, the set of models after a start, and the division of a machine's memory."""

import pytest

from petalgate.cluster.models.catalog import CatalogEntry, at_start
from petalgate.cluster.models.placement import Offered, describe_shortage, place_model
from petalgate.launch.models.memory import MachineMemory
from petalgate.launch.ports import PortRequest, PortReservations
from petalgate.launch.process_specs import HostAddresses
from petalgate_common.cluster.model_messages import ModelOffer, ModelOptions
from petalgate_common.config.provision_messages import DeviceMemory
from petalgate_common.errors import StartupError
from tests.support.processes import free_port


def offer(*lengths, workers=0, **fields):
    sizes = {"weight_bytes": 2**30, "overhead_bytes": 2**20, "free_bytes": len(lengths) * 2**28}
    fields = {"kind": "chat", "whole": False, "workers_fit": True, **sizes, **fields}
    return Offered("host", ModelOffer(num_blocks=4, context_lengths=lengths, workers=workers, **fields))


@pytest.mark.parametrize(
    ("machines", "planned"),
    [
        ([offer(9, 9, 9, 9, workers=1), offer(9, 9)], {0: (0, 4)}),
        ([offer(9, 9, 5, 1, workers=1), offer(9, 9)], {0: (0, 2), 1: (2, 4)}),
        ([offer(9, workers=1), offer(9), offer(9, 9, 9, 9)], {0: None, 2: (0, 4)}),
        ([offer(9, 9, 9, 9), offer(workers=1)], {0: (0, 4), 1: None}),
        ([offer(9, 9, workers=1), Offered("host", None, "no port"), offer(9, 9)], {0: (0, 2), 2: (2, 4)}),
        ([offer(9, 9, 9, 9, workers=1, whole=True), offer(workers=1, whole=True)], {0: (0, 4)}),
        ([offer(9, workers=1), offer(9, 9)], None),
        ([offer(workers=1, workers_fit=False), offer(9, 9, 9, 9, workers=1)], None),
        ([offer(9, 9, 9, 9)], None),
    ],
    ids=[
        *("one-is-enough", "longer-context", "fewest-hops", "workers-elsewhere", "one-has-failed", "whole"),
        *("too-few-blocks", "no-room-for-workers", "no-workers"),
    ],
)
def test_a_load_takes_the_longest_context_on_the_fewest_machines(machines, planned):
    assert place_model(dict(enumerate(machines))) == planned


def test_a_refusal_has_the_figures_of_each_machine():
    text = describe_shortage("m", {0: offer(9, workers=1), 1: Offered("other", None, "no port is left")})
    assert text.splitlines() == [
        "m does not fit. Its weights take 1.0 GiB, and its processes 1.0 MiB more on the gateway's machine.",
        "  host: 256.0 MiB free for weights and KV cache, room for 1 of 4 blocks",
        "  other: no port is left",
    ]


def entry(model, step="loaded", flag_index=None, **fields):
    return CatalogEntry(model=model, step=step, flag_index=flag_index, **fields)


@pytest.mark.parametrize(
    ("stored", "flags", "steps"),
    [
        ([entry("a", flag_index=0), entry("c")], "b", {"b": "loaded", "c": "loaded"}),
        ([entry("a", "unloaded", 0), entry("c", "idle")], "a", {"a": "unloaded", "c": "idle"}),
        ([entry("a", "unloaded", 0), entry("c")], "ab", {"a": "loaded", "b": "loaded", "c": "loaded"}),
        ([entry("a", "unloaded", 0)], "a", {"a": "loaded"}),
        ([entry("a", "idle", 0)], "a", {"a": "loaded"}),
        (
            [entry("a", flag_index=0), entry("c", "pulling"), entry("d", "draining")],
            "a",
            {"a": "loaded", "c": "stopping", "d": "stopping"},
        ),
        ([entry("a", flag_index=0), entry("c", "unloaded")], "c", {"c": "loaded"}),
    ],
)
def test_the_set_after_a_start(stored, flags, steps):
    entries = at_start(stored, list(flags), ModelOptions())
    assert {each.model: each.step for each in entries} == steps
    assert [each.key == "" for each in entries] == [True] + [False] * (len(steps) - 1)


def test_a_model_gets_what_the_others_leave_once_their_caches_are_full():
    memory = MachineMemory()
    memory.take("a", {"cpu": DeviceMemory(free_bytes=100, usable_bytes=90, taken_bytes=50, overhead_bytes=5)})
    # The system still reports most of the first model's memory as free.
    memory.take("b", {"cpu": DeviceMemory(free_bytes=92, usable_bytes=40, taken_bytes=20, overhead_bytes=5)})
    assert (memory.budget().taken_bytes, memory.budget().left_bytes) == ({"cpu": 70}, {"cpu": 20})
    memory.release("a")
    assert memory.budget().left_bytes == {"cpu": 75}


def test_a_model_takes_no_port_that_another_has_released_to_its_process():
    only, requests = (free_port(),) * 2, [PortRequest("node-0", HostAddresses.at("127.0.0.1"))]
    with PortReservations(only, {}) as first, PortReservations(only, {}, [first.taken]) as second:
        first.reserve(requests)
        first.release()
        with pytest.raises(StartupError, match="widen --port-range"):
            second.reserve(requests)
