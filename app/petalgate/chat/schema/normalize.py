"""From a JSON Schema to its `Node`, and the keywords that the node leaves unenforced."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from petalgate.chat.grammar.checks import satisfiable
from petalgate.chat.schema import conjunction as of
from petalgate.chat.schema.conjunction import Conjunction, Expander, TooComplexError
from petalgate.chat.schema.negation import Negator, kinds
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
from petalgate.chat.schema.string_formats import FORMATS, INEXACT_FORMATS
from petalgate.json_values import Json

_NEGATIONS = "oneOf, not or if"


@dataclass(frozen=True)
class Normalized:
    node: Node
    # With none, every value of the node satisfies the schema.
    unenforced: tuple[str, ...] = ()
    # Why the schema is no valid one, if it is not.
    fault: str = ""


def normalize(schema: Json, *, strict: bool = False) -> Normalized:
    # Negation is what takes time, so a schema that runs out of it is tried again without.
    for negates in (True, False):
        with contextlib.suppress(TooComplexError, RecursionError):
            return _Normalizer(Expander(schema, strict=strict), negates=negates).run(schema)
    return Normalized(ANY, ("a schema of this size",))


class _Normalizer:
    def __init__(self, expander: Expander, *, negates: bool) -> None:
        self._negates = negates
        self._expander = expander
        self._negator = Negator(self._expander)
        self._nodes: dict[tuple[Conjunction, ...], Node] = {}
        self._unfinished: set[Node] = set()
        self._unenforced: dict[str, None] = {}

    def run(self, root: Json) -> Normalized:
        node, fault = self._node([root]), ""
        if self._expander.dangling:
            fault = f"$ref {self._expander.dangling[0]!r:.200} leads nowhere"
        elif "type" in self._unenforced:
            fault = "a type is none of JSON Schema's"
        elif not node.branches:
            fault = "no value satisfies it"
        return Normalized(node, tuple(self._unenforced), fault)

    def _node(self, schemas: Sequence[Any]) -> Node:
        alternatives = tuple(self._expander.alternatives(schemas))
        if () in alternatives:
            return ANY
        if alternatives not in self._nodes:
            node = self._nodes[alternatives] = Node()
            self._unfinished.add(node)
            self._add_branches(node, alternatives)
            if not node.branches and any(each.one_of for conjunction in alternatives for each in conjunction):
                # Every value fits several branches of a `oneOf`. Its author meant `anyOf`.
                self._add_branches(
                    node, [tuple(each for each in one if not each.one_of) for one in alternatives]
                )
                self._skip(*[_NEGATIONS] * bool(node.branches))
            self._unfinished.remove(node)
        return self._nodes[alternatives]

    def _add_branches(self, node: Node, alternatives: Sequence[Conjunction]) -> None:
        """The values of one type become one branch, since an enum with titles has thousands of alternatives."""
        listed: dict[str, Values] = {}
        for branch in (branch for conjunction in alternatives for branch in self._branches(conjunction)):
            if isinstance(branch, Values) and branch.type in listed:
                listed[branch.type].values.extend(branch.values)
            elif isinstance(branch, Values):
                node.branches.append(listed.setdefault(branch.type, branch))
            elif branch not in node.branches:
                node.branches.append(branch)

    def _branches(self, conjunction: Conjunction) -> Iterator[Branch]:
        for kind in kinds(conjunction):
            narrowed, exact = [conjunction], not any(each.negated for each in conjunction)
            if self._negates and not exact:
                narrowed, exact = self._negator.narrow(conjunction, kind)
            for branch in filter(None, [self._branch(each, kind) for each in narrowed]):
                self._skip(*of.skipped(conjunction), *(() if exact else (_NEGATIONS,)))
                yield branch

    def _branch(self, conjunction: Conjunction, kind: str) -> Branch | None:
        self._expander.check_time()
        if (listed := of.values(conjunction, kind)) is not None:
            return self._values(conjunction, kind, listed) if listed else None
        if kind == "array":
            return self._array(conjunction)
        return self._object(conjunction) if kind == "object" else self._scalar(conjunction, kind)

    def _values(self, conjunction: Conjunction, kind: str, listed: list[Any]) -> Values | None:
        rules = [{k: v} for each in conjunction for k, v in each.rules_for(kind).items() if k != "format"]
        kept = []
        for value in listed:
            self._expander.check_time()
            if (fits := satisfiable({"const": value, "allOf": rules}) if rules else True) is None:
                self._skip("enum beside other keywords")
            if fits is not False:
                kept.append(value)
        return Values(kind, kept) if kept else None

    def _scalar(self, conjunction: Conjunction, kind: str) -> Scalar | None:
        scalar = Scalar(kind)
        for key, value in (rule for each in conjunction for rule in each.rules_for(kind).items()):
            rule = (
                {"pattern": f"^{FORMATS[value]}$"}
                if key == "format" and value in INEXACT_FORMATS
                else {key: value}
            )
            stricter = Scalar(kind, (*scalar.rules, rule))
            if (possible := satisfiable(leaf_schema(stricter))) is False:
                return None
            if possible:
                scalar = stricter
            else:
                self._skip(key)
        return scalar

    def _array(self, conjunction: Conjunction) -> Array | None:
        least = max(of.rules(conjunction, "minItems"), default=0)
        most = min(of.rules(conjunction, "maxItems"), default=None)
        length = max(map(len, of.rules(conjunction, "prefixItems")), default=0)
        nodes = []
        for index in range(length + 1):
            if most is not None and index >= most:
                break
            schemas = [
                (e.rules.get("prefixItems", [])[index:] or [e.rules.get("items")])[0] for e in conjunction
            ]
            if not self._possible(node := self._node(schemas)):
                most = index
                break
            nodes.append(node)
        if most is not None and least > most:
            return None
        self._skip_given(
            conjunction, "contains", "unevaluatedItems", *(() if most in (0, 1) else ("uniqueItems",))
        )
        return Array(nodes[length] if len(nodes) > length else None, tuple(nodes[:length]), least, most)

    def _object(self, conjunction: Conjunction) -> Object | None:
        names = (
            self._node([{"type": "string"}, *given])
            if (given := of.rules(conjunction, "propertyNames"))
            else ANY
        )
        properties = {
            key: self._property(of.property_schemas(conjunction, key))
            if self._is_name(key, names)
            else Node()
            for key in of.keys(conjunction)
        }
        required = tuple(of.required(conjunction))
        if not all(self._possible(properties[key]) for key in required):
            return None
        result = Object(None, properties, required)
        closed = of.is_closed(conjunction)
        if not closed:
            result = self._with_other_keys(result, conjunction, names)
        listed = {key for each in of.rules(conjunction, "properties") for key in each}
        if not closed or not listed.issuperset(required):
            self._skip_given(conjunction, "unevaluatedProperties")
        return self._with_counts(result, conjunction)

    def _property(self, schemas: Sequence[Any]) -> Node:
        """A schema that contradicts itself, as an integer with an enum of strings, must not forbid its argument."""
        if self._possible(node := self._node(schemas)) or self._expander.strict:
            return node
        meant = [
            each
            for each in schemas
            if not isinstance(each, dict) or "not" in each or self._possible(self._node([each]))
        ]
        self._skip(*["a property that no value satisfies"] * (len(meant) < len(schemas)))
        return self._node(meant)

    def _is_name(self, key: str, names: Node) -> bool:
        return names is ANY or satisfiable({"const": key, **to_schema(names)}) is not False

    def _with_other_keys(self, closed: Object, conjunction: Conjunction, names: Node) -> Object:
        patterned = [each for each in conjunction if each.rules.get("patternProperties")]
        others = of.rules(
            tuple(each for each in conjunction if each not in patterned), "additionalProperties"
        )
        additional = self._node(of.rules(conjunction, "additionalProperties"))
        result = replace(closed, additional=additional if self._possible(additional) else None)
        if patterned:
            given = patterned[0].rules["patternProperties"]
            # llguidance takes only patterns that no key matches two of.
            if len(patterned) > 1 or not satisfiable({"patternProperties": dict.fromkeys(given, True)}):
                self._skip("patternProperties")
                return replace(closed, additional=ANY)
            result = replace(
                result, patterns={key: self._node([each, *others]) for key, each in given.items()}
            )
        if names is ANY or names.branches == [Scalar("string")]:
            return result
        match names.branches, result.patterns:
            case [Values(values=keys)], _:
                more = {key: self._node(of.property_schemas(conjunction, key)) for key in keys}
                return replace(closed, properties=closed.properties | more)
            case [Scalar(rules=[{"pattern": pattern}])], patterns if not patterns:
                return replace(closed, patterns={pattern: additional})
        self._skip("propertyNames")
        return result

    def _with_counts(self, result: Object, conjunction: Conjunction) -> Object | None:
        least = max(of.rules(conjunction, "minProperties"), default=0)
        most = min(of.rules(conjunction, "maxProperties"), default=None)
        counts = {"minProperties": least} if least > len(result.required) else {}
        is_open = bool(result.additional or result.patterns)
        if most is not None and (is_open or most < len(result.properties)):
            counts["maxProperties"] = most
        if not counts:
            return result
        listed = {key: self._possible(node) for key, node in result.properties.items()}
        outline = {"type": "object", "properties": listed, "required": result.required, **counts}
        # Nothing keeps a model from writing one unlisted key twice.
        if (possible := satisfiable({**outline, "additionalProperties": is_open})) is None or (
            is_open and least > len(result.required) + 1
        ):
            self._skip(*counts)
        return None if possible is False else replace(result, counts=counts if possible else {})

    def _possible(self, node: Node) -> bool:
        return bool(node.branches) or node in self._unfinished

    def _skip(self, *keywords: str) -> None:
        self._unenforced |= dict.fromkeys(keywords)

    def _skip_given(self, conjunction: Conjunction, *keywords: str) -> None:
        self._skip(*(keyword for keyword in keywords if of.rules(conjunction, keyword)))
