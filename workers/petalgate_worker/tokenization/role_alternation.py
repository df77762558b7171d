"""For templates that accept only user and assistant turns, in strict alternation."""

from typing import Any


def alternate_roles(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """System turns become the user's, and neighbours of one role become one turn."""
    result: list[dict[str, Any]] = []
    for given in messages:
        message = {**given, "role": "user"} if given.get("role") == "system" else given
        role, before = message.get("role"), result[-1] if result else {}
        if role == before.get("role") != "tool" and not before.get("tool_calls"):
            contents = (str(part.get("content") or "") for part in (result.pop(), message))
            message = {**message, "content": "\n\n".join(filter(None, contents))}
        elif (before.get("role"), role) in [("tool", "user"), (None, "assistant")]:
            result.append({"role": "assistant" if role == "user" else "user", "content": ""})
        result.append(message)
    return result
