"""How byte-level BPE cuts text into words. A GGUF file holds only the name of its rule."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    # Each cuts the pieces that the one before it left.
    patterns: tuple[str, ...]
    # A word that is in the vocabulary is one token, whatever the merges say.
    ignore_merges: bool = False
    # For a file that does not say.
    add_bos: bool = False


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    # The first class is ASCII's punctuation.
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)


def _gpt4(number: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    # llama.cpp knows the case of ASCII letters only, and counts the others as both.
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    word = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{word}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_RULES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum": PreTokenizer(
        (_GPT2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(
        (_gpt4(_THREE_DIGITS),), ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe": PreTokenizer((_gpt4(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen megrez kormo stablelm2 hunyuan": PreTokenizer((_gpt4(_DIGIT),)),
    "qwen35": PreTokenizer((_QWEN35,)),
    "glm4 glm5": PreTokenizer((_gpt4(_THREE_DIGITS),), ignore_merges=True),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
    "tekken pixtral": PreTokenizer((_by_case(_DIGIT),), ignore_merges=True, add_bos=True),
    "gpt-4o llama4 minimax-m2": PreTokenizer((_by_case(_THREE_DIGITS, f"(?:{_CONTRACTION})?"),)),
}
PRE_TOKENIZERS = {name: rule for names, rule in _RULES.items() for name in names.split()}
