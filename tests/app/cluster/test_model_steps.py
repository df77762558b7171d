"""The steps of a model, from reports that a test writes, at the times that it gives."""

import pytest

from petalgate.cluster.models.catalog import CatalogEntry
from petalgate.cluster.models.reports import MachineReports
from petalgate.cluster.models.steps import OFFER_SECONDS, WHOLE_SECONDS, Clock, Steps
from petalgate.pool.dispatcher import Dispatcher
from petalgate_common.cluster.messages import LEASE_SECONDS
from petalgate_common.cluster.model_messages import InstanceReport, MachineReport, ModelOffer, model_key

HEAD, OTHER = "a" * 16, "b" * 16
PLANNED = {HEAD: (0, 1), OTHER: (1, 2)}
OFFER = ModelOffer(
    kind="chat", num_blocks=2, context_lengths=(9, 9), whole=False, workers=1, workers_fit=True,
    weight_bytes=1, overhead_bytes=1, free_bytes=1,
)  # fmt: skip


class Cluster:
    def __init__(self, step, **fields):
        self.entry = CatalogEntry(model="m", step=step, kind="chat", **fields)
        self.steps, self.clock = Steps(MachineReports(), Dispatcher(1, 1, 1), lambda: ""), Clock(0)
        self.now = 1

    def hear(self, seconds, **states):
        """Each machine reports the same every second. One whose state is None runs nothing."""
        for _ in range(seconds):
            self.now += 1
            for name, state in states.items():
                fields = (
                    {"offer": OFFER}
                    if state == "planned"
                    else {"problem": "no port"}
                    if state == "failed"
                    else {}
                )
                instances = [InstanceReport(key=model_key("m"), state=state, **fields)] if state else []
                machine = {"head": HEAD, "other": OTHER}[name]
                report = MachineReport(
                    id=machine, host=name, runs_gateway=name == "head", instances=instances
                )
                self.steps.reports.record(report, self.now)
            before, self.entry = self.entry, self.steps.advance(self.entry, self.clock, self.now)
            if self.entry.step != before.step:
                break
        return self.entry


def test_a_plan_does_without_a_machine_that_makes_no_offer():
    cluster = Cluster("planning")
    assert cluster.hear(OFFER_SECONDS, head="planned", other="planning").step == "planning"
    entry = cluster.hear(10, head="planned", other="planning")
    assert (entry.step, entry.planned, entry.unused) == ("loading", {HEAD: (0, 2)}, (OTHER,))


@pytest.mark.parametrize(
    ("seconds", "states", "problem"),
    [
        (1, {"head": "serving", "other": "failed"}, "on other: no port"),
        (LEASE_SECONDS + 1, {"head": "serving"}, "a machine left the cluster"),
        (WHOLE_SECONDS + 2, {"head": "serving", "other": "serving"}, "m cannot be served"),
    ],
)
def test_a_load_that_cannot_end_is_undone(seconds, states, problem):
    cluster = Cluster("loading", planned=PLANNED, after_stop="removing")
    assert cluster.hear(600, head="serving", other="downloading").step == "loading"
    assert cluster.steps.order(cluster.entry, OTHER, runs_gateway=False).loading
    assert problem in cluster.hear(seconds, **states).problem
    assert cluster.hear(5, head="stopping", other=None).step == "stopping"
    assert cluster.hear(1, head=None, other=None).step == "removing"


def test_a_machine_that_the_plan_did_without_is_asked_once_blocks_stay_missing():
    cluster = Cluster("loaded", planned={HEAD: (0, 2)}, unused=(OTHER,))

    def order_after(seconds):
        return cluster.steps.order(
            cluster.hear(seconds, head="serving", other=None), OTHER, runs_gateway=False
        )

    assert order_after(WHOLE_SECONDS) is None
    assert (order := order_after(10)).action == "serve"
    assert not order.planned
