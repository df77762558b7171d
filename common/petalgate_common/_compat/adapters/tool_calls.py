"""The release's description of a call format, in Lark, with the grammar and the parser that take it."""

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from petalgate.chat.grammar.json_output import schema_text
from petalgate.chat.grammar.lark import lark_string
from petalgate.chat.parsing.output_parser import OutputParser, ReasoningMode
from petalgate.chat.tools import Tool
from petalgate.pool.request import Constraint
from petalgate_common.chat_formats.registry import TOOL_FORMATS
from petalgate_proto.v1 import worker_pb2 as pb


@dataclass(frozen=True)
class CallFormat:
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


HERMES = CallFormat(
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
FORMATS = {
    pb.CALL_FORMAT_HERMES: HERMES,
    pb.CALL_FORMAT_LLAMA3: _LLAMA3,
    pb.CALL_FORMAT_MISTRAL: _MISTRAL,
    pb.CALL_FORMAT_MISTRAL_ARGS: _MISTRAL_ARGS,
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

    def terminal(text: str) -> str:
        # llguidance lets no literal match a control token.
        return f"<[{markers[text]}]>" if text in markers else lark_string(text) if text else ""

    def call(tool: Tool, rule: str) -> str:
        head = form.before_name + tool.name + form.after_name
        # Split as JSON is, or llguidance's greedy lexer could not tell a call from a JSON answer.
        pieces = re.findall(r'"[^"]*"|\[ARGS\]|[^"\[]+', head)
        return " ".join([*map(terminal, pieces), rule, terminal(form.after_arguments)])

    def grammar(loose: bool) -> str:
        def arguments(tool: Tool) -> str:
            if forced or tool.strict:
                return schema_text(tool.enforced_schema)
            # OpenAI takes any schema for such a tool, so one that we cannot follow must not end the chat.
            return schema_text({"type": "object"} if loose else tool.enforced_schema, lenient=True)

        # A rule has its tool's name, because that shows in llguidance's errors.
        named = {
            f"tool_{i}_{re.sub('[^a-z0-9]', '_', tool.name.lower())}": tool for i, tool in enumerate(tools)
        }
        more = f"({form.separator} call)*" if several and form.separator else ""
        begin = "begin" if form.marker and not lazy else ""
        rules = [
            f"start: {begin} {form.opening} call {more} {form.closing}",
            "call: " + " | ".join(call(tool, rule) for rule, tool in named.items()),
            *(f"{rule}: %json {arguments(tool)}" for rule, tool in named.items()),
        ]
        if form.marker:
            rules += [f"begin: {terminal(form.marker)}", f"end: {terminal('</tool_call>')}"]
        if otherwise and not forced:
            rules[0] += " | answer"
            rules.append(f"answer: %json {otherwise.text}")
        return "\n".join(rules)

    fallback = "" if forced else grammar(loose=True)
    trigger = form.marker if lazy else ""
    return Constraint("grammar", grammar(loose=False), trigger, uncut=True, fallback_grammar=fallback)


class ReplyParser(OutputParser):
    def __init__(
        self,
        reasoning: ReasoningMode,
        form: CallFormat | None = None,
        names: Collection[str] = (),
        *,
        several: bool = True,
    ) -> None:
        today = None
        if form and form.before_name:
            today = replace(TOOL_FORMATS["hermes"], trigger=form.marker)
        elif form:
            starts = [f"{form.marker}$name{middle}[ARGS]" for middle in ("", "[CALL_ID]$id")]
            today = replace(
                TOOL_FORMATS["mistral-args"],
                trigger=form.marker,
                call_start=starts[0],
                other_starts=(starts[1],),
            )
        super().__init__(reasoning, today, names, parallel=several)
