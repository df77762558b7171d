"""How the gateway serialises JSON and bounds its depth, for HTTP, prompts and storage alike."""

from typing import Any

import orjson

from petalgate.pool.errors import InvalidRequestError

Json = dict[str, Any]

# Valid inside JSON strings, but a client that reads SSE with `str.splitlines` would break lines at them.
_LINE_BREAKS = [(character.encode(), b"\\u%04x" % ord(character)) for character in "\x85\u2028\u2029"]


def dumps(value: object) -> bytes:
    data = orjson.dumps(value)
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS:
            data = data.replace(raw, escaped)
    return data


def check_depth(value: object, name: str, most: int, option: str = "") -> None:
    level: list[Any] = [value] if type(value) in (dict, list) else []
    for _ in range(most):
        groups = (item.values() if type(item) is dict else item for item in level)
        level = [child for group in groups for child in group if type(child) in (dict, list)]
        if not level:
            return
    raise InvalidRequestError(f"{name} is nested more than {most} levels deep {option}".strip())
