"""Removes control characters, so that a model's or a peer's text cannot send the terminal escape codes."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


def one_line(text: str) -> str:
    return " ".join(printable(text).split())
