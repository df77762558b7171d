"""Expands references and combinators into alternatives, and answers what one alternative says of a value."""

import json
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from petalgate.chat.grammar.checks import satisfiable
from petalgate.chat.schema.keywords import TYPES, Keywords, read_keywords
from petalgate.chat.schema.references import References
from petalgate.json_values import Json
from petalgate_common.chat_formats.writing import json_type

# The value must satisfy them all.
Conjunction = tuple[Keywords, ...]

# Combinators multiply one another's alternatives. One that would make more than this many is not enforced.
MAX_ALTERNATIVES = 64
# Each branch is held against all the others.
_MAX_ONE_OF = 128
_MAX_SECONDS = 2
_ALL_VALUES: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}
_OLD_DRAFT = re.compile(r"draft-0[3-7]")


class TooComplexError(Exception):
    """The schema has used up its time."""


class Expander:
    """For one document. It keeps each schema's alternatives, so equal inputs give the same objects."""

    def __init__(self, root: Json, *, strict: bool) -> None:
        self.strict = strict
        self.dangling: list[str] = []
        self._references = References(root)
        self._ref_hides_siblings = bool(_OLD_DRAFT.search(str(root.get("$schema"))))
        # By id(), with the schema itself so that its id stays taken.
        self._expanded: dict[int, tuple[Any, list[Conjunction]]] = {}
        self._deadlines = time.monotonic() + _MAX_SECONDS, time.thread_time() + _MAX_SECONDS

    def check_time(self) -> None:
        # The thread's own time is what counts, and the slower clock to read.
        if time.monotonic() > self._deadlines[0] and time.thread_time() > self._deadlines[1]:
            raise TooComplexError

    def alternatives(self, schemas: Iterable[Any]) -> list[Conjunction]:
        """The ways to satisfy all of `schemas`."""
        result: list[Conjunction] = [()]
        for schema in schemas:
            result = _product(result, self._expand(schema), "allOf")
        return result

    def _expand(self, schema: Any) -> list[Conjunction]:
        self.check_time()
        if not isinstance(schema, dict):
            return [] if schema is False else [()]
        if id(schema) not in self._expanded:
            # What a schema finds if it refers to itself with no property or item in between.
            self._expanded[id(schema)] = schema, [(Keywords(skipped=["$ref"]),)]
            if self._ref_hides_siblings and isinstance(schema.get("$ref"), str):
                result = self._follow(schema)
            else:
                result = [(own,)] if (own := read_keywords(schema, strict=self.strict)).constrains else [()]
                for keyword, options in self._combinators(schema):
                    result = _product(result, options, keyword)
            self._expanded[id(schema)] = schema, result
        return self._expanded[id(schema)][1]

    def _follow(self, schema: Json) -> list[Conjunction]:
        if (target := self._references.resolve(schema)) is not None:
            return self._expand(target)
        if schema["$ref"].startswith("#"):
            self.dangling.append(schema["$ref"])
        return [(Keywords(skipped=["$ref"]),)]

    def _combinators(self, schema: Json) -> Iterator[tuple[str, list[Conjunction]]]:
        lists = {key: value for key, value in schema.items() if isinstance(value, list) and value}
        if isinstance(schema.get("$ref"), str):
            yield "$ref", self._follow(schema)
        if "allOf" in lists:
            yield "allOf", self.alternatives(lists["allOf"])
        if branches := lists.get("anyOf"):
            options = [each for branch in branches for each in self._expand(branch)]
            # Each alternative is closed to the others' properties, but here they are parts of one object.
            if (
                "properties" in schema
                and sum(isinstance(b, dict) and "properties" in b for b in branches) > 1
            ):
                options += [each for each in self.alternatives(branches) if not skipped(each)]
            yield "anyOf", options
        if branches := lists.get("oneOf"):
            yield "oneOf", self._one_of(branches)
        if "if" in schema and schema.keys() & {"then", "else"}:
            unless = (Keywords(negated=[schema["if"]], derived=True),)
            otherwise = [each + unless for each in self._expand(schema.get("else"))]
            yield "if", self.alternatives([schema["if"], schema.get("then")]) + otherwise
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for key, needs in schema[keyword].items() if isinstance(schema.get(keyword), dict) else ():
                present = [
                    {"required": [key]},
                    needs if isinstance(needs, dict | bool) else {"required": needs},
                ]
                yield keyword, [(without_key(key),), *self.alternatives(present)]

    def _one_of(self, branches: list[Any]) -> list[Conjunction]:
        options = list(map(self._expand, branches))
        enums = [
            next((each.values for each in one if each.values is not None), None)
            for own in options
            for one in own
        ]
        listed = [value_key(value) for values in enums for value in values or ()]
        if None not in enums and len(set(listed)) == len(listed):
            # An enum whose values have titles.
            return [one for own in options for one in own]
        if len(branches) > _MAX_ONE_OF:
            return [(*one, Keywords(skipped=["oneOf"])) for own in options for one in own]
        others = (
            Keywords(negated=branches[:i] + branches[i + 1 :], one_of=True) for i in range(len(branches))
        )
        return [(*one, rest) for own, rest in zip(options, others, strict=True) for one in own]


