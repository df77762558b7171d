"""Writes a transformers folder as a GGUF file, in the layout that llama.cpp's converter gives it."""

import json
import math
import re

import gguf
import numpy as np
import torch
import transformers
from filelock import FileLock

from tests.support.families import RELEASED_FAMILIES

_ARCHITECTURES = {"gemma3_text": "gemma3", "mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
# GGUF has no key for a window in some of Qwen2's layers, for a dense layer among experts, or for Gemma's scale.
_EXPRESSIBLE = {
    "qwen2": {"use_sliding_window": False},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "gemma3_text": {"query_pre_attn_scalar": 16},
}
GGUF_FAMILIES = {
    name: given | _EXPRESSIBLE.get(name, {}) for name, given in RELEASED_FAMILIES.items() if name != "gemma3"
}


def family_folder(zoo, name):
    """A model of that family which a GGUF file can describe in full."""
    return zoo.get(f"gguf-{name}" if name in _EXPRESSIBLE else f"family-{name}", **GGUF_FAMILIES[name])


def as_gguf(folder, kind="F32"):
    """The folder's model with every matrix in one type. It is written once, beside the folder."""
    path = folder.with_name(f"{folder.name}-{kind}.gguf")
    with FileLock(f"{path}.lock"):
        if not path.exists():
            write_gguf(folder, path.with_suffix(".draft"), kind).rename(path)
    return path


def mixed_gguf(zoo):
    """A model wide enough for super-blocks, with the types of a Q4_K_M file."""
    folder = zoo.get("super-blocks", hidden_size=256, intermediate_size=256)
    path = folder.with_name("super-blocks-Q4_K_M.gguf")
    with FileLock(f"{path}.lock"):
        if not path.exists():
            types = {"ffn_down": "Q6_K", "attn_output": "Q5_0", "token_embd": "Q8_0"}
            write_gguf(folder, path, lambda name: types.get(name.split(".")[-2], "Q4_K"))
    return path


def write_gguf(folder, path, types="F32", edit=None, **writer_options):
    """`types` is a type's name, or a function from a matrix's GGUF name to one.

    `edit(metadata, tensors)` may change the two dicts first. The tensors are float32 arrays then.
    `writer_options` go to `gguf.GGUFWriter`, such as `split_max_tensors`.
    """
    metadata, tensors = gguf_contents(folder)
    if edit:
        edit(metadata, tensors)
    return write_raw(path, metadata, tensors, types, **writer_options)


def gguf_contents(folder):
    """The metadata and the tensors, for `write_raw`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    architecture = _ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    keys, tensors = _model_keys(model)
    metadata = {"general.architecture": architecture, **{f"{architecture}.{k}": v for k, v in keys.items()}}
    return metadata | tokenizer_keys(folder, model.config.vocab_size), tensors | _tensors(model, architecture)


def read_raw(path):
    """A file's metadata and its tensors in float32, for `write_raw`."""
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {each.name: gguf.dequantize(each.data, each.tensor_type) for each in reader.tensors}


def write_changed(contents, path, changes):
    """`changes` has keys and tensors by name. None removes one."""
    metadata, tensors = map(dict, contents)
    for name, value in changes.items():
        target = tensors if name in tensors or isinstance(value, np.ndarray) else metadata
        target[name] = value
        if value is None:
            del target[name]
    return str(write_raw(path, metadata, tensors))


def writer_with(path, metadata, **writer_options):
    metadata = dict(metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **writer_options)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    return writer


def write_raw(path, metadata, tensors, types="F32", **writer_options):
    writer = writer_with(path, metadata, **writer_options)
    for name, values in tensors.items():
        wanted = "F32" if values.ndim == 1 else types(name) if callable(types) else types
        kind = gguf.GGMLQuantizationType[wanted]
        writer.add_tensor(name, _encode(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _encode(values, kind):
    """The gguf package cannot write the K and IQ types. They get random blocks of about the same magnitude."""
    try:
        return gguf.quantize(values, kind)
    except NotImplementedError:
        generator = np.random.default_rng(int(np.abs(values).sum() * 1000))
        return random_blocks(values.shape, kind, values.std(), generator)


def random_blocks(shape, kind, deviation, generator):
    """The bytes of a tensor of that type whose weights have the mean 0 and that standard deviation."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(0, 256, (math.prod(shape) // block_size, block_bytes), dtype=np.uint8)
    # Where a block has its float16 scales.
    start, count = {"Q2_K": (80, 2), "Q3_K": (108, 1), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208, 1)}.get(
        kind.name, (0, 1)
    )

    def with_scale(scale):
        # The second scale is that of the minimums. This one centres the weights on zero.
        scales = [scale, scale * {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}.get(kind.name, 0)][:count]
        blocks[:, start : start + 2 * count] = np.array(scales, np.float16).view(np.uint8)
        return blocks

    unscaled = gguf.dequantize(with_scale(1.0)[:4096], kind).std()
    return with_scale(deviation / unscaled).reshape(*shape[:-1], -1)


def _model_keys(model):
    """The architecture's keys, and the tensors of its rope factors."""
    config, tensors = model.config, {}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    rotated = int(config.head_dim * rope.get("partial_rotary_factor", 1))
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "rope.dimension_count": rotated,
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        "expert_count": getattr(config, "num_local_experts", None),
        "expert_used_count": getattr(config, "num_experts_per_tok", None),
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
        "final_logit_softcapping": getattr(config, "final_logit_softcapping", None),
    }
    if config.model_type == "gemma3_text":
        keys["attention.sliding_window_pattern"] = [
            kind == "sliding_attention" for kind in config.layer_types
        ]
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    elif rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, rotated, 2) / rotated)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy()
    elif rope["rope_type"] == "longrope":
        original = rope["original_max_position_embeddings"]
        growth = math.log(config.max_position_embeddings / original, original)
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + growth)
        for length in ("long", "short"):
            tensors[f"rope_factors_{length}.weight"] = np.array(rope[f"{length}_factor"], np.float32)
    return {key: value for key, value in keys.items() if value is not None}, tensors


