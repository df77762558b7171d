"""A schema of the kind that agent frameworks send: nested, with $defs, $ref, anyOf and default."""

WORD = {"type": "string", "maxLength": 4}
NESTED = {
    "type": "object",
    "properties": {
        "name": WORD,
        "kind": {"enum": ["cat", "dog"], "default": "cat"},
        "home": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]},
        "visits": {"type": "array", "items": {"$ref": "#/$defs/Place"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["name", "home", "visits"],
    "$defs": {
        "Place": {
            "type": "object",
            "properties": {"city": WORD, "floor": {"type": "integer", "minimum": -2, "maximum": 40}},
            "required": ["city", "floor"],
        }
    },
}
SMALL = {"type": "object", "properties": {"city": WORD}, "required": ["city"]}
