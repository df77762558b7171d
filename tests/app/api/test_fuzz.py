"""Whatever a parser of ours is given, it ends in a value or in its own error. FUZZ_EXAMPLES makes the run longer."""

import contextlib
import json
import os

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petalgate.api.anthropic.schemas import MessagesRequest
from petalgate.api.openai.chat import ChatRequest
from petalgate.api.openai.completions import CompletionRequest
from petalgate.api.openai.responses.schemas import ResponseRequest
from petalgate.chat.grammar.json_output import json_constraint, schema_text
from petalgate.chat.grammar.lark_regex import lark_to_regex
from petalgate.chat.grammar.tool_calls import compile_arguments
from petalgate.chat.parsing.output_parser import OutputParser
from petalgate.chat.tools import Tool
from petalgate.pool.errors import GatewayError
from petalgate.server.http import body, body_limits
from petalgate.server.middleware import auth
from petalgate_common.chat_formats.registry import TOOL_FORMATS
from petalgate_common.config import loading, values
from petalgate_common.config.settings import RequestLimits
from petalgate_common.errors import StartupError
from petalgate_common.security.secret import Signature
from petalgate_proto.v1 import localai_pb2
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.errors import EngineError
from petalgate_worker.worker.localai.options import generate_request
from petalgate_worker.worker.rpc.requests import parse_request, sampling_defaults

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
    body_limits.check_value_count(data, count(value))
    with pytest.raises(GatewayError):
        body_limits.check_value_count(data, count(value) - 1)


@fuzz
@given(
    st.binary(max_size=20)
    | st.builds(str.encode, pieces(*'{}[]",:\\1'), st.sampled_from(["utf-8", "utf-16", "utf-32-be"])),
    pieces("a/b", ";", "charset", "*", "=", "latin1", "'", '"', "%"),
)
def test_bodies(data, content_type):
    with contextlib.suppress(GatewayError):
        body._parse(data, content_type, 10)


@pytest.mark.parametrize("parameters", ["charset*=%00''x", "charset*=a; charset*0=b"])
def test_a_malformed_content_type_names_no_charset(parameters):
    with pytest.raises(GatewayError, match="not UTF-8"):
        body._parse(b'"\xe9"', f"text/plain; {parameters}", 10)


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
WORDS += [
    "oneOf",
    "allOf",
    "not",
    "if",
    "then",
    "enum",
    "const",
    "pattern",
    "minimum",
    "dependencies",
    "$id",
    "#",
]
WORDS += ["prefixItems", "patternProperties", "propertyNames", "maxItems", "object", "string", "array"]
WORDS += ["custom", "namespace", "tools", "input_schema", "tool_use", "tool_result", "image", "source"]
MODEL = pb.WorkerState(chat_format=pb.ChatFormat(tools="qwen-xml"))


@fuzz
@given(st.data())
@pytest.mark.parametrize("kind", [ChatRequest, CompletionRequest, ResponseRequest, MessagesRequest])
def test_requests(kind, data):
    least = (
        {"messages": [{"role": "user", "content": ""}], "prompt": "a"} if kind is not ResponseRequest else {}
    )
    fields = st.sampled_from(sorted([*kind.model_fields, *kind.refused]))
    document = least | data.draw(st.dictionaries(fields, documents(*WORDS), max_size=2))
    with contextlib.suppress(GatewayError, pydantic.ValidationError):
        body_limits.check_fields(document, "", RequestLimits())
        request = kind.model_validate(document)
        if kind is ResponseRequest:
            request.conversation(MODEL, request.items(), request.toolbox(request.items())).constraint()
        else:
            request.constraint() if kind is CompletionRequest else request.conversation(MODEL).constraint()
        request.request("id", ("a",), None)


@fuzz
@given(st.dictionaries(st.sampled_from(WORDS), documents(*WORDS), max_size=4))
def test_schemas(schema):
    assert json.loads(schema_text(schema)).keys() >= schema.keys()
    for name in ("hermes", "minimax-m3", "gemma4"):
        assert compile_arguments([Tool("f", "", schema)], TOOL_FORMATS[name].arguments, {})["f"].node.branches
    with contextlib.suppress(GatewayError):
        json_constraint(schema, "")


@fuzz
@given(
    st.lists(
        st.sampled_from(
            ["start", "a", "B", '"x"', "/y/", "%import", "%ignore", "..", "->", "2", *":|()[]?*~{}\n "]
        )
    )
)
def test_lark_grammars(words):
    with contextlib.suppress(GatewayError):
        assert isinstance(lark_to_regex("start: " + " ".join(words), ""), str)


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
    st.sampled_from(list(TOOL_FORMATS.values())),
)
def test_replies(texts, call_format):
    parser = OutputParser("possible", call_format, {"f"}, parallel=True)
    parts = [part for text in texts for part in parser.feed(text, last=False)] + parser.feed("", last=True)
    kinds = [part.kind for part in parts]
    assert "arguments" not in kinds or "call" in kinds[: kinds.index("arguments")]


@fuzz
@given(
    pieces("1", "99999", "9" * 400, ".", ":", "-", "[", "]", "G", "unix:", "/", "p2p", "http://", "cuda", " ")
)
def test_option_values_and_host_headers(text):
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
    assert isinstance(auth._is_local_host(text), bool)


def hex_digits(count):
    return st.text("0123456789abcdef", min_size=count, max_size=count)


@fuzz
@given(st.builds(Signature, st.integers(0, 10**12 - 1), hex_digits(32), hex_digits(64)))
def test_a_signature_is_parsed_exactly_and_one_stray_character_spoils_it(signature):
    header = str(signature)
    assert Signature.parse(header) == signature
    for at in range(len(header) + 1):
        for stray in "\n .-_gA\u0663":
            assert Signature.parse(header[:at] + stray + header[at:]) is None
    assert Signature.parse(header[:-1]) is Signature.parse(header + "0") is None


@fuzz
@given(
    pieces("port", "max-n", "=", "\n", "\r", "\xa0", "\ufeff", "1", "9" * 5000, *'"[]{}.#'),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_config_files(tmp_path, text, encoding):
    (tmp_path / "config").write_text(text, encoding)
    with contextlib.suppress(StartupError):
        loading.match_keys(loading.read_toml(tmp_path / "config"), ["port", "max_n"], "")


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
