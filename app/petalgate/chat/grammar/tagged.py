"""The grammar of arguments that each stand in tags."""

from petalgate.chat.grammar.bracketed import JsonSyntax
from petalgate.chat.grammar.syntax import Rules, Syntax, spellings
from petalgate.chat.schema.nodes import ANY, Array, Branch, Node, Object, Scalar, Values
from petalgate_common.chat_formats.spec import TaggedArguments
from petalgate_common.chat_formats.writing import fill, write_value

_OTHER_KEY = r'/[^\s"<>\/\]][^\n"<>\]]{0,59}/'
# How JSON of each type begins.
_STARTS = {"number": "-?[0-9]", "integer": "-?[0-9]", "array": r'\[[\s"\[\]{0-9tfn-]', "object": r'\{[\s"}]'}


class TaggedSyntax(Syntax):
    def __init__(self, rules: Rules, tags: TaggedArguments) -> None:
        super().__init__(rules)
        self._tags = tags
        self._values = JsonSyntax(rules)

    def arguments(self, node: Node) -> str:
        self._check_types(node)
        return self._rules.own((self, node), lambda _: " | ".join(map(self._contents, node.branches)))

    def _check_types(self, node: Node) -> None:
        """The parser reads a value by all of an object's shapes at once, so they must agree on what is a string."""
        shapes = [branch for branch in node.branches if isinstance(branch, Object)]
        for key in (
            {key for shape in shapes for key in shape.properties}
            if shapes[1:] and not self._tags.types
            else ()
        ):
            kinds = {frozenset(shape.properties[key].types) for shape in shapes if key in shape.properties}
            kinds -= {frozenset()}
            if len(kinds) > 1 and any("string" in each for each in kinds):
                self._rules.unenforced.append("oneOf or anyOf")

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
        return self._rules.own((self, key, node), lambda _: self._element(self._literals.exact(key), node))

    def _other_member(self, listed: list[str], node: Node) -> str:
        key = self._other_key(_OTHER_KEY, listed)
        return self._rules.own((self, tuple(listed), node), lambda _: self._element(key, node))

    def _element(self, key: str, node: Node) -> str:
        """The key is a term of its own, or the greedy lexer would take no other key that begins as a listed one."""
        tags, pad, loose = self._tags, "\n" * self._tags.padded, self._literals.loose
        before, _, after = tags.start.partition("$key")
        # Only the nested form repeats the key at the end.
        end, repeats, rest = tags.end.partition("$key")
        if tags.item_key:
            self._check_types(node)
        branches, excluded = self._beside_strings(node)
        options = []
        for branch in branches:
            if branch.type == "string":
                value = self._raw(branch, end, pad=pad, excluded=excluded)
            elif branch.type in ("null", "boolean") and isinstance(branch, Values):
                value = self._raw(Values("string", spellings(branch)), end, pad=pad)
            else:
                value = f"({self._structure(branch)}) {self._literals.exact(pad + end)}"
            stated = fill(after, type=tags.types.get(branch.type, tags.types.get("number")))
            options.append(f"{loose(stated)} {self._literals.exact(pad)} {value}")
        closing = f"{key} {loose(rest)}" if repeats else ""
        return f"{loose(before)} {key} ({' | '.join(options)}) {closing} {loose(tags.after)}"

    def _beside_strings(self, node: Node) -> tuple[list[Branch], str]:
        """The branches to write, and how a string may not begin, where nothing states a value's type.

        The lexer stays with a string for as long as the text may be one, and the parser prefers any other type.
        """
        others = [b for b in node.branches if b.type not in ("string", "null", "boolean")]
        if self._tags.item_key:
            others = [branch for branch in others if branch.type not in ("array", "object")]
        if (
            self._tags.types
            or not others
            or not any(isinstance(b, Scalar) and b.type == "string" for b in node.branches)
        ):
            return node.branches, ""
        if not self._rules.strict or node is ANY:
            return [Scalar("string") if branch.type == "string" else branch for branch in node.branches], ""
        free = Scalar("string") in node.branches
        risky = {b.type for b in others if not (free and isinstance(b, Scalar) and not b.rules)}
        return node.branches, "|".join(sorted({_STARTS[kind] for kind in risky}))

    def _structure(self, branch: Branch) -> str:
        nested = self._tags.item_key and branch.type in ("object", "array")
        return self._contents(branch) if nested else self._values.value(branch)
