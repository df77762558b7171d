"""A custom tool's Lark grammar as one regex, the only form that can constrain a string inside a call."""

import json
import re

from petalgate.pool.errors import InvalidRequestError

# A rule that comes back to itself, other than at its start or end, is written out this many levels deep at most.
_MAX_NESTING = 6
_MAX_CHARACTERS = 2**16
_MAX_STEPS = 10**5
_TOKEN = re.compile(
    r"""[ \t\r]+ | (?://|\#)[^\n]* | \n(?=(?:\s|(?://|\#)[^\n]*+)*+\|)
    | ( "(?:\\.|[^"\\\n])*+"i? | /(?:\\.|[^/\\\n])++/[imsux]* | %?[\w.-]*\w | -> | \.\. | \{[0-9, ]+\} | \n | . )""",
    re.VERBOSE,
)
_EXPONENT = "[eE][+-]?[0-9]+"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"[0-9]+{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?"
# What `%import common` offers.
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?(?:{_FLOAT})",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}
_NOTHING = r"[^\s\S]"

# Alternatives, each a list of terms. A term is a regex, a name in a tuple, or alternatives with their repetition.
_Options = list[list["str | tuple[str] | tuple[_Options, str]"]]


class _TooLargeError(Exception):
    pass


def lark_to_regex(grammar: str, param: str) -> str:
    """Whatever the regex matches, the grammar does."""
    try:
        converter = _Converter(grammar)
        for nesting in range(_MAX_NESTING, -1, -1):
            try:
                return converter.regex(nesting)
            except _TooLargeError:
                continue
        raise ValueError("it is too large")
    except (ValueError, IndexError, RecursionError) as error:
        raise InvalidRequestError(f"cannot compile the Lark grammar: {error}", param) from error


class _Converter:
    def __init__(self, grammar: str) -> None:
        self._tokens = ["\n", *reversed(list(filter(None, _TOKEN.findall(grammar))))]
        self._rules: dict[str, _Options] = {}
        self._ignored: _Options = []
        self._steps = self._nesting = 0
        self._gap = ""
        while self._tokens:
            if (first := self._tokens.pop()) != "\n":
                self._statement(first)

    def regex(self, nesting: int) -> str:
        self._steps, self._nesting, self._gap = 0, nesting, ""
        if self._ignored:
            self._gap = f"(?:{self._options(self._ignored, ('IGNORED',))})*"
        return self._name("start", ()) + self._gap

    def _statement(self, first: str) -> None:
        if first == "%ignore":
            self._ignored += self._read_options()
        elif first == "%import":
            words = list(iter(self._tokens.pop, "\n"))
            module, _, name = words[0].partition(".")
            for each in [name] if name else [word for word in words[1:] if word not in "(,)"]:
                if module != "common" or each not in _COMMON:
                    raise ValueError(f"{module}.{each} cannot be imported")
                self._rules[words[-1] if "->" in words else each] = [[f"(?:{_COMMON[each]})"]]
        else:
            name = self._tokens.pop() if first in "?!" else first
            if self._tokens.pop() != ":":
                raise ValueError(f"expected a colon after {name!r:.50}")
            # Without its priority.
            self._rules[name.partition(".")[0]] = self._read_options()

    def _read_options(self, closing: str = "\n") -> _Options:
        options: _Options = [[]]
        while (token := self._tokens.pop()) != closing:
            terms = options[-1]
            if token == "|":
                options.append([])
            elif token == "->":
                self._tokens.pop()
            elif token in ("(", "["):
                terms.append((self._read_options(")" if token == "(" else "]"), "?" * (token == "[")))
            elif token in ("?", "*", "+") or token.startswith("{"):
                terms.append(([[terms.pop()]], token.replace(" ", "").replace("{,", "{0,")))
            elif token == "~":
                counts = ",".join(str(int(count)) for count in self._tokens.pop().split(".."))
                terms.append(([[terms.pop()]], f"{{{counts}}}"))
            elif token == "..":
                terms.append(f"[{terms.pop()}-{_terminal(self._tokens.pop())}]")
            elif len(token) > 1 and token[0] in '"/':
                terms.append(_terminal(token))
            elif token[0].isalpha() or token[0] == "_":
                terms.append((token,))
            else:
                raise ValueError(f"unexpected {token!r:.50}")
        return options

    def _name(self, name: str, path: tuple[str, ...]) -> str:
        if name not in self._rules:
            raise ValueError(f"{name!r:.50} is not defined")
        if path.count(name) > self._nesting:
            return _NOTHING
        path, itself = (*path, name), [(name,)]
        # A rule that begins or ends with itself is a repetition.
        after = [terms[1:] for terms in self._rules[name] if terms[:1] == itself]
        rest = [terms for terms in self._rules[name] if terms[:1] != itself]
        before = [terms[:-1] for terms in rest if terms[-1:] == itself]
        core = self._options([terms for terms in rest if terms[-1:] != itself], path)
        repeated = [f"(?:{self._options(each, path)})*" if each else "" for each in (before, after)]
        return f"{repeated[0]}(?:{core}){repeated[1]}"

    def _options(self, options: _Options, path: tuple[str, ...]) -> str:
        # Nothing is ignored inside a terminal, whose name is in capitals.
        gap = "" if path[-1].isupper() else self._gap
        written = []
        for terms in options:
            parts = []
            for term in terms:
                self._steps += 1
                if isinstance(term, str):
                    parts.append(gap + term)
                elif len(term) == 1:
                    parts.append(gap * term[0].isupper() + self._name(term[0], path))
                else:
                    parts.append(f"(?:{self._options(term[0], path)}){term[1]}")
                if self._steps > _MAX_STEPS or len(parts[-1]) > _MAX_CHARACTERS:
                    raise _TooLargeError
            written.append("".join(parts))
        return "|".join(written) if written else _NOTHING


def _terminal(token: str) -> str:
    body, _, flags = token[1:].rpartition(token[0])
    if token[0] == "/":
        return f"(?{flags.replace('u', '')}:{body})"
    text = json.loads(
        '"' + re.sub(r"\\(?:x(..)|.)", lambda m: rf"\u00{m[1]}" if m[1] else m[0], body) + '"', strict=False
    )
    escaped = "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)
    return f"(?i:{escaped})" if flags else escaped
