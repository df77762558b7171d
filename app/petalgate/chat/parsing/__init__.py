"""Splits a reply's text into reasoning, content and tool calls as it arrives. Start with `output_parser.py`."""
