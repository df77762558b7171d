"""The formats in which models write a tool call, and the grammar that makes a call fit its tool."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from petalgate.chat.grammar import Schema, lark_string, schema_text
from petalgate.pool.request import Constraint
from petalgate_proto.v1 import worker_pb2 as pb


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    strict: bool = False


@dataclass(frozen=True)
class ToolCallFormat:
    """Tool calls read `marker opening CALL (separator CALL)* closing`.

    `opening`, `separator` and `closing` are Lark, where `begin` is the marker and `end` is "</tool_call>".
    """

    marker: str
    opening: str
    # The text around a call's name and after its arguments.
    before_name: str
    after_name: str
    after_arguments: str
    # Empty where the model makes one call at a time.
    separator: str
    closing: str = ""
    # Mistral's templates insist on ids of nine letters and digits, and on no system turn beside tool results.
    short_ids: bool = False

    def call_id(self, source: str) -> str:
        digest = hashlib.sha256(source.encode()).hexdigest()
        return digest[:9] if self.short_ids else f"call_{digest[:24]}"


HERMES = ToolCallFormat(
    marker="<tool_call>",
    opening='"\\n"?',
    before_name='{"name": "',
    after_name='", "arguments": ',
    after_arguments="}",
    separator='"\\n" end "\\n" begin "\\n"',
    closing='"\\n" end',
)
_LLAMA3 = replace(HERMES, marker="", opening="", after_name='", "parameters": ', separator="", closing="")
_MISTRAL = replace(
    HERMES, marker="[TOOL_CALLS]", opening='" "? "["', separator='", "', closing='"]"', short_ids=True
)
_MISTRAL_ARGS = replace(
    _MISTRAL,
    opening="",
    before_name="",
    after_name="[ARGS]",
    after_arguments="",
    separator="begin",
    closing="",
)
# By the format that a worker recognises in the model's chat template.
TOOL_CALL_FORMATS = {
    pb.CALL_FORMAT_HERMES: HERMES,
    pb.CALL_FORMAT_LLAMA3: _LLAMA3,
    pb.CALL_FORMAT_MISTRAL: _MISTRAL,
    pb.CALL_FORMAT_MISTRAL_ARGS: _MISTRAL_ARGS,
}


def tool_call_constraint(
    call_format: ToolCallFormat,
    markers: Mapping[str, int],
    tools: Sequence[Tool],
    *,
    forced: bool,
    parallel: bool,
    otherwise: Constraint | None,
) -> Constraint | None:
    """Unless the call is `forced`, the reply may instead be free text, or the JSON of `otherwise`."""
    lazy = not forced and otherwise is None
    if lazy and not call_format.marker:
        return None

    def terminal(text: str) -> str:
        # llguidance lets no literal match a control token.
        return f"<[{markers[text]}]>" if text in markers else lark_string(text) if text else ""

    def call(tool: Tool, rule: str) -> str:
        head = call_format.before_name + tool.name + call_format.after_name
        # Split as JSON is, or llguidance's greedy lexer could not tell a call from a JSON answer.
        pieces = re.findall(r'"[^"]*"|\[ARGS\]|[^"\[]+', head)
        return " ".join([*map(terminal, pieces), rule, terminal(call_format.after_arguments)])

    def grammar(loose: bool) -> str:
        def arguments(tool: Tool) -> str:
            if forced or tool.strict:
                return schema_text(_as_object(tool.parameters))
            # OpenAI takes any schema for such a tool, so one that we cannot follow must not end the chat.
            return schema_text({"type": "object"} if loose else _as_object(tool.parameters), lenient=True)

        # A rule has its tool's name, because that shows in llguidance's errors.
        named = {
            f"tool_{i}_{re.sub('[^a-z0-9]', '_', tool.name.lower())}": tool for i, tool in enumerate(tools)
        }
        more = f"({call_format.separator} call)*" if parallel and call_format.separator else ""
        begin = "begin" if call_format.marker and not lazy else ""
        rules = [
            f"start: {begin} {call_format.opening} call {more} {call_format.closing}",
            "call: " + " | ".join(call(tool, rule) for rule, tool in named.items()),
            *(f"{rule}: %json {arguments(tool)}" for rule, tool in named.items()),
        ]
        if call_format.marker:
            rules += [f"begin: {terminal(call_format.marker)}", f"end: {terminal('</tool_call>')}"]
        if otherwise and not forced:
            rules[0] += " | answer"
            rules.append(f"answer: %json {otherwise.text}")
        return "\n".join(rules)

    fallback = "" if forced else grammar(loose=True)
    trigger = call_format.marker if lazy else ""
    return Constraint("grammar", grammar(loose=False), trigger, uncut=True, fallback_grammar=fallback)


def _as_object(parameters: Schema) -> Schema:
    takes_nothing = parameters.get("properties") == {} and not parameters.get("required")
    return {**({"additionalProperties": False} if takes_nothing else {}), **parameters, "type": "object"}
