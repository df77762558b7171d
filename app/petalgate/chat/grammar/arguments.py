"""The grammar of one tool's arguments, in its format's syntax. An object's keys may come in any order."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable

from petalgate.chat.grammar.json_output import styled
from petalgate.chat.grammar.lark import Literals, lark_string
from petalgate.chat.grammar.raw_strings import ANY_TEXT, rule_terminal, without
from petalgate.chat.schema.nodes import (
    ANY,
    Array,
    Branch,
    Node,
    Object,
    Scalar,
    Values,
    leaf_schema,
    to_schema,
)
from petalgate.json_values import Json
from petalgate_common.chat_formats.spec import JsonArguments, QuotedArguments, TaggedArguments
from petalgate_common.chat_formats.writing import fill, write_key, write_value

# llguidance's parametric rules remember 64 bits. An optional key past them can be written twice.
_TRACKED_KEYS = 64
_JSON_STRING = r'/"([^"\\\x00-\x1f\x7f]|\\["\\nt])*"/'
# Templates write a value with Python's `str`, and their models have learnt that.
_PYTHON_SPELLINGS = {"true": '"True"', "false": '"False"', "null": '"None"'}
_FIRST_CHARACTERS = {"number": r"\-0-9", "array": r"\[", "object": r"\{"}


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


class _Syntax(ABC):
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

    def _raw(self, branch: Branch, end: str, *, pad: str = "", not_first: str = "") -> str:
        """An unescaped string, with the text that ends it."""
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
            parts += [rf"~/\s*[{not_first}](?s:.*)/"] if not_first else []
            body, before = " & ".join(parts), pad + before if branch.rules else before
        terminal = self._rules.shared(f"({body}) {lark_string(before) if before else ''}", terminal=True)
        return f"{terminal} {self._literals.exact(''.join(rest))}"

    def _other_key(self, spelling: str, listed: list[str]) -> str:
        excluded = f" & ~({' | '.join(map(lark_string, listed))})" if listed else ""
        return self._rules.shared(spelling + excluded, terminal=True)


class _Bracketed(_Syntax):
    """A syntax with JSON's brackets."""

    def arguments(self, node: Node) -> str:
        return self._rules.own((self, node), lambda _: " | ".join(map(self.value, node.branches)))

    def value(self, branch: Branch) -> str:
        if isinstance(branch, Object):
            return f'"{{" {self._members(branch)} "}}"'
        if isinstance(branch, Array):
            return f'"[" {self._elements(branch, self.arguments)} "]"'
        return self._leaf(branch)

    @abstractmethod
    def _leaf(self, branch: Values | Scalar) -> str: ...


class _Json(_Bracketed):
    def __init__(self, rules: Rules, *, compact: bool = False) -> None:
        super().__init__(rules)
        self._compact = compact
        self._comma, self._colon = ('","', '":"') if compact else ('", "', '": "')

    def arguments(self, node: Node) -> str:
        return self._json({}, compact=self._compact) if node is ANY else super().arguments(node)

    def value(self, branch: Branch) -> str:
        # With no two listed keys there is no order to fix, and llguidance enforces more of a map than we do.
        if isinstance(branch, Object) and len(branch.properties) < 2 and (branch.patterns or branch.counts):
            return self._json(to_schema(Node([branch])), compact=self._compact)
        return super().value(branch)

    def _leaf(self, branch: Values | Scalar) -> str:
        return self._json(leaf_schema(branch), compact=self._compact)

    def _member(self, key: str, node: Node) -> str:
        return f"{lark_string(json.dumps(key, ensure_ascii=False))} {self._colon} {self.arguments(node)}"

    def _other_member(self, listed: list[str], node: Node) -> str:
        key = self._other_key(_JSON_STRING, [json.dumps(key, ensure_ascii=False) for key in listed])
        return f"{key} {self._colon} {self.arguments(node)}"


