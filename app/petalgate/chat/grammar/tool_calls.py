"""The grammar that makes a reply's calls fit their tools, in the model's own format."""

import functools
import hashlib
import json
import re
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from petalgate.chat.grammar.bracketed import JsonSyntax, QuotedSyntax
from petalgate.chat.grammar.checks import lark_error, schema_error
from petalgate.chat.grammar.json_output import schema_text, strict_refusal
from petalgate.chat.grammar.lark import Literals
from petalgate.chat.grammar.syntax import Rules
from petalgate.chat.grammar.tagged import TaggedSyntax
from petalgate.chat.schema.nodes import ANY_OBJECT, Node
from petalgate.chat.schema.normalize import Normalized, normalize
from petalgate.chat.tools import Tool
from petalgate.pool.errors import InvalidRequestError
from petalgate_common.chat_formats.spec import JsonArguments, QuotedArguments, TaggedArguments, ToolFormat

_Notation = JsonArguments | QuotedArguments | TaggedArguments
_FIELDS = {"$index": "/[0-9]{1,4}/", "$id": "/[a-zA-Z0-9]{9}/"}
# An agent sends the same tools with every request.
_CACHED_TOOLS, _CACHED_LARGE_TOOLS = 1024, 16
_LARGE_CHARACTERS = 2**14
# For all the tools of a request. Those that are left then take any arguments.
_MAX_SECONDS = 10


class Arguments(NamedTuple):
    node: Node
    # The name of the first of `rules`.
    rule: str
    rules: Mapping[str, str]
    # Why a strict tool must be refused.
    problem: str = ""


def compile_arguments(
    tools: Sequence[Tool], syntax: _Notation, markers: Mapping[str, int]
) -> dict[str, Arguments]:
    """Each tool is compiled alone, so that an odd one affects no other. Call it off the event loop."""
    deadline, tokens = time.thread_time() + _MAX_SECONDS, tuple(sorted(markers.items()))
    compiled = {}
    for tool in tools:
        text = json.dumps(tool.enforced_schema)
        if time.thread_time() > deadline:
            found = any_arguments(syntax, markers)._replace(
                problem=f"the tools take over {_MAX_SECONDS} s to compile"
            )
        else:
            found = (_cached if len(text) <= _LARGE_CHARACTERS else _cached_large)(
                text, tool.strict, syntax, tokens
            )
        if tool.strict and found.problem:
            raise InvalidRequestError(f"cannot compile the tool {tool.name!r}: {found.problem}", "tools")
        compiled[tool.name] = found
    return compiled


def any_arguments(syntax: _Notation, markers: Mapping[str, int]) -> Arguments:
    rules = Rules("any", Literals(markers), strict=False)
    return Arguments(ANY_OBJECT, _first_rule(rules, syntax, ANY_OBJECT), rules.bodies)


def _compile(text: str, strict: bool, syntax: _Notation, tokens: tuple[tuple[str, int], ...]) -> Arguments:
    normalized = normalize(json.loads(text), strict=strict)
    found = _any_order(
        normalized,
        "a_" + hashlib.sha256(f"{strict}{text}".encode()).hexdigest()[:12],
        strict,
        syntax,
        dict(tokens),
    )
    if strict and found.problem and isinstance(syntax, JsonArguments) and "object" in normalized.node.types:
        # In the schema's order llguidance enforces a few things more, and a strict tool has always had those.
        whole = schema_text(json.loads(text))
        if not schema_error(whole):
            return Arguments(found.node, f"{found.rule}_whole", {f"{found.rule}_whole": f"%json {whole}"})
    return found


_cached = functools.lru_cache(_CACHED_TOOLS)(_compile)
_cached_large = functools.lru_cache(_CACHED_LARGE_TOOLS)(_compile)


def _any_order(
    normalized: Normalized, prefix: str, strict: bool, syntax: _Notation, markers: dict[str, int]
) -> Arguments:
    node = Node([branch for branch in normalized.node.branches if branch.type == "object"])
    rules = Rules(prefix, Literals(markers), strict=strict)
    try:
        rule = _first_rule(rules, syntax, node)
        error = (
            lark_error(write_rules({"start": rule, **rules.bodies}))
            if node.branches
            else "no object satisfies it"
        )
    except RecursionError:
        error = "it is nested too deeply"
    if error:
        return any_arguments(syntax, markers)._replace(
            node=node if node.branches else ANY_OBJECT, problem=error
        )
    unenforced = tuple(dict.fromkeys([*normalized.unenforced, *rules.unenforced]))
    return Arguments(
        node, rule, rules.bodies, normalized.fault or (strict_refusal(unenforced) if unenforced else "")
    )


def _first_rule(rules: Rules, syntax: _Notation, node: Node) -> str:
    """Adds the rules for the arguments that `node` allows, and returns the name of the first."""
    if isinstance(syntax, JsonArguments):
        return JsonSyntax(rules, compact=syntax.compact).arguments(node)
    if isinstance(syntax, QuotedArguments):
        return QuotedSyntax(rules, syntax).arguments(node)
    return TaggedSyntax(rules, syntax).arguments(node)


def write_rules(rules: Mapping[str, str]) -> str:
    return "\n".join(f"{name}: {body}" for name, body in rules.items())


def call_rules(
    tool_format: ToolFormat, literals: Literals, tools: Mapping[str, Arguments], *, lazy: bool, parallel: bool
) -> dict[str, str]:
    """The rule `calls`, with those that it needs. A `lazy` one begins after the format's trigger."""
    starts = (tool_format.call_start, *tool_format.other_starts)
    # The name keeps its quote, or llguidance's greedy lexer could not tell a call from a JSON answer.
    cuts = [re.split(r'(?="\$name)|(?<!")(?=\$name)', start, maxsplit=1) for start in starts]
    rules: dict[str, str] = {}
    names = []
    for index, (name, arguments) in enumerate(tools.items()):
        # A rule has its tool's name, because that shows in llguidance's errors.
        names.append(f"tool_{index}_{re.sub('[^a-z0-9]', '_', name.lower())}")
        heads = dict.fromkeys(_text(tool_format, literals, tail.replace("$name", name)) for _, tail in cuts)
        rules |= {names[-1]: f"({' | '.join(heads)}) {arguments.rule}", **arguments.rules}
    rules["call"] = f"({' | '.join(names)}) {literals.loose(tool_format.call_end)}"
    opening, lead = tool_format.opening, cuts[0][0]
    first_lead = lead
    if lazy and tool_format.trigger in opening:
        opening = opening.partition(tool_format.trigger)[2]
    elif lazy:
        opening, first_lead = "", lead.partition(tool_format.trigger)[2]
    parts = [literals.loose(opening, "\n "), _text(tool_format, literals, first_lead), "call"]
    if parallel and tool_format.separator is not None:
        separator = "\n\n" if tool_format.separator == "\n" else tool_format.separator
        parts.append(f"({literals.loose(separator)} {_text(tool_format, literals, lead)} call)*")
    # Nemotron's template has a line break after the last call.
    ending = tool_format.closing or ("\n" if tool_format.separator == "\n" else "")
    return {"calls": " ".join([*parts, literals.loose(ending)]), **rules}


def _text(tool_format: ToolFormat, literals: Literals, text: str) -> str:
    fields = r'("[^"]*")' if tool_format.is_json_object else r"(\$index|\$id)"
    return " ".join(_FIELDS.get(piece) or literals.loose(piece) for piece in re.split(fields, text) if piece)
