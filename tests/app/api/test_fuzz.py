"""Whatever a parser of ours is given, it ends in a value or in its own error. FUZZ_EXAMPLES makes the run longer."""

import contextlib
import json
import os

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petalgate import options
from petalgate.api import body, guard, limits
from petalgate.api.chat import ChatRequest
from petalgate.api.completions import CompletionRequest
from petalgate.api.dialogue.calls import FORMATS
from petalgate.api.dialogue.parser import ReplyParser
from petalgate.api.responses.shapes import ResponseRequest, turns_of
from petalgate.api.structure import schema_text
from petalgate.pool.errors import GatewayError
from petalgate_proto import values
from petalgate_proto.process import StartupError
from petalgate_proto.secret import Signature
from petalgate_proto.settings import RequestLimits
from petalgate_proto.v1 import localai_pb2
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.engine.errors import EngineError
from petalgate_worker.localai.options import generate_request
from petalgate_worker.rpc.requests import parse_request, sampling_defaults

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "60")))


def pieces(*words):
    """Text that is mostly made of the words that a parser looks for."""
    return st.lists(st.sampled_from(words) | st.text(max_size=3), max_size=25).map("".join)


def documents(*words):
    """JSON whose keys and strings are mostly these words."""
    names = st.sampled_from(words) | st.text(max_size=3)
    leaves = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.integers(0, 3) | names
    leaves |= st.floats(allow_nan=False, allow_infinity=False)
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=4),
        max_leaves=15,
    )


def count(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(count, inner))


@fuzz
@given(documents(",", "[", "{}", '"', "\\", '\\"', "[]"), st.sampled_from([None, 1]))
def test_values_are_counted_exactly_from_the_bytes(value, indent):
    data = json.dumps(value, indent=indent).encode()
    limits.check_value_count(data, count(value))
    with pytest.raises(GatewayError):
        limits.check_value_count(data, count(value) - 1)


@fuzz
@given(
    st.binary(max_size=20)
    | st.builds(str.encode, pieces(*'{}[]",:\\1'), st.sampled_from(["utf-8", "utf-16", "utf-32-be"])),
    pieces("a/b", ";", "charset", "*", "=", "latin1", "'", '"', "%"),
)
def test_bodies(data, content_type):
    with contextlib.suppress(GatewayError):
        body._parse(data, content_type, 10)


WORDS = [
    "role",
    "user",
    "assistant",
    "tool",
    "content",
    "type",
    "text",
    "function",
    "name",
    "function_call",
    "json",
    "choice",
]
WORDS += ["json_schema", "schema", "properties", "required", "items", "anyOf", "$ref", "$defs", "format"]


@fuzz
@given(st.data())
@pytest.mark.parametrize("kind", [ChatRequest, CompletionRequest, ResponseRequest])
def test_requests(kind, data):
    least = {"messages": [{"role": "user"}], "prompt": "a"} if kind is not ResponseRequest else {}
    fields = st.sampled_from(sorted([*kind.model_fields, *kind.refused]))
    document = least | data.draw(st.dictionaries(fields, documents(*WORDS), max_size=2))
    with contextlib.suppress(GatewayError, pydantic.ValidationError):
        limits.check_fields(document, "", RequestLimits())
        request = kind.model_validate(document)
        turns_of(request.items()) if kind is ResponseRequest else request.constraint()
        request.request("id", ("a",), None)


@fuzz
@given(st.dictionaries(st.sampled_from(WORDS), documents(*WORDS), max_size=4))
def test_schemas(schema):
    assert json.loads(schema_text(schema)).keys() >= schema.keys()


@fuzz
@given(
    st.lists(
        pieces(
            "<think>",
            "</think>",
            "<tool_call>",
            "</tool_call>",
            "[TOOL_CALLS]",
            "[ARGS]",
            '{"name": "f"',
            ', "arguments": ',
            ', "parameters": ',
            *'f{}[]",\\',
        ),
        max_size=4,
    ),
    st.sampled_from(list(FORMATS.values())),
)
def test_replies(texts, form):
    parser = ReplyParser("possible", form, {"f"}, several=True)
    parts = [part for text in texts for part in parser.feed(text, last=False)] + parser.feed("", last=True)
    kinds = [part.kind for part in parts]
    assert "arguments" not in kinds or "call" in kinds[: kinds.index("arguments")]


@fuzz
@given(
    pieces("1", "99999", "9" * 400, ".", ":", "-", "[", "]", "G", "unix:", "/", "p2p", "http://", "cuda", " ")
)
def test_option_values_and_headers(text):
    for kind in (
        values.Size,
        values.Span,
        values.PortRange,
        values.GrpcAddress,
        values.ListenAddress,
        values.Origin,
        values.Multiaddr,
    ):
        with contextlib.suppress(pydantic.ValidationError):
            pydantic.TypeAdapter(kind).validate_python(text)
    with contextlib.suppress(GatewayError):
        guard._refuse_foreign_host(text)
    assert Signature.parse(f"Petalgate-Cluster {text}") is None


@fuzz
@given(
    pieces("port", "max-n", "=", "\n", "\r", "\xa0", "\ufeff", "1", "9" * 5000, *'"[]{}.#'),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_config_files(tmp_path, text, encoding):
    (tmp_path / "config").write_text(text, encoding)
    with contextlib.suppress(StartupError):
        assert options.match_keys(options.read_toml(tmp_path / "config"), ["port", "max_n"], "").keys() <= {
            "port",
            "max_n",
        }


def messages(kind):
    """Any message of a type, with the edges of each field's range."""

    def value(field):
        if field.message_type:
            return st.deferred(lambda: messages(field.message_type._concrete_class))
        ranges = {
            field.CPPTYPE_INT32: (-(2**31), 2**31 - 1),
            field.CPPTYPE_UINT32: (0, 2**32 - 1),
            field.CPPTYPE_UINT64: (0, 2**64 - 1),
        }
        others = {
            field.CPPTYPE_BOOL: st.booleans(),
            field.CPPTYPE_STRING: pieces("{", "}", '"1"', ":", "1e999", "-1", "["),
        }
        if field.cpp_type in ranges:
            return st.integers(0, 3) | st.integers(*ranges[field.cpp_type])
        return others.get(field.cpp_type, st.floats(width=32) | st.just(1.0))

    def content(field):
        if field.message_type and field.message_type.GetOptions().map_entry:
            return st.dictionaries(*map(value, field.message_type.fields), max_size=2)
        return st.lists(value(field), max_size=2) if field.is_repeated else value(field)

    fields = {field.name: content(field) for field in kind.DESCRIPTOR.fields}
    return st.fixed_dictionaries({}, optional=fields).map(lambda chosen: kind(**chosen))


@fuzz
@given(messages(pb.GenerateRequest), messages(localai_pb2.PredictOptions))
def test_grpc_requests(ours, theirs):
    for make in (lambda: ours, lambda: generate_request(theirs, pb.TokenIds(token_ids=[1]), 64)):
        with contextlib.suppress(EngineError):
            request = parse_request(make(), sampling_defaults({}), 100, 64)
            assert all(0 < len(prompt.token_ids) <= 64 - prompt.max_tokens for prompt in request.prompts)
