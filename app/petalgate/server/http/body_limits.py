"""The configurable limits on a request's body, each checked before the costly work that it bounds."""

from typing import Any

import orjson

from petalgate.pool.errors import InvalidRequestError
from petalgate_common.config.loading import flag
from petalgate_common.config.settings import RequestLimits

_SCHEMA_FIELDS = (
    *("tools", "response_format", "text", "structured_outputs", "output_config", "output_format"),
    *("json_schema", "grammar", "regex", "ebnf"),
)


def check_value_count(data: bytes, most: int) -> None:
    """Counts in the raw bytes, since parsed JSON can take forty times its size."""

    def bound(text: bytes) -> int:
        """Every value but the outermost follows a comma or opens a list or an object."""
        return 1 + sum(map(text.count, (b",", b"[", b"{")))

    if bound(data) <= most:
        return
    plain = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    # A value has two quotes at most, and so has its key.
    if plain.count(b'"') <= 4 * most:
        structure = b"0".join(plain.split(b'"')[::2]).translate(None, b" \t\r\n")
        if bound(structure) - structure.count(b"[]") - structure.count(b"{}") <= most:
            return
    raise InvalidRequestError(f"the body holds more than {most} values (--max-json-values)")


def check_fields(body: object, route: str, limits: RequestLimits) -> int:
    """Bounds the lists and schemas, and returns the schemas' size. The route refuses a value of the wrong type."""
    if not isinstance(body, dict):
        return 0
    lists = {"messages": "max_messages", "prompt": "max_prompts", "stop": "max_stop_strings"}
    lists["stop_sequences"] = "max_stop_strings"
    lists["input"] = "max_prompts" if route == "/v1/embeddings" else "max_messages"
    if route.endswith("/rerank"):
        lists["documents"] = "max_prompts"
    for name, option in lists.items():
        items, most = body.get(name), getattr(limits, option)
        # A list of token ids is one prompt.
        if isinstance(items, list) and len(items) > most and not isinstance(items[0], int):
            raise InvalidRequestError(f"{name} may have {most} entries ({flag(option)})", name)
    if _as_number(body.get("n")) > limits.max_n:
        raise InvalidRequestError(f"n may be {limits.max_n} at most (--max-n)", "n")
    sizes = {
        name: len(orjson.dumps(value))
        for name, value in body.items()
        if value and (name in _SCHEMA_FIELDS or name.startswith("guided_"))
    }
    if isinstance(items := body.get("input"), list):
        sizes["input"] = sum(
            len(orjson.dumps(item["tools"])) for item in items if isinstance(item, dict) and "tools" in item
        )
    if sum(sizes.values()) > limits.max_schema:
        raise InvalidRequestError(
            f"schemas, grammars and tools may come to {limits.max_schema} bytes (--max-schema)",
            max(sizes, key=sizes.__getitem__)[:100],
        )
    return sum(sizes.values())


def _as_number(value: Any) -> float:
    # The routes also take "3" for 3.
    try:
        return float(value)
    except (TypeError, ValueError):
        return 0
