"""The start of a new response's id, which a tag in the request's `metadata` can decide."""

from typing import Any

from petalgate.server.http.response_tags import tagged_prefix


def id_prefix(owner: str, metadata: dict[str, Any]) -> str:
    tag = metadata.get("petalgate_tag")
    return tagged_prefix(owner, tag) if isinstance(tag, str) else "resp_"
