"""Anthropic's Messages API: its parser and its encoder."""
