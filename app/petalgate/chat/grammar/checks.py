"""Asks llguidance what it can compile. It releases the GIL, and runs a client's regex in bounded time."""

import json

from llguidance import LLMatcher

from petalgate.json_values import Json

_MAX_ERROR_CHARACTERS = 500


def lark_error(grammar: str) -> str:
    """Empty if it compiles."""
    return LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(grammar))[:_MAX_ERROR_CHARACTERS]


def schema_error(text: str) -> str:
    try:
        return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(text))[:_MAX_ERROR_CHARACTERS]
    except ValueError as error:
        return str(error)


def satisfiable(schema: Json) -> bool | None:
    """None if llguidance cannot compile the schema for another reason."""
    error = schema_error(json.dumps(schema))
    # It has no codes for its errors.
    return None if error and not error.startswith("Unsatisfiable") else not error
