"""Reduces any JSON Schema to the part that a grammar can enforce, and names the rest. Start with `normalize.py`."""
