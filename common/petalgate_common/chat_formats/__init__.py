"""How each family of models writes tool calls and reasoning. Start with `spec.py` and `registry.py`.

A worker finds its model's formats and fits chats to the template. The gateway makes grammars and parsers from them.
"""
