"""The constraint on a chat's whole reply: its calls, its answer, and what the model writes around them."""

import dataclasses
from collections.abc import Mapping

from llguidance import gbnf_to_lark, regex_to_lark

from petalgate.chat.grammar.lark import Literals
from petalgate.chat.grammar.raw_strings import ANY_TEXT
from petalgate.chat.grammar.tool_calls import Arguments, any_arguments, call_rules, write_rules
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.request import Constraint
from petalgate_common.chat_formats.spec import ReasoningFormat, ToolFormat

# Where nothing marks a call, any reply that does not begin as one.
_NO_CALL = r"/\s*[^\s{](?s:.*)/"


@dataclasses.dataclass(frozen=True)
class ReplyGrammar:
    tool_format: ToolFormat
    reasoning: ReasoningFormat
    markers: Mapping[str, int]
    # The template writes calls in this format, so the model may begin one on a new line.
    native: bool

    def answer(self, output: Constraint) -> Constraint:
        if not self.reasoning.answer_start:
            return output
        rules = write_rules({"start": self._framed(answer=True), "answer": _as_rule(output)})
        return Constraint("grammar", rules, uncut=output.uncut)

    def calls(
        self,
        tools: Mapping[str, Arguments],
        strict: set[str],
        *,
        forced: bool,
        parallel: bool,
        otherwise: Constraint | None,
    ) -> Constraint | None:
        """Unless a call is `forced`, the reply may instead be free text, or the JSON of `otherwise`."""
        trigger, free = self.tool_format.trigger, not forced and otherwise is None
        if free and not trigger and not strict:
            return None
        lazy = free and bool(trigger)

        def grammar(arguments: Mapping[str, Arguments]) -> str:
            rules = call_rules(
                self.tool_format, Literals(self.markers), arguments, lazy=lazy, parallel=parallel
            )
            if lazy:
                return write_rules({"start": f"calls {self._literal(self.reasoning.reply_end)}", **rules})
            answer = {} if forced else {"answer": _as_rule(otherwise) if otherwise else _NO_CALL}
            return write_rules({"start": self._framed(calls=True, answer=not forced), **rules, **answer})

        # Some schemas prove too complex only with the model's vocabulary.
        loose = any_arguments(self.tool_format.arguments, self.markers)
        fallback = grammar({name: each if name in strict else loose for name, each in tools.items()})
        uncut = not free or lazy
        return Constraint(
            "grammar", grammar(tools), trigger if lazy else "", uncut=uncut, fallback_grammar=fallback
        )

    def _framed(self, *, calls: bool = False, answer: bool = False) -> str:
        reasoning = self.reasoning
        start, end = self._literal(reasoning.answer_start), self._literal(reasoning.answer_end)
        thought = ""
        if reasoning.channels:
            # The worker can leave reasoning free only if it opens with one token, or in the prompt.
            marker = Literals(self.markers).split(reasoning.end)[:2][-1]
            text = Literals({}).exact(marker)
            body = f"THOUGHT {self._literal(reasoning.end)}"
            thought = f"({self._literal(reasoning.start)} {body})?"
            definition = f"\nTHOUGHT: {ANY_TEXT} & ~({ANY_TEXT} {text} {ANY_TEXT})"
        else:
            # The prompt may have opened the answer already.
            start, definition = start and f"({start})?", ""
        lead = (
            f"{start} {end}"
            if end
            else r"/\n{1,2}/?"
            if self.native and self.tool_format.trigger and not reasoning.channels
            else ""
        )
        options = [f"{lead} calls"] * calls + [f"{start} answer {end}"] * answer
        return f"{thought} ({' | '.join(options)}) {self._literal(reasoning.reply_end)}{definition}"

    def _literal(self, text: str) -> str:
        return Literals(self.markers).exact(text)


def _as_rule(output: Constraint) -> str:
    if output.kind == "json_schema":
        return f"%json {output.text}"
    if output.kind == "regex":
        return f"/{regex_to_lark(output.text, '')}/"
    try:
        return f"%lark {{\n{gbnf_to_lark.any_to_lark(output.text)}\n}}"
    except Exception as error:
        raise InvalidRequestError(f"cannot compile the grammar: {error}") from error
