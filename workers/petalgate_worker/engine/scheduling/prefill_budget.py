"""Shares a step's prefill tokens among the prompts that wait for them."""

from collections.abc import Mapping

from petalgate_worker.engine.scheduling.state import KVAllocation, S

# Such prompts are not chunked: that would delay their own first token by more than it spares the others.
_SHORT_PROMPT_TOKENS = 64


def share_prefill(
    remaining: Mapping[KVAllocation[S], int], room: int, chunk: int, *, decoding: bool
) -> dict[KVAllocation[S], int]:
    """The tokens that each prompt gets, of `room`. Long prompts keep to `chunk` beside rows that give a token.

    `remaining` has, oldest first, how many tokens lie between each prompt and a first token. Each salt gets an
    equal part. Half of that goes to its oldest prompt, which is thus never starved, and the rest to its shortest.
    """
    limit = min(chunk, room) if decoding else room
    shortest = min(each.unsent for each in remaining)
    if not decoding and shortest <= room // 2 and any(each.unsent > room for each in remaining):
        # The step ends soon after the shortest prompt does. The oldest takes half.
        limit = min(2 * shortest if shortest > _SHORT_PROMPT_TOKENS else shortest + chunk, room)
    by_salt: dict[str, list[KVAllocation[S]]] = {}
    for allocation in remaining:
        by_salt.setdefault(allocation.sequence.salt, []).append(allocation)
    shares = dict.fromkeys(remaining, 0)
    least_first = sorted(by_salt.values(), key=lambda group: sum(each.unsent for each in group))
    for index, group in enumerate(least_first):
        salts = len(least_first) - index
        own_room = -(-room // salts)
        own_limit = min(max(-(-limit // salts), 1), own_room)
        used = shares[group[0]] = min(group[0].unsent, (own_limit + 1) // 2)
        for allocation in sorted(group, key=remaining.__getitem__):
            short = len(allocation.sequence.tokens) - allocation.cached <= _SHORT_PROMPT_TOKENS
            more = min(
                allocation.unsent - shares[allocation], max((own_room if short else own_limit) - used, 0)
            )
            shares[allocation] += more
            used += more
        # One salt's short prompts take nothing from another's chunk.
        room, limit = room - used, limit - min(used, own_limit)
    return {allocation: share for allocation, share in shares.items() if share}
