"""Turns requests into packed steps, and hidden states into tokens and text."""
