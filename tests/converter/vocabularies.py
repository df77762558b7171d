"""Tiny vocabularies with the published pre-tokenizers. Their merges cross words, so a wrong cut changes the ids."""

import json

import tokenizers
import transformers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.support.models import CHATML, CONTROLS

VOCAB_SIZE = 512
TEXTS = [
    "I'M sure we've 1234567 camelCase/\npaths.py(x)!!\n\n",
    "  two  spaces \n\tand cafe\u0301 \u0928\u092e\u0938\u094d\u0924\u0947",
    "\u4f60\u597dab\u3072\u3089 $3.50+HTTPServer's \U0001f338",
]
# The converter looks these up in GLM's vocabulary.
_GLM_CONTROLS = ["[gMASK]", "<|user|>", "<|endoftext|>", "<|observation|>"]

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_WORDS = [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"]
_O200K = [*(f"{word}{_ENDINGS}?" for word in _WORDS), r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES]
# For each pre-tokenizer its steps, and for each step the alternatives of its pattern.
_PATTERNS = {
    "qwen2": [[_ENDINGS, _LEAD + r"\p{L}+", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES]],
    "qwen35": [[_ENDINGS, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES]],
    "glm4": [[_ENDINGS, _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES]],
    "pixtral": [[*_WORDS, r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES]],
    **{name: [_O200K] for name in ("gpt-4o", "llama4", "minimax-m2")},
    "deepseek-v3": [
        [r"\p{N}{1,3}"],
        ["[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"],
        [
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
            r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
            r" ?[\p{P}\p{S}]+[\r\n]*",
            _SPACES,
        ],
    ],
}


def make_vocabulary(name):
    backend = _gemma4() if name == "gemma4" else _byte_level(name)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        extra_special_tokens=["<|im_start|>"],
        bos_token="<s>",
        eos_token="<|im_end|>",
        chat_template=CHATML,
    )


def _byte_level(name):
    backend = tokenizers.Tokenizer(models.BPE(ignore_merges=name in ("glm4", "pixtral")))
    as_bytes = backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    controls = [*CONTROLS, *(_GLM_CONTROLS if name == "glm4" else [])]
    options = {"special_tokens": controls, "initial_alphabet": as_bytes.alphabet(), "show_progress": False}
    backend.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=VOCAB_SIZE, **options))
    steps = [pre_tokenizers.Split(Regex("|".join(step)), "isolated") for step in _PATTERNS[name]]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, as_bytes])
    backend.decoder = decoders.ByteLevel()
    if name.startswith("qwen"):
        backend.normalizer = normalizers.NFC()
    return backend


def _gemma4():
    """The last text is left to the byte tokens. The converter does not pad this vocabulary."""
    trained = tokenizers.Tokenizer(models.BPE())
    trained.normalizer = normalizers.Replace(" ", "\u2581")
    trained.train_from_iterator(TEXTS[:-1], trainers.BpeTrainer(show_progress=False))
    learned = json.loads(trained.to_str())["model"]
    pieces = [*CONTROLS, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    pieces += [f"<unused{index}>" for index in range(len(pieces), VOCAB_SIZE)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    merges = list(map(tuple, learned["merges"]))
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = trained.normalizer
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(CONTROLS)
    return backend
