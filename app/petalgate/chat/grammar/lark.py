"""Texts as terms of a Lark grammar."""

import json
import re
from collections.abc import Mapping


def lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Literals:
    """For one model. llguidance lets no string match a control token, so each marker is named by its id."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers = markers
        texts = sorted(markers, key=len, reverse=True)
        self._marker = re.compile("(" + ("|".join(map(re.escape, texts)) or "(?!)") + ")")

    def split(self, text: str) -> list[str]:
        """Plain text and markers in turn."""
        return self._marker.split(text)

    def exact(self, text: str) -> str:
        pieces = enumerate(self.split(text))
        return " ".join(f"<[{self._markers[p]}]>" if i % 2 else lark_string(p) for i, p in pieces if p)

    def loose(self, text: str, optional: str = "\n") -> str:
        """With each of the `optional` characters free to be left out."""
        pieces = re.split(f"([{optional}])", text)
        return " ".join(f"{lark_string(p)}?" if i % 2 else self.exact(p) for i, p in enumerate(pieces) if p)
