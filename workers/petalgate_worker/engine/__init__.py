"""Turns requests into batched steps, and hidden states into tokens. Start with `engine.py`."""