class _Quoted(_Bracketed):
    _comma = '","'

    def __init__(self, rules: Rules, syntax: QuotedArguments) -> None:
        super().__init__(rules)
        self._syntax = syntax

    def _leaf(self, branch: Values | Scalar) -> str:
        if branch.type == "string":
            return f"{self._literals.exact(self._syntax.quote)} {self._raw(branch, self._syntax.quote)}"
        if isinstance(branch, Scalar):
            return self._json(leaf_schema(branch))
        texts = [self._literals.exact(write_value(self._syntax, value)) for value in branch.values]
        return " | ".join(texts + [_PYTHON_SPELLINGS["null"]] * (branch.type == "null"))

    def _member(self, key: str, node: Node) -> str:
        return f'{self._literals.exact(write_key(self._syntax, key))} ":" {self.arguments(node)}'

    def _other_member(self, listed: list[str], node: Node) -> str:
        key = self._other_key(r"/[^\s:,{}\[\]<]+/", listed)
        return f'{key} ":" {self.arguments(node)}'


class _Tagged(_Syntax):
    def __init__(self, rules: Rules, tags: TaggedArguments) -> None:
        super().__init__(rules)
        self._tags = tags
        self._values = _Json(rules)

    def arguments(self, node: Node) -> str:
        def body(_: str) -> str:
            return " | ".join(map(self._contents, node.branches))

        return self._rules.own((self, node), body)

    def _contents(self, branch: Branch) -> str:
        """An object's or an array's elements."""
        if isinstance(branch, Object):
            return self._members(branch)
        if isinstance(branch, Array):
            return self._elements(branch, lambda item: self._member(self._tags.item_key, item)) or '""'
        assert isinstance(branch, Values)
        return " | ".join(
            self._literals.exact(write_value(self._tags, value)) or '""' for value in branch.values
        )

    def _member(self, key: str, node: Node) -> str:
        return self._rules.own(
            (self, key, node),
            lambda _: self._element(node, lambda text: self._literals.loose(fill(text, key=key))),
        )

    def _other_member(self, listed: list[str], node: Node) -> str:
        def with_key(text: str) -> str:
            before, found, after = text.partition("$key")
            key = self._other_key(r'/[^\s"<>\/\]]{1,60}/', listed) if found else ""
            return f"{self._literals.loose(before)} {key} {self._literals.loose(after)}"

        return self._rules.own((self, tuple(listed), node), lambda _: self._element(node, with_key))

    def _element(self, node: Node, with_key: Callable[[str], str]) -> str:
        tags, pad = self._tags, "\n" * self._tags.padded
        # Without a stated type, the parser takes a string that reads as another allowed value for that value.
        ambiguous = (
            node.types if self._rules.strict and not (tags.types or tags.item_key or node is ANY) else ()
        )
        not_first = "".join(text for kind, text in _FIRST_CHARACTERS.items() if kind in ambiguous)
        # Up to the key, which only the nested form repeats at the end.
        end, found, rest = tags.end.partition("$key")
        options = []
        for branch in node.branches:
            start = with_key(fill(tags.start, type=tags.types.get(branch.type, tags.types.get("number"))))
            if branch.type == "string":
                value = self._raw(branch, end, pad=pad, not_first=not_first)
            else:
                value = f"({self._not_a_string(branch)}) {self._literals.exact(pad + end)}"
            options.append(f"{start} {self._literals.exact(pad)} {value}")
        return f"({' | '.join(options)}) {with_key(found + rest)} {self._literals.loose(tags.after)}"

    def _not_a_string(self, branch: Branch) -> str:
        if self._tags.item_key and branch.type in ("object", "array"):
            return self._contents(branch)
        spelt = [json.dumps(value) for value in branch.values] if isinstance(branch, Values) else []
        python = [_PYTHON_SPELLINGS[text] for text in spelt if text in _PYTHON_SPELLINGS]
        return " | ".join([self._values.value(branch), *python])


def arguments_rule(
    rules: Rules, syntax: JsonArguments | QuotedArguments | TaggedArguments, node: Node
) -> str:
    """Adds the rules for the arguments that `node` allows, and returns the name of the first."""
    if isinstance(syntax, JsonArguments):
        return _Json(rules, compact=syntax.compact).arguments(node)
    return (
        _Quoted(rules, syntax) if isinstance(syntax, QuotedArguments) else _Tagged(rules, syntax)
    ).arguments(node)
