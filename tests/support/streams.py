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


def busy(swarm, role):
    return swarm.wait_until(
        lambda status: [member for member in status[role] if member["active"]], f"busy {role}"
    )
