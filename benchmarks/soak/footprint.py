"""How much more of each resource the end of a soak may use than its first quarter did."""

from collections.abc import Iterator

# What an allocator may keep of the memory that a process has freed.
_MEMORY_SLACK = 1.15
# A peer may hold a connection more to another, and a pool one more to the database.
_CONNECTION_SLACK = {"descriptors, all": 24, "descriptors": 6, "database sessions": 6}


def growth(before: dict[str, int], after: dict[str, int]) -> Iterator[str]:
    for name, figure in before.items():
        kind = name.partition(",")[0]
        slack = _CONNECTION_SLACK.get(name) or _CONNECTION_SLACK.get(kind, 0)
        allowed = int(figure * _MEMORY_SLACK) if kind == "MiB" else figure + slack
        if kind == "zombies":
            allowed = 0
        if after[name] > allowed:
            yield f"{name} grew from {figure} to {after[name]}, and at most {allowed} is allowed"
