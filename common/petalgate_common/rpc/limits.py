"""The largest request that a worker accepts. The gateway's own limits can be raised up to these."""

MAX_CHOICES = 4096
MAX_STOP_STRINGS = 1024
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 256
MAX_BIASED_TOKENS = 4096
MAX_TOP_LOGPROBS = 20
MAX_GRAMMAR_CHARACTERS = 2**23


def context_length_error(prompt_tokens: int, max_tokens: int | None, context_length: int) -> str | None:
    """Why the request cannot fit, if it cannot. Clients look for the first four words."""
    if prompt_tokens + (1 if max_tokens is None else max_tokens) <= context_length:
        return None
    reply = "a reply" if max_tokens is None else f"max_tokens of {max_tokens}"
    return f"prompt is too long: {prompt_tokens} tokens plus {reply} exceed the context length of {context_length}"
