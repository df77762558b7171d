"""Reads the keywords of one schema that constrain a value by themselves, in the spelling of any draft."""

from dataclasses import dataclass, field
from typing import Any

from petalgate.json_values import Json

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_NUMBER = (int, float)
_SCHEMA = (dict, bool)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# For each type of value, its keywords and the Python types that they take.
_BY_TYPE: dict[str, dict[str, tuple[type, ...]]] = {
    "number": dict.fromkeys((*_BOUNDS, "multipleOf"), _NUMBER),
    "string": {"minLength": _NUMBER, "maxLength": _NUMBER, "pattern": (str,), "format": (str,)},
    "array": {
        **dict.fromkeys(("items", "contains", "unevaluatedItems"), _SCHEMA),
        **dict.fromkeys(("minItems", "maxItems"), _NUMBER),
        "prefixItems": (list,),
        "uniqueItems": (bool,),
    },
    "object": {
        **dict.fromkeys(("additionalProperties", "propertyNames", "unevaluatedProperties"), _SCHEMA),
        **dict.fromkeys(("minProperties", "maxProperties"), _NUMBER),
        **dict.fromkeys(("properties", "patternProperties"), (dict,)),
        "required": (list,),
    },
}
_TAKES = {key: takes for keywords in _BY_TYPE.values() for key, takes in keywords.items()}
_COUNTS = {
    key for key in _TAKES if key.endswith(("Length", "Items", "Properties")) and _TAKES[key] == _NUMBER
}
# Any other format is an annotation.
_STANDARD_FORMATS = {
    *(
        "date-time",
        "date",
        "time",
        "duration",
        "email",
        "idn-email",
        "hostname",
        "idn-hostname",
        "ipv4",
        "ipv6",
    ),
    *("uri", "uri-reference", "iri", "iri-reference", "uuid", "uri-template", "json-pointer"),
    *("relative-json-pointer", "regex"),
}
_FORBID_NOTHING: dict[str, list[Any]] = {
    **dict.fromkeys(("minLength", "minItems", "minProperties"), [0]),  # noqa: RUF024
    **dict.fromkeys(("items", "unevaluatedItems", "unevaluatedProperties"), [True, {}]),  # noqa: RUF024
    "propertyNames": [True, {}, {"type": "string"}],
    "uniqueItems": [False],
    "required": [[]],
    "pattern": [""],
}
# llguidance writes no range of numbers beyond 64 bits.
_LARGEST_BOUND = 10**18
# No reply is this long, so a greater maximum forbids nothing.
_LARGEST_COUNT = 2**24


@dataclass(eq=False)
class Keywords:
    """One schema's own constraints, without those that come from its subschemas."""

    rules: Json = field(default_factory=dict)
    # "number" comes with "integer".
    types: frozenset[str] = frozenset(TYPES)
    values: list[Any] | None = None
    # Schemas that the value must fail.
    negated: list[Any] = field(default_factory=list)
    # Keywords that were left out, since they cannot be enforced.
    skipped: list[str] = field(default_factory=list)
    # Made to enforce another keyword. The properties that it names are not the schema's list of them.
    derived: bool = False
    # `negated` holds the other branches of a `oneOf`.
    one_of: bool = False

    def rules_for(self, kind: str) -> Json:
        own = _BY_TYPE.get("number" if kind == "integer" else kind, {})
        return {key: value for key, value in self.rules.items() if key in own}

    @property
    def constrains(self) -> bool:
        return bool(
            self.rules
            or self.negated
            or self.skipped
            or self.values is not None
            or len(self.types) < len(TYPES)
        )


def read_keywords(given: Json, *, strict: bool) -> Keywords:
    """OpenAPI's `nullable` counts unless `strict`, since a null would fail a validator of JSON Schema."""
    schema, result = _modernized(given), Keywords()
    for key, value in schema.items():
        if key not in _TAKES or value is None or value in _FORBID_NOTHING.get(key, []):
            continue
        if type(value) not in _TAKES[key] or (key == "required" and not all(type(k) is str for k in value)):
            result.skipped.append(key)
        elif key in _COUNTS:
            if value < _LARGEST_COUNT or key.startswith("min"):
                result.rules[key] = max(int(min(value, _LARGEST_COUNT)), 0)
        elif key in _BOUNDS:
            result.rules[key] = max(value, -_LARGEST_BOUND) if "inimum" in key else min(value, _LARGEST_BOUND)
        elif key != "format" or value in _STANDARD_FORMATS:
            result.rules[key] = value
    if (declared := schema.get("type")) is not None:
        names = {str(name).lower() for name in (declared if isinstance(declared, list) else [declared])}
        names |= {"integer"} if "number" in names else set()
        names |= {"null"} if schema.get("nullable") is True and not strict else set()
        if names <= set(TYPES):
            result.types = frozenset(names)
        else:
            result.skipped.append("type")
    if "const" in schema:
        result.values = [schema["const"]]
    elif isinstance(schema.get("enum"), list):
        result.values = schema["enum"]
    result.negated = [schema["not"]] if "not" in schema else []
    result.skipped += [key for key in ("$dynamicRef", "$recursiveRef") if key in schema]
    return result


def _modernized(given: Json) -> Json:
    schema = dict(given)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.get("additionalItems", True)
    for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool):
            schema[exclusive] = schema.pop(inclusive, None) if schema[exclusive] else None
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    return schema
