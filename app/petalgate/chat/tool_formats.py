"""The ways in which models write a tool call, and the grammar that makes a call fit its tool."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from petalgate.api.structure import Schema, literal, schema_text
from petalgate.pool.request import Constraint
from petalgate_proto.v1 import worker_pb2 as pb


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    strict: bool = False


@dataclass(frozen=True)
class CallFormat:
    """A reply of calls is `marker opening CALL (separator CALL)* closing`. The last three parts are Lark."""

    marker: str
    opening: str
    # The text around a call's name and after its arguments.
    before_name: str
    after_name: str
    after_arguments: str
    # Empty where the model makes one call at a time.
    separator: str
    closing: str = ""
    # Mistral's templates insist on nine letters and digits.
    short_ids: bool = False

    def call_id(self, source: str) -> str:
        digest = hashlib.sha256(source.encode()).hexdigest()
        return digest[:9] if self.short_ids else f"call_{digest[:24]}"


_NAME, _ARGUMENTS, _BRACE = '{"name": "', '", "arguments": ', "}"
HERMES = CallFormat(
    "<tool_call>", '"\\n"?', _NAME, _ARGUMENTS, _BRACE, '"\\n" end "\\n" begin "\\n"', '"\\n" end'
)
FORMATS = {
    pb.CALL_FORMAT_HERMES: HERMES,
    pb.CALL_FORMAT_LLAMA3: CallFormat("", "", _NAME, '", "parameters": ', _BRACE, ""),
    pb.CALL_FORMAT_MISTRAL: CallFormat(
        "[TOOL_CALLS]", '" "? "["', _NAME, _ARGUMENTS, _BRACE, '", "', '"]"', True
    ),
    pb.CALL_FORMAT_MISTRAL_ARGS: CallFormat("[TOOL_CALLS]", "", "", "[ARGS]", "", "begin", short_ids=True),
}


def call_constraint(
    form: CallFormat,
    markers: Mapping[str, int],
    tools: Sequence[Tool],
    *,
    forced: bool,
    several: bool,
    otherwise: Constraint | None,
) -> Constraint | None:
    """Unless the call is `forced`, the reply may instead be free text, or the JSON of `otherwise`."""
    lazy = not forced and otherwise is None
    if lazy and not form.marker:
        return None

    def spelt(text: str) -> str:
        # llguidance lets no literal match a control token.
        return f"<[{markers[text]}]>" if text in markers else literal(text) if text else ""

    def head(tool: Tool) -> str:
        # Cut as JSON is, or llguidance's greedy lexer could not tell a call from a JSON answer.
        pieces = re.findall(r'"[^"]*"|\[ARGS\]|[^"\[]+', form.before_name + tool.name + form.after_name)
        return " ".join(map(spelt, pieces))

    def grammar(loose: bool) -> str:
        def arguments(tool: Tool) -> str:
            if forced or tool.strict:
                return schema_text(_as_object(tool.parameters))
            # OpenAI takes any schema for such a tool, so one that we cannot follow must not end the chat.
            return schema_text({"type": "object"} if loose else _as_object(tool.parameters), lenient=True)

        # The name shows in llguidance's errors.
        named = {
            f"tool_{i}_{re.sub('[^a-z0-9]', '_', tool.name.lower())}": tool for i, tool in enumerate(tools)
        }
        more = f"({form.separator} call)*" if several and form.separator else ""
        rules = [
            f"start: {'begin' if form.marker and not lazy else ''} {form.opening} call {more} {form.closing}",
            "call: "
            + " | ".join(
                f"{head(tool)} {rule} {spelt(form.after_arguments)}" for rule, tool in named.items()
            ),
            *(f"{rule}: %json {arguments(tool)}" for rule, tool in named.items()),
        ]
        if form.marker:
            rules += [f"begin: {spelt(form.marker)}", f"end: {spelt('</tool_call>')}"]
        if otherwise and not forced:
            rules[0] += " | answer"
            rules.append(f"answer: %json {otherwise.text}")
        return "\n".join(rules)

    fallback = "" if forced else grammar(loose=True)
    return Constraint(
        "grammar", grammar(loose=False), form.marker if lazy else "", uncut=True, fallback_grammar=fallback
    )


def _as_object(parameters: Schema) -> Schema:
    takes_nothing = parameters.get("properties") == {} and not parameters.get("required")
    return {**({"additionalProperties": False} if takes_nothing else {}), **parameters, "type": "object"}
