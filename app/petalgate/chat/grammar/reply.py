"""The constraint on a chat's whole reply: its calls, its answer, and what the model writes around them."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property

from llguidance import gbnf_to_lark, regex_to_lark

from petalgate.chat.grammar.lark import Literals
from petalgate.chat.grammar.raw_strings import ANY_TEXT, without
from petalgate.chat.grammar.tool_calls import Arguments, any_arguments, call_rules, write_rules
from petalgate.pool.errors import InvalidRequestError
from petalgate.pool.request import Constraint
from petalgate_common.chat_formats.families.harmony import MESSAGE_END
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
        rules = write_rules({**self._start(answer=True), "answer": _as_rule(output)})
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
            rules = call_rules(self.tool_format, self._literals, arguments, lazy=lazy, parallel=parallel)
            if lazy:
                return write_rules({"start": f"calls {self._literal(self.reasoning.reply_end)}", **rules})
            answer = {} if forced else {"answer": _as_rule(otherwise) if otherwise else _NO_CALL}
            return write_rules({**self._start(calls=True, answer=not forced), **rules, **answer})

        # Some schemas prove too complex only with the model's vocabulary.
        loose = any_arguments(self.tool_format.arguments, self.markers)
        fallback = grammar({name: each if name in strict else loose for name, each in tools.items()})
        uncut = not free or lazy
        return Constraint(
            "grammar", grammar(tools), trigger if lazy else "", uncut=uncut, fallback_grammar=fallback
        )

    def _start(self, *, calls: bool = False, answer: bool = False) -> dict[str, str]:
        """The rules for a reply that is calls, or the answer, or either."""
        reasoning = self.reasoning
        opens, closes = self._literal(reasoning.answer_start), self._literal(reasoning.answer_end)
        thought, before_calls, rules = "", "", {}
        if reasoning.channels:
            # A worker can leave reasoning free only if it opens with one token, or in the prompt.
            thought = f"({self._literal(reasoning.start)} THOUGHT {self._literal(reasoning.end)})?"
            rules["THOUGHT"] = f"{ANY_TEXT} & {without(MESSAGE_END)}"
        elif opens:
            # The prompt may have opened the answer already. It stays empty before calls.
            opens = f"({opens})?"
            before_calls = f"{opens} {closes}"
        elif self.native and self.tool_format.trigger:
            before_calls = r"/\n{1,2}/?"
        options = [f"{before_calls} calls"] * calls + [f"{opens} answer {closes}"] * answer
        return {"start": f"{thought} ({' | '.join(options)}) {self._literal(reasoning.reply_end)}", **rules}

    @cached_property
    def _literals(self) -> Literals:
        return Literals(self.markers)

    def _literal(self, text: str) -> str:
        return self._literals.exact(text)


def _as_rule(output: Constraint) -> str:
    if output.kind == "json_schema":
        return f"%json {output.text}"
    if output.kind == "regex":
        return f"/{regex_to_lark(output.text, '')}/"
    try:
        return f"%lark {{\n{gbnf_to_lark.any_to_lark(output.text)}\n}}"
    except Exception as error:
        raise InvalidRequestError(f"cannot compile the grammar: {error}") from error
