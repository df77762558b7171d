"""Finds the text that a stream must hold back, because more of it may complete a stop string or a marker."""


def partial_match(text: str, wanted: str) -> int:
    """The start of the longest suffix of `text` that is a proper prefix of `wanted`."""
    at = text.find(wanted[0], max(len(text) - len(wanted) + 1, 0))
    while at >= 0 and not wanted.startswith(text[at:]):
        at = text.find(wanted[0], at + 1)
    return len(text) if at < 0 else at
