"""Tiny random models, and plain transformers as the reference."""

import functools
import json
import shutil

import tokenizers
import torch
import transformers
from filelock import FileLock
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROLS = ["<s>", "<|im_end|>", "<|im_start|>"]
BOS, EOS, IM_START = range(3)
VOCAB_SIZE = 320
CONTEXT_LENGTH = 4096
STOCK_TYPES = ("bloom", "falcon")

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def make_tokenizer(kind="byte-level", chat_template=CHATML, markers=(), special_markers=()):
    """Both kinds spell any text from single bytes, know a few longer pieces, and add a BOS."""
    merges = [("o", "k"), ("N", "D"), ("ND", "!"), ("h", "e"), ("t", "he")]
    if kind == "byte-level":
        space, pieces = "Ġ", sorted(pre_tokenizers.ByteLevel.alphabet())
    else:
        space, pieces = "▁", [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"okND!het"]
    merges += [(space, "the"), ("ok", space)]
    vocabulary = {piece: i for i, piece in enumerate([*CONTROLS, *pieces, *(a + b for a, b in merges)])}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=kind != "byte-level"))
    if kind == "byte-level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
        backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens([*CONTROLS, *special_markers])
    backend.add_tokens(list(markers))
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>", chat_template=chat_template
    )


class Zoo:
    """Makes each model once, also when several pytest processes ask for it."""

    def __init__(self, folder):
        self.folder = folder

    def get(self, name="tiny", family="llama", seed=0, shard_size="1GB", tokenizer=None, **config):
        folder = self.folder / name
        with FileLock(self.folder / f"{name}.lock"):
            if not folder.exists():
                draft = self.folder / f"{name}.draft"
                shutil.rmtree(draft, ignore_errors=True)
                model = _random_model(family, seed, config)
                # The hub's BLOOM has no `transformer.` before its names, and stock servers count on that.
                saved = model.transformer if family == "bloom" else model
                saved.save_pretrained(draft, max_shard_size=shard_size)
                make_tokenizer(**(tokenizer or {})).save_pretrained(draft)
                if family in STOCK_TYPES:
                    _backdate_tokenizer(draft)
                draft.rename(folder)
        return folder


def _backdate_tokenizer(folder):
    """Into the form that stock Petals' transformers 4.34 can read too."""
    described = json.loads((folder / "tokenizer.json").read_text())
    described["model"]["merges"] = [" ".join(pair) for pair in described["model"]["merges"]]
    (folder / "tokenizer.json").write_text(json.dumps(described))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _random_model(family, seed, overrides):
    shape = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": CONTEXT_LENGTH,
        # Large enough that a wrong cache changes the tokens.
        "initializer_range": 0.2,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    if family in (*STOCK_TYPES, "gpt2"):
        del shape["intermediate_size"], shape["num_key_value_heads"], shape["head_dim"]
    if family == "bloom":
        del shape["max_position_embeddings"]
    if family == "nemotron_h":
        del shape["num_hidden_layers"]
    shape |= overrides
    if family == "gemma3":
        eyes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        shape = {"text_config": shape, "vision_config": eyes, "initializer_range": 0.2}
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **shape))
    for name, parameter in model.named_parameters():
        # They start as ones and zeros, which would hide one that was never loaded.
        if "norm" in name or "ln_" in name or "bias" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    if family == "gemma4_text":
        model.model.norm.weight.data *= -0.3
        for layer in model.model.layers:
            layer.layer_scalar += 0.1 * torch.randn(1)
    if family == "bloom":
        # Else its tied head would answer every token with that same token.
        model.transformer.word_embeddings_layernorm.weight.data *= -0.3
    if family.startswith(("gemma2", "gemma3")):
        # Likewise. Its norms scale by one plus the weight.
        model.get_decoder().norm.weight.data -= 2
    return model


class Reference:
    def __init__(self, model):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
        # transformers 5.17 chooses SDPA, which ignores the cap.
        if getattr(self.model.config, "attn_logit_softcapping", None):
            self.model.set_attn_implementation("eager")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    @torch.inference_mode()
    def logits(self, token_ids):
        return self.model(torch.tensor([token_ids])).logits[0]

    def greedy(self, token_ids, count):
        """Goes on past an end-of-text token, as `ignore_eos` does."""
        ids = torch.tensor([token_ids])
        options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": -1, "repetition_penalty": 1.0}
        # At longrope's switch, transformers 5.17 drops its cache and then reads only the last token.
        options["use_cache"] = "longrope" not in str(getattr(self.model.config, "rope_parameters", ""))
        return self.model.generate(ids, attention_mask=torch.ones_like(ids), **options)[
            0, len(token_ids) :
        ].tolist()

    def text(self, token_ids):
        return self.tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


reference = functools.cache(Reference)
