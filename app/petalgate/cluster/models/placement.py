"""Which machine takes which blocks of a model that is to be loaded, by the rule that `plan` follows."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from petalgate_common.cluster.model_messages import ModelOffer
from petalgate_common.cluster.partition import longest_context, partition, reported_context
from petalgate_common.config.values import format_size


class Offered(NamedTuple):
    host: str
    # None from a machine that could make no offer, for the reason in `problem`.
    offer: ModelOffer | None
    problem: str = ""


def place_model(machines: Mapping[str, Offered]) -> dict[str, tuple[int, int] | None] | None:
    """By machine its blocks, or None for only workers. The gateway's machine comes first. None if it does not fit."""
    offers = {key: each.offer for key, each in machines.items() if each.offer}
    first = next(iter(offers.values()))
    blocks = range(first.num_blocks)
    if first.whole:
        fitting = [key for key, offer in offers.items() if offer.workers and offer.context_lengths]
        return dict.fromkeys(fitting, (blocks.start, blocks.stop)) or None
    workers = [key for key, offer in offers.items() if offer.workers and offer.workers_fit]
    if not workers or not first.workers_fit:
        return None
    rooms = {key: functools.partial(reported_context, offer.context_lengths) for key, offer in offers.items()}
    limit = max((length for offer in offers.values() for length in offer.context_lengths), default=0)
    if not (context := longest_context(blocks, list(rooms.values()), limit)):
        return None
    # Each machine adds a hop, so those that the context length does not need get no blocks, smallest first.
    for _, key in sorted(enumerate(offers), key=lambda each: (offers[each[1]].free_bytes, -each[0])):
        if partition(blocks, [room for other, room in rooms.items() if other != key], context):
            del rooms[key]
    spans = zip(rooms, partition(blocks, list(rooms.values()), context) or (), strict=True)
    # The gateway's machine takes part in any case, since it tells the others what the model's files are.
    placed: dict[str, tuple[int, int] | None] = dict.fromkeys([next(iter(offers)), *workers])
    return placed | {key: (span.start, span.stop) for key, span in spans if span}


def describe_shortage(model: str, machines: Mapping[str, Offered]) -> str:
    first = next(each.offer for each in machines.values() if each.offer)
    lines = [
        f"{model} does not fit. Its weights take {format_size(first.weight_bytes)}, and its processes "
        f"{format_size(first.overhead_bytes)} more on the gateway's machine."
    ]
    for host, offer, problem in machines.values():
        if offer is None:
            lines.append(f"  {host}: {problem}")
            continue
        held = f"room for {len(offer.context_lengths)} of {offer.num_blocks} blocks"
        if offer.whole:
            held = "too little for the whole model" if offer.workers else "but it runs no worker"
        elif not offer.workers_fit:
            held = f"too little for its {offer.workers} workers"
        lines.append(f"  {host}: {format_size(offer.free_bytes)} free for weights and KV cache, {held}")
    if not any(each.offer and each.offer.workers for each in machines.values()):
        lines.append("No machine runs a worker; join one with --workers 1.")
    return "\n".join(lines)
