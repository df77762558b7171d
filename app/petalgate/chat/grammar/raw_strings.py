"""Terminals for a string that a format writes without quotes or escapes."""

import re

from llguidance import regex_to_lark

from petalgate.chat.grammar.checks import lark_error
from petalgate.json_values import Json

ANY_TEXT = "/(?s:.*)/"

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][48]|[2468]0|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"([0-9]{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_MINUTE})"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_URI_CHARACTER = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})"
# llguidance has its own only for JSON strings.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "hostname": _HOST,
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_CHARACTER}*(#{_URI_CHARACTER}*)?",
}
_PATTERN_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def rule_terminal(rule: Json) -> str | None:
    """For one keyword of a string's schema. None if it cannot be enforced."""
    ((keyword, value),) = rule.items()
    regex: str | None
    if keyword.endswith("Length"):
        regex = f"(?s:.){{{value},}}" if keyword == "minLength" else f"(?s:.){{0,{value}}}"
    else:
        regex = _unanchored(value) if keyword == "pattern" else _FORMATS.get(value)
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
        before = tokens.pop(0)[:0] if tokens[:1] == ["^"] else "(?s:.*)"
        after = tokens.pop()[:0] if tokens[-1:] == ["$"] else "(?s:.*)"
        whole.append(f"{before}(?:{''.join(tokens)}){after}")
    return "|".join(whole)
