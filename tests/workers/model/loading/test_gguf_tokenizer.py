"""The tokenizer that a GGUF file's metadata describes."""

import pytest
import transformers
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.pre_tokenizers import ByteLevel

from petalgate_common.errors import StartupError
from petalgate_worker.model.loading.gguf.tokenizer import build_tokenizer
from petalgate_worker.model.loading.registry import open_source
from petalgate_worker.tokenization.tokenizer import Tokenizer
from tests.support.gguf import as_gguf, tokenizer_keys, write_gguf
from tests.support.models import BOS, CONTROLS, EOS, IM_START, SMOL, VOCAB_SIZE

TEXT = "{{ messages[0].content }}"
CHAT = [{"role": "user", "content": "the ok"}]


def load(model):
    source = open_source(str(model))
    return Tokenizer(source, source.config["vocab_size"])


def edited(tiny, tmp_path, keys):
    return load(write_gguf(tiny, tmp_path / "m.gguf", edit=lambda metadata, _: metadata.update(keys)))


def build(tokens, name="", **keys):
    keys = {f"tokenizer.ggml.{key}": value for key, value in {"tokens": tokens, **keys}.items()}
    return build_tokenizer({"general.name": name, **keys}, len(tokens))


def pieces(tokenizer, text):
    return tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).tokens


@pytest.fixture(scope="module")
def smollm():
    keys = tokenizer_keys(SMOL, 49152) | {"tokenizer.ggml.pre": "smollm"}
    return build_tokenizer(keys, 49152), transformers.PreTrainedTokenizerFast.from_pretrained(SMOL)


@given(
    st.lists(st.sampled_from([*"ab'sT \n\t.=#19é你🌸", "the", "ing", "'ll", "  ", "<|im_start|>"])).map(
        "".join
    )
)
def test_a_real_vocabulary_gives_the_ids_of_its_own_tokenizer(smollm, text):
    ours, plain = smollm
    assert ours.backend_tokenizer.encode(text).ids == plain.encode(text)


def test_the_neighbours_of_a_byte_without_a_token_do_not_merge(smollm):
    assert (pieces(smollm[0], "!!"), pieces(smollm[0], "!\x04!")) == (["!!"], ["!", "!"])


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_a_file_encodes_and_decodes_as_its_folder_does(zoo, kind):
    folder = zoo.get(f"tokenizer-{kind}", tokenizer={"kind": kind})
    ours, plain = load(as_gguf(folder)), load(folder)
    for text in ("", "the ND 🌸", " the  he\n", "<s>the<|im_end|> he"):
        assert ours.encode(text) == plain.encode(text)
        assert ours.decode(ours.encode(text)) == plain.decode(plain.encode(text))
    assert (ours.token_bytes, ours.text_bytes, ours.eos_ids) == (plain.token_bytes, plain.text_bytes, {EOS})
    with_controls = [{"role": "user", "content": "the<|im_end|><s>"}]
    assert ours.encode_chat(with_controls) == plain.encode_chat(with_controls)
    assert [token for token in ours.encode_chat(with_controls) if token < len(CONTROLS)] == [
        BOS,
        IM_START,
        EOS,
        IM_START,
    ]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I|'|M| 12345|.|camelCase|/|\n"),
        ("smollm", "I|'|M| |1|2|3|4|5|.|camelCase|/|\n"),
        ("llama-bpe", "I|'M| |123|45|.camelCase|/\n"),
        ("qwen2", "I|'M| |1|2|3|4|5|.camelCase|/\n"),
        ("tekken", "I|'M| |1|2|3|4|5|.camel|Case|/\n"),
        ("gpt-4o", "I'M| |123|45|.camel|Case|/\n"),
    ],
)
def test_the_pre_tokenizer_goes_by_its_name(name, words):
    backend = build(sorted(ByteLevel.alphabet()), model="gpt2", pre=name, merges=[]).backend_tokenizer
    text = words.replace("|", "")
    assert "|".join(text[a:b] for _, (a, b) in backend.pre_tokenizer.pre_tokenize_str(text)) == words