def _tensors(model, architecture):
    config = model.config
    (known,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    tensors = {}
    # A tied head is not among them.
    for name, parameter in model.named_parameters():
        values = parameter.data
        if stacked := re.fullmatch(r"model\.layers\.(\d+)\.mlp\.experts\.(\w+)_proj", name):
            parts = stacked[2].split("_")
            for part, rows in zip(parts, values.chunk(len(parts), 1), strict=True):
                tensors[f"blk.{stacked[1]}.ffn_{part}_exps.weight"] = rows
            continue
        if architecture == "llama" and re.search(r"\.[qk]_proj\.", name):
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            values = values + 1
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    return {name: values.contiguous().numpy() for name, values in tensors.items()}


def tokenizer_keys(folder, vocab_size):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    tokens, types = [f"[PAD{index}]" for index in range(vocab_size)], [gguf.TokenType.UNUSED] * vocab_size
    for text, index in described["model"]["vocab"].items():
        byte = re.fullmatch("<0x..>", text)
        tokens[index], types[index] = text, gguf.TokenType.BYTE if byte else gguf.TokenType.NORMAL
    for added in described["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]], types[added["id"]] = added["content"], kind
    keys = {
        "tokens": tokens,
        "token_type": [int(kind) for kind in types],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": tokenizer.encode("") == [tokenizer.bos_token_id],
    }
    if described["model"]["byte_fallback"]:
        keys |= {"model": "llama", "scores": [-float(index) for index in range(vocab_size)]}
    else:
        keys |= {
            "model": "gpt2",
            "pre": "gpt-2",
            "merges": [" ".join(m) for m in described["model"]["merges"]],
        }
    template = {"tokenizer.chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template