def _product(left: list[Conjunction], right: list[Conjunction], keyword: str) -> list[Conjunction]:
    if min(len(left), len(right)) > 1 and len(left) * len(right) > MAX_ALTERNATIVES:
        right = [(Keywords(skipped=[keyword]),)]
    both = (tuple(dict.fromkeys(a + b)) for a in left for b in right)
    return [each for each in both if types(each)]


def without_key(key: str) -> Keywords:
    return Keywords({"properties": {key: False}}, derived=True)


def skipped(conjunction: Conjunction) -> list[str]:
    return [keyword for each in conjunction for keyword in each.skipped]


def rules(conjunction: Conjunction, keyword: str) -> list[Any]:
    return [each.rules[keyword] for each in conjunction if keyword in each.rules]


def types(conjunction: Conjunction) -> frozenset[str]:
    return frozenset(TYPES).intersection(*(each.types for each in conjunction))


def value_key(value: Any) -> str:
    return json.dumps(
        int(value) if isinstance(value, float) and value.is_integer() else value, sort_keys=True
    )


def values(conjunction: Conjunction, kind: str) -> list[Any] | None:
    """Those of this type that every enum lists. None if there is no enum and the type has many."""
    lists = [each.values for each in conjunction if each.values is not None]
    lists += [_ALL_VALUES[kind]] if kind in _ALL_VALUES else []
    if not lists:
        return None
    common = set.intersection(*({value_key(value) for value in each} for each in lists))
    found = [value for value in lists[0] if value_key(value) in common]
    if kind == "integer":
        return [value for value in found if json_type(value) == "number" and not value % 1]
    return [value for value in found if json_type(value) == kind]


def required(conjunction: Conjunction) -> list[str]:
    return list(dict.fromkeys(key for keys in rules(conjunction, "required") for key in keys))


def keys(conjunction: Conjunction) -> list[str]:
    """The listed properties, and then those that are only required."""
    listed = [key for properties in rules(conjunction, "properties") for key in properties]
    return list(dict.fromkeys(listed + required(conjunction)))


def is_closed(conjunction: Conjunction) -> bool:
    """Whether an object gets no key but its `keys`. One that lists some and is silent on others is closed."""
    if False in rules(conjunction, "additionalProperties"):
        return any(
            e.rules.get("additionalProperties") is False and not e.rules.get("patternProperties")
            for e in conjunction
        )
    if (
        skipped(conjunction)
        or rules(conjunction, "additionalProperties")
        or any(rules(conjunction, "patternProperties"))
    ):
        return False
    lists_some = any(each.rules.get("properties") and not each.derived for each in conjunction)
    enough = max(rules(conjunction, "minProperties"), default=0) <= len(keys(conjunction))
    return (lists_some and enough) or False in rules(conjunction, "unevaluatedProperties")


def property_schemas(conjunction: Conjunction, key: str) -> Sequence[Any]:
    """All that apply to the value of `key`."""
    found = []
    for each in conjunction:
        patterns = each.rules.get("patternProperties", {})
        own = [
            schema for pattern, schema in patterns.items() if satisfiable({"const": key, "pattern": pattern})
        ]
        if key in each.rules.get("properties", {}):
            own.insert(0, each.rules["properties"][key])
        found += own or [each.rules.get("additionalProperties", True)]
    return [schema for schema in found if schema is not True]
