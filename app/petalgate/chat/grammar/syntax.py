"""What the grammars of all argument syntaxes share. An object's keys may come in any order."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable

from petalgate.chat.grammar.json_output import styled
from petalgate.chat.grammar.lark import Literals, lark_string
from petalgate.chat.grammar.raw_strings import ANY_TEXT, rule_terminal, without
from petalgate.chat.schema.nodes import ANY, Array, Branch, Node, Object, Scalar, Values
from petalgate.json_values import Json

# llguidance's parametric rules remember 64 bits. An optional key past them can be written twice.
_TRACKED_KEYS = 64


class Rules:
    """The rules of one tool. Those that tools can share are named by their text, and the others by `prefix`."""

    def __init__(self, prefix: str, literals: Literals, *, strict: bool) -> None:
        self.bodies: dict[str, str] = {}
        self.unenforced: list[str] = []
        self.literals = literals
        self.strict = strict
        self._prefix = prefix
        self._names: dict[object, str] = {}

    def shared(self, body: str, *, terminal: bool = False) -> str:
        name = "s_" + hashlib.sha256(body.encode()).hexdigest()[:20]
        name = name.upper() if terminal else name
        self.bodies[name] = body
        return name

    def own(self, key: object, body: Callable[[str], str]) -> str:
        """`body` gets the rule's name, and may come back to `key`."""
        if key not in self._names:
            name = self._names[key] = f"{self._prefix}_{len(self._names)}"
            self.bodies[name] = body(name)
        return self._names[key]


class Syntax(ABC):
    """How objects and arrays are put together, which all syntaxes share."""

    # Lark for what stands between two members or elements.
    _comma = ""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._literals = rules.literals

    @abstractmethod
    def arguments(self, node: Node) -> str: ...

    @abstractmethod
    def _member(self, key: str, node: Node) -> str: ...

    @abstractmethod
    def _other_member(self, listed: list[str], node: Node) -> str: ...

    def _members(self, branch: Object) -> str:
        return self._rules.own((self, id(branch)), lambda name: self._any_order(branch, name))

    def _any_order(self, branch: Object, name: str) -> str:
        """Each key sets a bit, the required ones first."""
        self._rules.unenforced += [*branch.counts, *(["patternProperties"] if branch.patterns else [])]
        self._rules.unenforced += ["required"] if len(branch.required) > _TRACKED_KEYS else []
        keys = [
            *branch.required,
            *(k for k, n in branch.properties.items() if n.branches and k not in branch.required),
        ]
        untracked = [self._member(key, branch.properties[key]) for key in keys[_TRACKED_KEYS:]]
        if others := ANY if branch.patterns else branch.additional:
            untracked.append(self._other_member(list(branch.properties), others))
        if not keys:
            return f"({untracked[0]} ({self._comma} {untracked[0]})*)?" if untracked else '""'
        tracked, needed = keys[:_TRACKED_KEYS], min(len(branch.required), _TRACKED_KEYS)
        names = [
            self._rules.shared(member)
            for member in (*(self._member(key, branch.properties[key]) for key in tracked), *untracked)
        ]
        steps = [f"{names[i]} {name}_rest::set_bit({i}) %if bit_clear({i})" for i in range(len(tracked))]
        steps += [f"{each} {name}_rest::_" for each in names[len(tracked) :]]
        may_end = f" %if is_ones([0:{needed}])" if needed else ""
        may_go_on = "" if untracked else f" %if not(is_ones([0:{len(tracked)}]))"
        self._rules.bodies[f"{name}_next::_"] = " | ".join(steps)
        self._rules.bodies[f"{name}_rest::_"] = f'""{may_end} | {self._comma} {name}_next::_{may_go_on}'
        return f"{name}_next::0x0" + ("" if needed else ' | ""')

    def _elements(self, branch: Array, element: Callable[[Node], str]) -> str:
        first = list(branch.prefix) or ([branch.items] if branch.items else [])
        text, least = "", max(branch.min_items - len(first), 0)
        most = "" if branch.max_items is None else branch.max_items - len(first)
        if branch.items and most != 0:
            text = f"({self._comma} {element(branch.items)}){{{least},{most}}}"
        for index in reversed(range(len(first))):
            text = f"{self._comma if index else ''} {element(first[index])} {text}"
            text = text if index < branch.min_items else f"({text})?"
        return text

    def _json(self, schema: Json, *, compact: bool = False) -> str:
        return self._rules.shared(f"%json {styled(schema, compact=compact)}")

    def _raw(self, branch: Branch, end: str, *, pad: str = "", excluded: str = "") -> str:
        """An unescaped string, with the text that ends it. It does not begin with the regex `excluded`."""
        before, *rest = self._literals.split(end)
        if isinstance(branch, Values):
            body, before = " | ".join(map(lark_string, branch.values)), pad + before
        else:
            assert isinstance(branch, Scalar)
            terminals = [rule_terminal(rule) for rule in branch.rules]
            self._rules.unenforced += [
                next(iter(r)) for r, t in zip(branch.rules, terminals, strict=True) if not t
            ]
            # A string that spelt its end would be cut there by the parser.
            parts = [
                ANY_TEXT,
                *filter(None, terminals),
                without(rest[0] if rest else before),
            ]
            parts += [rf"~/\s*({excluded})(?s:.*)/"] if excluded else []
            body, before = " & ".join(parts), pad + before if branch.rules else before
        terminal = self._rules.shared(f"({body}) {lark_string(before) if before else ''}", terminal=True)
        return f"{terminal} {self._literals.exact(''.join(rest))}"

    def _other_key(self, spelling: str, listed: list[str]) -> str:
        excluded = f" & ~({' | '.join(map(lark_string, listed))})" if listed else ""
        return self._rules.shared(spelling + excluded, terminal=True)


def spellings(branch: Values) -> list[str]:
    """Of booleans or null. Templates write a value with Python's `str`, and their models have learnt that."""
    return [text for value in branch.values for text in (json.dumps(value), str(value))]
