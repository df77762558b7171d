"""What is enforced of a JSON Schema, with the jsonschema library as the judge."""

import asyncio
import itertools
import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petalgate.chat.conversation import Conversation, ToolConfig, Turn
from petalgate.chat.grammar.checks import satisfiable
from petalgate.chat.grammar.json_output import json_constraint
from petalgate.chat.grammar.lark_regex import lark_to_regex
from petalgate.chat.schema.nodes import to_schema
from petalgate.chat.schema.normalize import normalize
from petalgate.pool.errors import InvalidRequestError
from tests.support.chat_model import family_model
from tests.support.schemas import SMALL


def shape(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def samples(schema, count=8):
    model = family_model("hermes")
    constraint = json_constraint(schema, "", strict=True)
    conversation = Conversation(model.state, [Turn("user", "hi")], ToolConfig(), constraint)
    return [json.loads(asyncio.run(model.generate(conversation, seed=seed))) for seed in range(count)]


STRING, INTEGER = {"type": "string", "maxLength": 3}, {"type": "integer", "minimum": 0, "maximum": 9}
AB = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}


@pytest.mark.parametrize(
    "schema",
    [
        {**SMALL, "propertyNames": {"type": "string"}},
        {**STRING, "format": "path", "deprecated": True, "x-order": 1},
        {"type": "array", "items": INTEGER, "uniqueItems": False},
        {"type": "array", "items": INTEGER, "uniqueItems": True, "maxItems": 1},
        {"oneOf": [shape(a=STRING), shape(b=INTEGER)]},
        {"oneOf": [{"$ref": "#/$defs/a"}, shape(k={"const": 2})], "$defs": {"a": shape(k={"const": 1})}},
        {"oneOf": [{**STRING, "pattern": "^a"}, {**STRING, "pattern": "^b"}, {"enum": ["c", 1]}]},
        {**AB, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {**AB, "not": {"required": ["a", "b"]}},
        {**AB, "dependentRequired": {"a": ["b"]}},
        {**shape(k={"enum": [1, 2]}), "if": {"properties": {"k": {"const": 1}}}, "then": shape(x=INTEGER)},
        {"type": "object", "propertyNames": {"pattern": "^[a-c]$"}, "additionalProperties": INTEGER},
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER},
        {"type": "boolean", "nullable": True, "not": {"const": True}},
        {"allOf": [AB], "unevaluatedProperties": False},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**64},
        {"type": "array", "items": {"type": "string", "format": "date-time"}, "minItems": 9, "maxItems": 9},
    ],
)
def test_strict_enforces(schema):
    for value in samples(schema):
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())


def test_a_date_is_one_of_the_calendar():
    enforced = json.loads(json_constraint({"type": "string", "format": "date"}, "").text)
    assert [satisfiable({**enforced, "const": f"{year}-02-29"}) for year in (1900, 2000, 2023, 2024)] == [
        False,
        True,
    ] * 2


