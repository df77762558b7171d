"""What the tests of both directions share."""

from tests.support.cluster import multiaddr
from tests.support.models import reference

STORY = "Once upon a time, in a small village by the sea, there lived"


def serve(launch, nodes, **options):
    """A gateway with one worker, once that has found `nodes` nodes and stock servers."""
    gateway = launch.gateway()
    gateway.worker = launch.role("worker", addr="127.0.0.1:0", gateway=gateway.url, threads=1, **options)
    gateway.wait_whole(workers=1, nodes=nodes)
    return gateway


def greedy(model, prompt, count):
    """A request, and the text that plain transformers gives for it."""
    plain = reference(model)
    ids = plain.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    request = {"prompt": ids, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    return request, plain.text(plain.greedy(ids, count))


def peer_id(process):
    return multiaddr(process).rpartition("/")[2]


def wait_equally_near(gateway):
    """From then on, load alone decides between replicas."""

    def near(status):
        # A worker tells round trips apart in steps of 5 ms.
        return len({node["round_trip_seconds"] // 0.005 for node in status["nodes"]}) == 1

    gateway.wait_until(near, "polls that take equally long")


def active(status):
    return {node["peer_id"]: node["active"] for node in status["nodes"]}
