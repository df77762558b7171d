"""Terminals for a string that a format writes without quotes or escapes."""

import re

from llguidance import regex_to_lark

from petalgate.chat.grammar.checks import lark_error
from petalgate.chat.grammar.lark import lark_string
from petalgate.chat.schema.string_formats import FORMATS
from petalgate.json_values import Json

_ANYTHING = "(?s:.*)"
_ANY_BYTES = r"(~/[^\s\S]/)"
ANY_TEXT = f"/{_ANYTHING}/"

_PATTERN_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def without(text: str) -> str:
    """A term of a terminal: whatever does not hold `text`."""
    # With text in place of bytes, llguidance searches all lengths to learn that a match is lost, and gives up.
    return f"~({_ANY_BYTES} {lark_string(text)} {_ANY_BYTES})"


def rule_terminal(rule: Json) -> str | None:
    """For one keyword of a string's schema. None if it cannot be enforced."""
    ((keyword, value),) = rule.items()
    regex: str | None
    if keyword.endswith("Length"):
        regex = f"(?s:.){{{value},}}" if keyword == "minLength" else f"(?s:.){{0,{value}}}"
    else:
        regex = _unanchored(value) if keyword == "pattern" else FORMATS.get(value)
    terminal = regex and f"/{regex_to_lark(regex, 'dw')}/"
    return terminal if terminal and not lark_error(f"start: {terminal}") else None


def _unanchored(pattern: str) -> str:
    """JSON Schema searches for a pattern, and a terminal must match whole."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for token in _PATTERN_TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(token)
    whole = []
    for tokens in alternatives:
        starts, ends = tokens[:1] == ["^"], tokens[-1:] == ["$"]
        body = "".join(tokens[starts : len(tokens) - ends])
        whole.append(f"{'' if starts else _ANYTHING}(?:{body}){'' if ends else _ANYTHING}")
    return "|".join(whole)
