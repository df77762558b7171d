"""Structured output, by grammars."""