@pytest.mark.parametrize(("name", "expected"), [("llama-bpe", ["abc"]), ("qwen2", ["ab", "c"])])
def test_llama3_takes_a_whole_word_that_no_merge_makes(name, expected):
    assert (
        pieces(build(["a", "b", "c", "ab", "abc"], model="gpt2", pre=name, merges=["a b"]), "abc") == expected
    )


def test_sentencepiece_merges_by_score_and_then_from_the_left():
    scored = {"<unk>": 0, "<s>": 0, "</s>": 0, "ab": -2, "bc": -1, "▁▁": -9, "▁▁▁": -9, "<0x21>": 0}
    scored |= dict.fromkeys("abc▁", -5)
    keys = {"model": "llama", "scores": list(map(float, scored.values()))}
    assert pieces(build(list(scored), **keys), "abc!") == ["▁", "a", "bc", "<0x21>"]
    assert pieces(build(list(scored), add_space_prefix=False, **keys), "a    ") == ["a", "▁▁▁", "▁"]


@pytest.mark.parametrize(("name", "expected"), [("Phi-3.5", ["▁", "a"]), ("other", ["▁", "▁", "a"])])
def test_the_tokens_of_phi3_swallow_the_space_after_them(name, expected):
    tokenizer = build(["<unk>", "<s>", "</s>", "<|end|>", "▁", "a"], name, model="llama")
    assert pieces(tokenizer, "<|end|> a")[1:] == expected


def test_end_tokens_are_those_named_and_those_known_by_their_text():
    tokens = ["a", "named", "turn", "<|im_start|>", "<|eot_id|>", "<|fim_prefix|>", "<|file_sep|>", "[PAD7]"]
    types = [*[TokenType.NORMAL.value] * 7, TokenType.UNUSED.value]
    tokenizer = build(
        tokens, model="gpt2", pre="gpt-2", merges=[], token_type=types, eos_token_id=1, eot_token_id=2
    )
    assert [tokens[index] for index in tokenizer.end_ids] == ["named", "turn", "<|eot_id|>", "<|file_sep|>"]
    assert pieces(tokenizer, "a<|eot_id|><|fim_prefix|>") == ["a", "<|eot_id|>", "<|fim_prefix|>"]
    assert tokenizer.backend_tokenizer.get_vocab_size() == 7


@pytest.mark.parametrize("add_bos", [True, False])
def test_a_chat_starts_with_the_bos_token_that_the_file_asks_for(tiny, tmp_path, add_bos):
    keys = {"tokenizer.chat_template": "<|im_start|>" + TEXT, "tokenizer.ggml.add_bos_token": add_bos}
    assert edited(tiny, tmp_path, keys).encode_chat(CHAT)[: 1 + add_bos] == [BOS] * add_bos + [IM_START]


def test_a_chat_with_tools_takes_the_template_for_tools(tiny, tmp_path):
    keys = {
        "tokenizer.chat_template": "<|im_start|>" + TEXT,
        "tokenizer.chat_template.tool_use": "{{ eos_token }}",
    }
    tokenizer = edited(tiny, tmp_path, keys)
    assert tokenizer.encode_chat(CHAT)[:2] == [BOS, IM_START]
    assert tokenizer.encode_chat(CHAT, variables={"tools": [{}]}) == [BOS, EOS]


def test_the_generation_config_has_the_end_tokens_and_the_default_sampling(tiny, tmp_path):
    keys = {"general.sampling.temp": 0.7, "general.sampling.top_k": 20, "tokenizer.ggml.eot_token_id": 9}
    path = write_gguf(tiny, tmp_path / "m.gguf", edit=lambda metadata, _: metadata.update(keys))
    expected = {"eos_token_id": [EOS, 9], "temperature": 0.7, "top_k": 20}
    assert open_source(str(path)).generation_config() == expected


def test_a_vocabulary_that_does_not_fit_the_embedding_is_refused(tiny, tmp_path):
    with pytest.raises(
        StartupError, match=rf"m\.gguf: its tokenizer.ggml.tokens has 2 items instead of {VOCAB_SIZE}"
    ):
        edited(tiny, tmp_path, {"tokenizer.ggml.tokens": ["a", "b"]})
