"""A normalised schema: a union of branches of one type each, with no reference, conjunction or negation left."""

from dataclasses import dataclass, field
from typing import Any

from petalgate.json_values import Json
from petalgate_common.chat_formats.writing import json_type


@dataclass(frozen=True)
class Values:
    """An enum, a boolean or null."""

    type: str
    values: list[Any]


@dataclass(frozen=True)
class Scalar:
    """A string, an integer or a number. Each rule is a schema of one keyword, which llguidance takes."""

    type: str
    rules: tuple[Json, ...] = ()


@dataclass(frozen=True)
class Array:
    # None: nothing may follow the prefix.
    items: "Node | None"
    prefix: tuple["Node", ...] = ()
    min_items: int = 0
    max_items: int | None = None
    type: str = "array"


@dataclass(frozen=True)
class Object:
    # For keys that are not listed and match no pattern. None: there may be none.
    additional: "Node | None"
    # A key whose node has no branch is forbidden.
    properties: dict[str, "Node"] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    patterns: dict[str, "Node"] = field(default_factory=dict)
    # minProperties and maxProperties.
    counts: dict[str, int] = field(default_factory=dict)
    type: str = "object"


Branch = Values | Scalar | Array | Object


@dataclass(eq=False)
class Node:
    """Nodes form cycles where the schema refers to itself."""

    branches: list[Branch] = field(default_factory=list)

    @property
    def types(self) -> set[str]:
        return {"number" if branch.type == "integer" else branch.type for branch in self.branches}

    def admits(self, value: Any) -> bool:
        """Goes by the type alone, unless the values of that type are listed."""
        kind = json_type(value)
        kinds = (kind, "integer") if kind == "number" and not value % 1 else (kind,)
        return any(
            b.type in kinds and (not isinstance(b, Values) or value in b.values) for b in self.branches
        )

    def child(self, key: str | int) -> "Node":
        """What any branch allows for a key of an object, or an index of an array."""
        found: list[Node | None] = []
        for branch in self.branches:
            if isinstance(branch, Object) and isinstance(key, str):
                unlisted = [*branch.patterns.values(), branch.additional]
                found += [branch.properties[key]] if key in branch.properties else unlisted
            elif isinstance(branch, Array) and isinstance(key, int):
                found.append(branch.prefix[key] if key < len(branch.prefix) else branch.items)
        branches = [branch for node in found if node for branch in node.branches]
        return Node(branches) if branches else ANY


ANY = Node([Values("null", [None]), Values("boolean", [True, False]), Scalar("number"), Scalar("string")])
ANY_OBJECT = Node([Object(ANY)])
ANY.branches += [Array(ANY), *ANY_OBJECT.branches]


def leaf_schema(branch: Values | Scalar) -> Json:
    if isinstance(branch, Values):
        return {"enum": branch.values}
    return {"type": branch.type, **({"allOf": list(branch.rules)} if branch.rules else {})}


def to_schema(root: Node) -> Json:
    """The same as a JSON Schema, which llguidance can enforce whole."""
    names: dict[Node, str] = {}
    pending: list[Node] = []

    def refer(node: Node | None) -> Json | bool:
        if node is ANY or node is None or not node.branches:
            return node is ANY
        if node not in names:
            names[node] = f"n{len(names)}"
            pending.append(node)
        return {"$ref": f"#/$defs/{names[node]}"}

    def write(branch: Branch) -> Json:
        if isinstance(branch, Values | Scalar):
            return leaf_schema(branch)
        if isinstance(branch, Array):
            most = {} if branch.max_items is None else {"maxItems": branch.max_items}
            items = {"prefixItems": list(map(refer, branch.prefix)), "items": refer(branch.items)}
            return {"type": "array", **items, "minItems": branch.min_items, **most}
        return {
            "type": "object",
            "properties": {key: refer(node) for key, node in branch.properties.items()},
            "required": list(branch.required),
            "patternProperties": {pattern: refer(node) for pattern, node in branch.patterns.items()},
            "additionalProperties": refer(branch.additional),
            **branch.counts,
        }

    top, definitions = refer(root), {}
    while pending:
        node = pending.pop()
        written = list(map(write, node.branches))
        definitions[names[node]] = written[0] if len(written) == 1 else {"anyOf": written}
    return {"allOf": [top], "$defs": definitions}
