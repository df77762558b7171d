"""The options that switch reasoning, and the opaque form in which a client can carry it to its next request."""

import base64
from typing import Any

_PREFIX = "petalgate."


def template_variables(given: dict[str, Any], reasoning_effort: str | None) -> dict[str, Any]:
    if reasoning_effort is None:
        return given
    return {"reasoning_effort": reasoning_effort, "enable_thinking": reasoning_effort != "none", **given}


def pack_reasoning(text: str) -> str:
    """Not encrypted: whoever gets it could have asked for the text."""
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Empty for what another provider made, which nobody else can read."""
    try:
        return base64.b64decode(packed.removeprefix(_PREFIX)).decode() if packed.startswith(_PREFIX) else ""
    except ValueError:
        return ""
