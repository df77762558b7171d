"""Lets the console find a response whose id never reached it, by a tag that it put in the request.

The tag decides only the start of the id. The rest stays random, since usage is counted once for each id.
"""

import hashlib


def tagged_prefix(owner: str, tag: str) -> str:
    """It depends on the key, so that no tag finds another key's responses."""
    return "resp_" + hashlib.sha256(f"{owner}:{tag}".encode(errors="replace")).hexdigest()[:24]
