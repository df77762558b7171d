"""Streams to disturb, and what they should come to."""

LONG = {"prompt": "hi", "max_tokens": 400, "ignore_eos": True}
# The penalty keeps greedy text from looping, which speculation would finish before any fault.
REQUESTS = [{**LONG, "temperature": 0, "frequency_penalty": 0.5}, {**LONG, "seed": 1, "top_p": 0.9, "n": 2}]
SHORT = [{**LONG, "seed": 1, "max_tokens": 150}]


def undisturbed(swarm, requests=REQUESTS):
    return [stream.read().outcome for stream in [swarm.stream(**request) for request in requests]]


def under_way(swarm, requests=REQUESTS):
    swarm.wait_idle()
    return [swarm.stream(**request).read(lambda stream: len(stream.text) > 10) for request in requests]


def one_busy(swarm, role):
    """Whichever shows work first. Each reports on its own clock, so others may be busy too."""
    return swarm.wait_until(
        lambda status: next((entry for entry in status[role] if entry["active"]), None), f"busy {role}"
    )
