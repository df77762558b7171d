"""Enforces `not`, and with it `oneOf` and `if`: by showing that it cannot match, or by ruling a match out."""

from typing import Any

from petalgate.chat.grammar.checks import satisfiable
from petalgate.chat.schema import conjunction as of
from petalgate.chat.schema.conjunction import MAX_ALTERNATIVES, Conjunction, Expander
from petalgate.chat.schema.keywords import TYPES, Keywords

# How far into required properties a difference is looked for.
_MAX_DEPTH = 3
_SCALARS = ("integer", "number", "string")


def kinds(conjunction: Conjunction) -> list[str]:
    """The types that it allows, with "integer" only where "number" is not."""
    types = of.types(conjunction)
    return [kind for kind in TYPES if kind in types and not (kind == "integer" and "number" in types)]


class Negator:
    def __init__(self, expander: Expander) -> None:
        self._expander = expander
        # By the ids of what they negate, so that a recursive schema meets the same objects again.
        self._negations: dict[tuple[int, ...], Any] = {}

    def narrow(self, conjunction: Conjunction, kind: str) -> tuple[list[Conjunction], bool]:
        """Alternatives for the values of `kind` that fail every negated schema, and whether all of theirs do."""
        results, exact = [conjunction], True
        for schema in [schema for each in conjunction for schema in each.negated]:
            for other in self._expander.alternatives([schema]):
                narrowed = [self._without(each, other, kind) for each in results]
                exact &= None not in narrowed
                found = [
                    new
                    for old, n in zip(results, narrowed, strict=True)
                    for new in ([old] if n is None else n)
                ]
                if len(found) > MAX_ALTERNATIVES:
                    return results, False
                results = found
        return results, exact

    def _without(self, own: Conjunction, other: Conjunction, kind: str) -> list[Conjunction] | None:
        """None if what is in `own` and not in `other` cannot be said."""
        if self._disjoint(own, other, kind, _MAX_DEPTH):
            return [own]
        if of.skipped(other) or any(each.negated for each in other):
            return None
        keywords = {key for each in other for key in each.rules_for(kind)}
        listed = of.values(own, kind)
        if listed is not None and (not keywords or (kind in _SCALARS and "format" not in keywords)):
            rest = [value for value in listed if not self._may_match(value, other, kind)]
            return [(*own, Keywords(values=rest, derived=True))] if rest else []
        if listed is not None or of.values(other, kind) is not None or kind not in of.types(other):
            return None
        if not keywords - {"required", "properties"}:
            return [(*own, way) for way in self._ways_to_fail(own, other)] if keywords else []
        return None

    def _ways_to_fail(self, own: Conjunction, other: Conjunction) -> list[Keywords]:
        """An object fails `other` if it lacks a required key, or has a listed one with a wrong value."""
        ways = [of.without_key(key) for key in of.required(other) if key not in of.required(own)]
        for key in of.keys(other):
            schemas = of.property_schemas(other, key)
            if self._may_have(own, key) and self._expander.alternatives(schemas) != [()]:
                negation = self._negations.setdefault(
                    tuple(map(id, schemas)), {"not": {"allOf": list(schemas)}}
                )
                ways.append(Keywords({"required": [key], "properties": {key: negation}}, derived=True))
        return ways

    def _disjoint(self, own: Conjunction, other: Conjunction, kind: str, depth: int) -> bool:
        """Whether nothing that will be generated from `own` can satisfy `other`. False where that is not known."""
        self._expander.check_time()
        if ("integer" if kind == "number" else kind) not in of.types(other):
            return True
        if (listed := of.values(own, kind)) is not None:
            return not any(self._may_match(value, other, kind) for value in listed)
        if of.values(other, kind) == []:
            return True
        if kind in _SCALARS:
            both = [each.rules_for(kind) for each in own] + _without_formats(other, kind)
            enum = {} if (listed := of.values(other, kind)) is None else {"enum": listed}
            return satisfiable({"type": kind, "allOf": both, **enum}) is False
        if kind != "object":
            return False
        if not all(self._may_have(own, key) for key in of.required(other)):
            return True
        return bool(depth) and any(self._differ(own, other, key, depth - 1) for key in of.required(own))

    def _differ(self, own: Conjunction, other: Conjunction, key: str, depth: int) -> bool:
        ours, theirs = (self._expander.alternatives(of.property_schemas(each, key)) for each in (own, other))
        return all(self._disjoint(a, b, kind, depth) for a in ours for kind in kinds(a) for b in theirs)

    @staticmethod
    def _may_have(own: Conjunction, key: str) -> bool:
        allowed = key in of.keys(own) or not of.is_closed(own)
        return allowed and not any(schema is False for schema in of.property_schemas(own, key))

    @staticmethod
    def _may_match(value: Any, other: Conjunction, kind: str) -> bool:
        kind = "integer" if kind == "number" and not value % 1 else kind
        if kind not in of.types(other) or not of.values((Keywords(values=[value]), *other), kind):
            return False
        rules = list(filter(None, _without_formats(other, kind))) if kind in _SCALARS else []
        return not rules or satisfiable({"const": value, "allOf": rules}) is not False


def _without_formats(conjunction: Conjunction, kind: str) -> list[dict[str, Any]]:
    """A validator may ignore a format, so a value cannot be counted on to fail one."""
    return [{k: v for k, v in each.rules_for(kind).items() if k != "format"} for each in conjunction]
