"""The prompt that asks a code model for the text between a prefix and a suffix."""

from collections.abc import Collection

# The tokens before the first text, before the second, and after it. In Codestral's, the suffix is the first.
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    ("<PRE>", "<SUF>", "<MID>"),
    ("[SUFFIX]", "[PREFIX]"),
)
# A chat model's files name only the end of a turn, but it ends a filled gap with one of these.
END_TOKENS = (
    *("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|file_separator|>"),
    *("<|repo_name|>", "<EOT>", "▁<EOT>"),
)


def fill_in_tokens(tokens: Collection[str]) -> tuple[str, ...]:
    """Empty if the model has none."""
    return next((each for each in _SPELLINGS if all(token in tokens for token in each)), ())


def fill_in_prompt(tokens: tuple[str, ...], prefix: str, suffix: str) -> str:
    if len(tokens) == 2:
        return tokens[0] + suffix + tokens[1] + prefix
    return tokens[0] + prefix + tokens[1] + suffix + tokens[2]
