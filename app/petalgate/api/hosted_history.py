"""What another provider's own tools left in a conversation, such as a web search. The model reads it as text."""

from typing import Any

from petalgate.json_values import dumps

_OURS = (
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    "tool_result",
)
_ENDINGS = ("_call", "_output", "_tool_use", "_tool_result", "browser_state")


def hosted_text(item: Any) -> str | None:
    """None if this input item or content block is no such thing."""
    kind = item.get("type") if isinstance(item, dict) else None
    if not isinstance(kind, str) or kind in _OURS or not kind.endswith(_ENDINGS):
        return None
    return dumps(_readable(item)).decode()


def _readable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_readable, value))
    if isinstance(value, dict):
        return {key: _readable(item) for key, item in value.items() if not key.startswith("encrypted")}
    return value
