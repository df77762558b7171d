"""Builds a tokenizer from a GGUF file's metadata. It gives llama.cpp's token ids and end tokens."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from petalgate_worker.model.loading.gguf.metadata import Metadata, UnsupportedError
from petalgate_worker.model.loading.gguf.pre_tokenizers import PRE_TOKENIZERS

_log = logging.getLogger(__name__)

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_SPACE = "\u2581"

# A file names at most three end tokens, so llama.cpp finds the others by their text.
_END_TEXTS = (
    *("</s>", "<eos>", "<EOT>", "_<EOT>", "[EOS]", "[EOT]", "[e~[", "<end_of_turn>", "<end_of_utterance>"),
    *("<turn|>", "<|call|>", "<|calls|>", "<|end|>", "<|end_of_text|>", "<|endoftext|>", "<|eom_id|>"),
    *("<|eot|>", "<|eot_id|>", "<|flush|>", "<|ifm|im_end|>", "<|im_end|>", "<|return|>", "<|tool_response>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
# The fill-in-the-middle tokens, for a file that does not name them. Those of `_FIM_ENDS` also end a reply.
_FIM_TEXTS = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <\uff5cfim\u2581begin\uff5c> <PRE> \u2581<PRE>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <\uff5cfim\u2581hole\uff5c> <SUF> \u2581<SUF>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <\uff5cfim\u2581end\uff5c> <MID> \u2581<MID>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_FIM_ENDS = ("fim_pad", "fim_rep", "fim_sep")
_OLD_FIM_KEYS = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_DEFAULT_IDS = {"llama": {"bos": 1, "eos": 2, "unknown": 0}, "gpt2": {"bos": 11, "eos": 11}, "gemma4": {}}
_TEMPLATE_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


@dataclass
class GgufTokenizer:
    """What the engine uses of a transformers tokenizer. A real one would copy the vocabulary twice more."""

    backend_tokenizer: Tokenizer
    chat_template: str | dict[str, str] | None
    special_tokens_map: dict[str, str]
    bos_token_id: int | None
    eos_token_id: int | None
    end_ids: list[int]
    # llama.cpp starts a chat with the BOS token even if the template has none, and some templates count on it.
    chat_start: str

    def get_chat_template(self, tools: object = None) -> str | None:
        if not isinstance(self.chat_template, dict):
            return self.chat_template
        return self.chat_template["default" if tools is None else "tool_use"]


def check_tokenizer(values: Mapping[str, Any]) -> None:
    """Refuses what `build_tokenizer` does not know, without reading the vocabulary."""
    keys = Metadata(values, "tokenizer.ggml.")
    kind = keys.get("model", str)
    if kind not in _DEFAULT_IDS:
        raise UnsupportedError(f"its tokenizer is {kind!r:.60}, and only gemma4, gpt2 and llama are known")
    if kind == "gpt2" and (name := keys.get("pre", str, "default")) not in PRE_TOKENIZERS:
        raise UnsupportedError(
            f"its pre-tokenizer is {name!r:.60}, which is not known, so its token ids would be wrong"
        )
    if kind == "gpt2" and keys.get("metaspace.prepend_scheme", str, "never") != "never":
        raise keys.unsupported("metaspace.prepend_scheme")
    if keys.raw("suppress_tokens", []) != []:
        raise keys.unsupported("suppress_tokens")
    for key in ("tokens", *([] if kind == "llama" else ["merges"])):
        if key not in keys:
            raise UnsupportedError(f"it lacks the key tokenizer.ggml.{key}")


def build_tokenizer(values: Mapping[str, Any], vocab_size: int) -> GgufTokenizer:
    keys = Metadata(values, "tokenizer.ggml.")
    kind = keys.get("model", str)
    tokens: list[str] = keys.array("tokens", (str,), vocab_size)
    types = keys.array("token_type", (int,), vocab_size) if "token_type" in keys else [_NORMAL] * vocab_size
    # The rows that only pad the embedding stand for no text.
    used = next((index + 1 for index in reversed(range(vocab_size)) if types[index] != _UNUSED), 0)
    vocabulary = dict(zip(tokens, range(used), strict=False))
    named = _named_ids(keys, kind, vocab_size)
    end_ids, control_ids = _end_and_control_ids(named, vocabulary)
    for index in control_ids:
        types[index] = _CONTROL

    if kind == "llama":
        backend, add_bos = _sentencepiece(keys, vocabulary, types), True
    elif kind == "gemma4":
        backend, add_bos = _with_byte_fallback(keys, vocabulary, _merges(keys, vocabulary), False), True
    else:
        backend, add_bos = _byte_level(keys, vocabulary)
    model_name = Metadata(values).get("general.name", str, "")
    backend.add_tokens(_added_tokens(tokens, types, model_name))
    before = [named["bos"]] if keys.get("add_bos_token", bool, add_bos) and "bos" in named else []
    after = [named["eos"]] if keys.get("add_eos_token", bool, False) and "eos" in named else []
    backend.post_processor = processors.TemplateProcessing(
        single=["bos"] * len(before) + ["$A"] + ["eos"] * len(after),
        special_tokens=[
            {"id": name, "ids": ids, "tokens": [tokens[index] for index in ids]}
            for name, ids in (("bos", before), ("eos", after))
        ],
    )
    return GgufTokenizer(
        backend,
        _chat_template(Metadata(values, "tokenizer.")),
        {name: tokens[named[key]] for key, name in _TEMPLATE_NAMES.items() if key in named},
        named.get("bos"),
        named.get("eos"),
        sorted(end_ids),
        "".join(tokens[index] for index in before),
    )


def _named_ids(keys: Metadata, kind: str, vocab_size: int) -> dict[str, int]:
    """As in llama.cpp, an id outside the vocabulary counts as absent."""
    named = {name: index for name, index in _DEFAULT_IDS[kind].items() if index < vocab_size}
    names = [(name, name) for name in (*_TEMPLATE_NAMES, "eot", "eom", *_FIM_TEXTS)]
    for name, key in [*names, *_OLD_FIM_KEYS.items()]:
        if 0 <= (index := keys.get(f"{key}_token_id", int, -1)) < vocab_size:
            named[name] = index
    return named


def _end_and_control_ids(named: dict[str, int], vocabulary: dict[str, int]) -> tuple[set[int], set[int]]:
    """The end tokens, and the tokens that are control tokens whatever type the file gives them."""
    by_text = {text: vocabulary[text] for text in _END_TEXTS if text in vocabulary}
    # In the Harmony and Solar formats, <|end|> only closes one message of a reply.
    if by_text.keys() & {"<|call|>", "<|calls|>"} and by_text.keys() & {"<|return|>", "<|flush|>"}:
        by_text.pop("<|end|>", None)
    if "<|tool_response>" in by_text:
        by_text.pop("</s>", None)
    inferred = {
        name: vocabulary[text]
        for name, texts in _FIM_TEXTS.items()
        for text in reversed(texts.split())
        if name not in named and text in vocabulary
    }
    ends = {index for name, index in (named | inferred).items() if name in ("eos", "eot", "eom", *_FIM_ENDS)}
    return {*ends, *by_text.values()}, {*inferred.values(), *by_text.values()}


def _added_tokens(tokens: list[str], types: list[int], model_name: str) -> list[AddedToken]:
    # Phi-3's tokens swallow the white space after them. The file does not say so; llama.cpp goes by the name.
    phi3 = bool(re.search("phi-?3", model_name.lower()))
    return [
        AddedToken(
            text,
            special=kind != _USER_DEFINED,
            normalized=False,
            rstrip=phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for text, kind in zip(tokens, types, strict=True)
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and text
    ]


def _merges(keys: Metadata, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    halves = (merge.partition(" ") for merge in keys.array("merges", (str,)))
    # Some files list merges of pieces that are not in their vocabulary, which `tokenizers` refuses.
    return [(a, b) for a, _, b in halves if a in vocabulary and b in vocabulary and a + b in vocabulary]


def _byte_level(keys: Metadata, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether it adds a BOS token by default."""
    if "pre" not in keys:
        _log.warning("the GGUF file names no pre-tokenizer, which may harm its replies; convert it again")
    rule = PRE_TOKENIZERS[keys.get("pre", str, "default")]
    backend = Tokenizer(models.BPE(vocabulary, _merges(keys, vocabulary), ignore_merges=rule.ignore_merges))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    # A byte with no token is dropped, and its neighbours must not merge across it.
    if missing := sorted(set(pre_tokenizers.ByteLevel.alphabet()) - vocabulary.keys()):
        steps.append(pre_tokenizers.Split(Regex(f"[{re.escape(''.join(missing))}]"), "removed"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    if keys.get("normalizer.nfc", bool, False):
        backend.normalizer = normalizers.NFC()
    return backend, rule.add_bos


def _sentencepiece(keys: Metadata, vocabulary: dict[str, int], types: list[int]) -> Tokenizer:
    """SentencePiece joins the two neighbours that make the token of the highest score. That is BPE."""
    scores = keys.array("scores", (float, int), len(types)) if "scores" in keys else [0] * len(types)
    # Among equal scores it goes from the left, so a piece that has begun to grow goes on before another starts.
    ranked = sorted(
        (-scores[index], -len(text), text)
        for text, index in vocabulary.items()
        if types[index] not in (_UNKNOWN, _CONTROL)
    )
    merges = [
        (text[:cut], text[cut:])
        for _, _, text in ranked
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]
    return _with_byte_fallback(keys, vocabulary, merges, True)


def _with_byte_fallback(
    keys: Metadata, vocabulary: dict[str, int], merges: list[tuple[str, str]], prefix_by_default: bool
) -> Tokenizer:
    """BPE over the characters of the whole text, in which a character without a token is spelled in bytes."""
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    encoding = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get("add_space_prefix", bool, prefix_by_default):
        encoding.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", 1, 0))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)
    return backend


def _chat_template(keys: Metadata) -> str | dict[str, str] | None:
    default, for_tools = keys.get("chat_template", str, ""), keys.get("chat_template.tool_use", str, "")
    return {"default": default or for_tools, "tool_use": for_tools} if for_tools else default or None
