"""The grammar of arguments in JSON, and in Gemma's notation."""

import json
from abc import abstractmethod

from petalgate.chat.grammar.lark import lark_string
from petalgate.chat.grammar.syntax import Rules, Syntax, spellings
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
from petalgate_common.chat_formats.spec import QuotedArguments
from petalgate_common.chat_formats.writing import write_key, write_value

_JSON_STRING = r'/"([^"\\\x00-\x1f\x7f]|\\["\\nt])*"/'


class _Bracketed(Syntax):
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


class JsonSyntax(_Bracketed):
    def __init__(self, rules: Rules, *, compact: bool = False) -> None:
        super().__init__(rules)
        self._compact = compact
        self._comma, self._colon = ('","', '":"') if compact else ('", "', '": "')

    def arguments(self, node: Node) -> str:
        return self._json({}, compact=self._compact) if node is ANY else super().arguments(node)

    def value(self, branch: Branch) -> str:
        # llguidance enforces more of a map than we do, but in a fixed order, which matters from two listed keys on.
        if (
            isinstance(branch, Object)
            and (branch.patterns or branch.counts)
            and (len(branch.properties) < 2 or self._rules.strict)
        ):
            return self._json(to_schema(Node([branch])), compact=self._compact)
        return super().value(branch)

    def _leaf(self, branch: Values | Scalar) -> str:
        return self._json(leaf_schema(branch), compact=self._compact)

    def _member(self, key: str, node: Node) -> str:
        return f"{lark_string(json.dumps(key, ensure_ascii=False))} {self._colon} {self.arguments(node)}"

    def _other_member(self, listed: list[str], node: Node) -> str:
        key = self._other_key(_JSON_STRING, [json.dumps(key, ensure_ascii=False) for key in listed])
        return f"{key} {self._colon} {self.arguments(node)}"


class QuotedSyntax(_Bracketed):
    _comma = '","'

    def __init__(self, rules: Rules, syntax: QuotedArguments) -> None:
        super().__init__(rules)
        self._syntax = syntax

    def _leaf(self, branch: Values | Scalar) -> str:
        if branch.type == "string":
            return f"{self._literals.exact(self._syntax.quote)} {self._raw(branch, self._syntax.quote)}"
        if isinstance(branch, Scalar):
            return self._json(leaf_schema(branch))
        texts = (
            spellings(branch)
            if branch.type == "null"
            else [write_value(self._syntax, v) for v in branch.values]
        )
        return " | ".join(map(self._literals.exact, texts))

    def _member(self, key: str, node: Node) -> str:
        return f'{self._literals.exact(write_key(self._syntax, key))} ":" {self.arguments(node)}'

    def _other_member(self, listed: list[str], node: Node) -> str:
        key = self._other_key(r"/[^\s:,{}\[\]<]+( [^\s:,{}\[\]<]+)*/", listed)
        return f'{key} ":" {self.arguments(node)}'