@pytest.mark.parametrize(
    ("odd", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "contains": INTEGER}, "contains"),
        ({"type": "string", "pattern": "^(?!-)"}, "pattern"),
        ({"type": "string", "format": "regex"}, "format"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [{"type": "string", "title": "a"}, {"type": "string", "title": "b"}]}, "oneOf"),
        ({"$ref": "https://example.invalid/other.json"}, "$ref"),
        ({"type": "string", "minLength": "2"}, "minLength"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_under_strict_and_the_rest_still_is(odd, keyword):
    schema = shape(color={"enum": ["red"]}, odd=odd)
    with pytest.raises(InvalidRequestError, match=f"cannot enforce {re.escape(keyword)}"):
        json_constraint(schema, "", strict=True)
    enforced = jsonschema.Draft202012Validator(json.loads(json_constraint(schema, "").text))
    assert any(enforced.is_valid({"color": "red", "odd": value}) for value in ("ab", [1], 1))
    assert not any(enforced.is_valid({"color": "blue", "odd": value}) for value in ("ab", [1], 1))


@pytest.mark.parametrize(
    ("schema", "words"),
    [({"$ref": "#/$defs/Absent"}, "Absent"), ({"type": "x"}, "a type"), ({"enum": []}, "no value satisfies")],
)
def test_a_schema_that_is_wrong_is_refused(schema, words):
    with pytest.raises(InvalidRequestError, match=words):
        json_constraint(schema, "")


def test_objects_are_closed_only_where_that_keeps_the_schemas_meaning():
    assert json.loads(json_constraint(SMALL, "").text)["additionalProperties"] is False
    combined = {"$ref": "#/$defs/a", "required": ["b"], "$defs": {"a": SMALL}}
    assert "additionalProperties" not in json_constraint(combined, "").text


def test_references_by_id_anchor_and_pointer():
    inner = {"$id": "inner.json", "$defs": {"v": {"const": 1}}, **shape(v={"$ref": "#/$defs/v"})}
    definitions = {"inner": inner, "v": {"$anchor": "two", "const": 2}, "a/b": {"const": 3}}
    schema = shape(a={"$ref": "inner.json"}, b={"$ref": "#two"}, c={"$ref": "#/$defs/a~1b"}) | {
        "$defs": definitions
    }
    normalized = normalize(schema)
    validator = jsonschema.Draft202012Validator(to_schema(normalized.node))
    assert not normalized.unenforced
    assert [validator.is_valid({"a": {"v": v}, "b": 2, "c": 3}) for v in (1, 2)] == [True, False]


def test_schemas_that_multiply_or_loop_end():
    either = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    assert "allOf" in normalize({"allOf": [json.loads(json.dumps(either)) for _ in range(40)]}).unenforced
    assert normalize({"$ref": "#"}).unenforced == ("$ref",)
    assert not normalize({"type": "object", "properties": {"next": {"$ref": "#"}}}).unenforced


SCALARS = [None, True, 0, 1, 2.5, "", "a", "ab"]
OBJECTS = [
    dict(zip(keys, v, strict=True))
    for keys in ("a", "b", "ab")
    for v in itertools.product([1, "a"], repeat=len(keys))
]
INSTANCES = [*SCALARS, {}, {"c": 1}, *OBJECTS, [], [1], [1, "a"]]
KEYS = st.lists(st.sampled_from("ab"), unique=True)


def keywords(inner):
    lists = st.lists(inner, min_size=1, max_size=3)
    choices = {
        "type": st.sampled_from(["object", "string", "integer", "number", "array", ["string", "null"]]),
        "enum": st.lists(st.sampled_from(SCALARS), min_size=1, max_size=3),
        "minimum": st.just(1),
        "maxLength": st.just(1),
        "required": KEYS,
        "minItems": st.just(1),
        "properties": st.dictionaries(st.sampled_from("ab"), inner),
        "patternProperties": st.fixed_dictionaries({"^[ac]$": inner}),
        "dependentRequired": st.fixed_dictionaries({"a": KEYS}),
        **dict.fromkeys(("not", "if", "then", "else", "items", "additionalProperties"), inner),
        **dict.fromkeys(("oneOf", "anyOf", "allOf", "prefixItems"), lists),
    }
    chosen = st.lists(st.sampled_from(list(choices)), max_size=4, unique=True)
    return chosen.flatmap(lambda names: st.fixed_dictionaries({name: choices[name] for name in names}))


@settings(max_examples=300)
@given(keywords(keywords(keywords(st.booleans()))))
def test_with_nothing_unenforced_the_normal_form_allows_nothing_that_the_schema_forbids(schema):
    normalized = normalize(schema)
    ours, theirs = (jsonschema.Draft202012Validator(each) for each in (to_schema(normalized.node), schema))
    assert normalized.unenforced or not [v for v in INSTANCES if ours.is_valid(v) and not theirs.is_valid(v)]


PATCH = r"""start: begin hunk+ "*** End" LF?  // A comment
begin: "*** Begin" LF
?hunk: "+" /(.*)/ LF -> line
     | "@@" [" " NAME] LF
NAME.2: ("a".."c" | DIGIT)~1..2
%import common (LF, DIGIT)
"""


@pytest.mark.parametrize(
    ("grammar", "matches", "others"),
    [
        (PATCH, ["*** Begin\n+\n@@ a1\n@@\n*** End"], ["*** Begin\n*** End", "*** Begin\n@@ abc\n*** End"]),
        ('start: start "+" "x"i | "x"', ["x", "x+X" + "+x" * 20], ["x+", "X"]),
        ('start: "(" start ")" | "a"', ["a", "(((a)))"], ["(a", "()"]),
        ('start: "a" WORD\n%import common.WORD\n%import common.WS\n%ignore WS', [" a  bc "], ["a b c"]),
        (r'start: /a\/b/ "\x41\n"', ["a/bA\n"], ["a/b"]),
    ],
)
def test_a_lark_grammar_becomes_a_regex(grammar, matches, others):
    pattern = f"^(?:{lark_to_regex(grammar, '')})$"
    assert [satisfiable({"const": text, "pattern": pattern}) for text in matches + others] == [True] * len(
        matches
    ) + [False] * len(others)


@pytest.mark.parametrize(
    "grammar", ["", "start: other", 'start "a"', 'start: ("a"', "%import os.PATH", "start: *"]
)
def test_a_wrong_lark_grammar_is_refused(grammar):
    with pytest.raises(InvalidRequestError, match="cannot compile the Lark grammar"):
        lark_to_regex(grammar, "")
