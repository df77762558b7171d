"""Lets the console find a response whose id never reached it, by a tag that it put in the request's `metadata`.

The tag decides only the start of the id. The rest stays random, since usage is counted once for each id.
"""

import hashlib
from typing import Any

_TAG_FIELD = "petalgate_tag"


def id_prefix(owner: str, metadata: dict[str, Any]) -> str:
    tag = metadata.get(_TAG_FIELD)
    return tagged_prefix(owner, tag) if isinstance(tag, str) else "resp_"


def tagged_prefix(owner: str, tag: str) -> str:
    """It depends on the key, so that no tag finds another key's responses."""
    return "resp_" + hashlib.sha256(f"{owner}:{tag}".encode(errors="replace")).hexdigest()[:24]
