"""Models of published shapes with random weights, for a machine that cannot download the real ones."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import decoders

from benchmarks.report import RESULTS
from tests.support.gguf import random_blocks, tokenizer_keys, writer_with
from tests.support.models import BOS, EOS, SMOL, make_tokenizer

_Shapes = dict[str, tuple[int, ...]]
_HIDDEN = 2048
_Type = gguf.GGMLQuantizationType


def make(blocks: int) -> str:
    """The folder of a model of Llama 3 8B's shape. Only one block is in memory at a time."""
    folder = RESULTS / f"random-8b-{blocks}"
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        config = transformers.LlamaConfig(
            vocab_size=128256,
            hidden_size=4096,
            intermediate_size=14336,
            num_hidden_layers=blocks,
            num_attention_heads=32,
            num_key_value_heads=8,
            max_position_embeddings=8192,
            bos_token_id=BOS,
            eos_token_id=EOS,
        )
        config.save_pretrained(folder)
        tokenizer = make_tokenizer()
        # A token without text would send no event.
        tokenizer.add_tokens([f"w{number}x" for number in range(len(tokenizer), config.vocab_size)])
        tokenizer.save_pretrained(folder)
        with torch.device("meta"):
            shapes = transformers.LlamaForCausalLM(config).state_dict()
        files = {name: "-".join(name.split(".")[:3]) + ".safetensors" for name in shapes}
        for file in set(files.values()):
            tensors = {name: _random(shapes[name].shape) for name in files if files[name] == file}
            save_file(tensors, folder / file, {"format": "pt"})
        index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return str(folder)


def _random(shape: torch.Size) -> torch.Tensor:
    return (torch.ones(shape) if len(shape) == 1 else torch.empty(shape).uniform_(-0.03, 0.03)).bfloat16()


def qwen3_moe_gguf(blocks: int = 8) -> Path:
    """Qwen3-30B-A3B's shape at Q4_K_M. Made once."""
    keys = {
        "context_length": 40960,
        "feed_forward_length": 6144,
        "rope.freq_base": 1e6,
        **_attention_keys(heads=32, kv_heads=4, size=128),
        **_expert_keys(count=128, width=768),
    }
    block = _attention(4096, 4096, 512, size=128) | _experts(128, 768) | {"ffn_norm.weight": (_HIDDEN,)}
    return _write(f"random-qwen3-30b-a3b-{blocks}", "qwen3moe", keys, 151936, [block] * blocks)


def qwen3_5_moe_gguf(blocks: int = 8) -> Path:
    """Qwen3.5-35B-A3B's shape at Q4_K_M: three gated delta nets, then attention, and so on. Made once."""
    if blocks % 4:
        raise ValueError(f"Qwen3.5's layers come in fours, and {blocks} is no multiple of 4")
    keys = {
        "context_length": 262144,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 32,
        "ssm.inner_size": 4096,
        "expert_shared_feed_forward_length": 512,
        **_attention_keys(heads=16, kv_heads=2, size=256),
        **_expert_keys(count=256, width=512),
    }
    delta_net: _Shapes = {
        "attn_qkv.weight": (8192, _HIDDEN),
        "attn_gate.weight": (4096, _HIDDEN),
        "ssm_alpha.weight": (32, _HIDDEN),
        "ssm_beta.weight": (32, _HIDDEN),
        "ssm_conv1d.weight": (8192, 4),
        "ssm_a": (32,),
        "ssm_dt.bias": (32,),
        "ssm_norm.weight": (128,),
        "ssm_out.weight": (_HIDDEN, 4096),
    }
    experts = _experts(256, 512) | {
        "post_attention_norm.weight": (_HIDDEN,),
        "ffn_gate_inp_shexp.weight": (_HIDDEN,),
        "ffn_gate_shexp.weight": (512, _HIDDEN),
        "ffn_up_shexp.weight": (512, _HIDDEN),
        "ffn_down_shexp.weight": (_HIDDEN, 512),
    }
    # Half of Q's rows are the gate of the attention's output.
    four = [*[delta_net | experts] * 3, _attention(8192, 4096, 512, size=256) | experts]
    return _write(f"random-qwen3.5-35b-a3b-{blocks}", "qwen35moe", keys, 248320, four * (blocks // 4))


def _attention_keys(heads: int, kv_heads: int, size: int) -> dict[str, int]:
    keys = {"head_count": heads, "head_count_kv": kv_heads, "key_length": size, "value_length": size}
    return {f"attention.{key}": value for key, value in keys.items()}


def _expert_keys(count: int, width: int) -> dict[str, int]:
    return {"expert_count": count, "expert_used_count": 8, "expert_feed_forward_length": width}


def _attention(q_rows: int, width: int, kv_rows: int, size: int) -> _Shapes:
    return {
        "attn_q.weight": (q_rows, _HIDDEN),
        "attn_k.weight": (kv_rows, _HIDDEN),
        "attn_v.weight": (kv_rows, _HIDDEN),
        "attn_q_norm.weight": (size,),
        "attn_k_norm.weight": (size,),
        "attn_output.weight": (_HIDDEN, width),
    }


def _experts(count: int, width: int) -> _Shapes:
    return {
        "ffn_gate_inp.weight": (count, _HIDDEN),
        "ffn_gate_exps.weight": (count, width, _HIDDEN),
        "ffn_up_exps.weight": (count, width, _HIDDEN),
        "ffn_down_exps.weight": (count, _HIDDEN, width),
    }


def _write(
    name: str, architecture: str, keys: Mapping[str, Any], vocab_size: int, blocks: list[_Shapes]
) -> Path:
    """Writes random quantised blocks straight into the file. Only one tensor is in memory at a time."""
    path = RESULTS / f"{name}-Q4_K_M.gguf"
    if path.exists():
        return path
    keys = {
        "block_count": len(blocks),
        "embedding_length": _HIDDEN,
        "attention.layer_norm_rms_epsilon": 1e-6,
        **keys,
    }
    metadata = {
        "general.architecture": architecture,
        "general.file_type": int(gguf.LlamaFileType.MOSTLY_Q4_K_M),
        **{f"{architecture}.{key}": value for key, value in keys.items()},
        **_tokenizer(vocab_size),
    }
    table = (vocab_size, _HIDDEN)
    shapes: _Shapes = {"output.weight": table, "output_norm.weight": (_HIDDEN,), "token_embd.weight": table}
    for index, block in enumerate(blocks):
        shapes |= {
            f"blk.{index}.{key}": shape for key, shape in {"attn_norm.weight": (_HIDDEN,), **block}.items()
        }
    kinds = {key: _q4_k_m_type(key, shape, len(blocks)) for key, shape in shapes.items()}
    RESULTS.mkdir(exist_ok=True)
    draft, generator = path.with_suffix(".part"), np.random.default_rng(0)
    writer = writer_with(draft, metadata)
    for key, shape in shapes.items():
        stored = gguf.quant_shape_to_byte_shape(shape, kinds[key])
        writer.add_tensor_info(key, stored, np.dtype(np.uint8), math.prod(stored), kinds[key])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for key, shape in shapes.items():
        values = _random_tensor(key, shape, kinds[key], generator)
        if key == "output.weight":
            # The logit 0 gives a control token, such as the end token, a chance of about 3 in 10 million.
            values[np.array(metadata["tokenizer.ggml.token_type"]) != gguf.TokenType.NORMAL] = 0
        writer.write_tensor_data(values)
    writer.close()
    return draft.rename(path)


def _q4_k_m_type(name: str, shape: tuple[int, ...], blocks: int) -> gguf.GGMLQuantizationType:
    """What `llama-quantize` chooses for the tensors of these two models."""
    if len(shape) == 1 or name.endswith(("ffn_gate_inp.weight", "ssm_conv1d.weight")):
        return _Type.F32
    if any(part in name for part in ("attn_v.", "attn_qkv.", "ffn_down")):
        index, eighth = int(name.split(".")[1]), blocks // 8
        if index < eighth or index >= 7 * blocks // 8 or (index - eighth) % 3 == 2:
            return _Type.Q6_K
    return _Type.Q6_K if name == "output.weight" else _Type.Q4_K


def _random_tensor(
    name: str, shape: tuple[int, ...], kind: gguf.GGMLQuantizationType, generator: np.random.Generator
) -> Any:
    if name.endswith("norm.weight"):
        return np.ones(shape, np.float32)
    if name.endswith("ssm_a"):
        return -generator.uniform(0.01, 1.0, shape).astype(np.float32)
    deviation = shape[-1] ** -0.5
    if name == "token_embd.weight":
        deviation = 1.0
    elif name == "output.weight":
        deviation *= 2.5
    elif any(part in name for part in ("attn_output", "ssm_out", "ffn_down")):
        # Layers that add little leave each token's hidden state its own, so that the routers use every expert.
        deviation *= 0.25
    if kind == _Type.F32:
        return generator.normal(0, deviation, shape).astype(np.float32)
    return random_blocks(shape, kind, deviation, generator)


def _tokenizer(vocab_size: int) -> dict[str, Any]:
    """SmolLM2's for ASCII text, so that prompts have their usual length. Every other token is a made-up word.

    A token without text would send no event, and llama-server aborts a stream at a part of a character.
    """
    keys: dict[str, Any] = tokenizer_keys(SMOL, vocab_size) | {"tokenizer.ggml.pre": "smollm"}
    tokens, types, decoder = (
        keys["tokenizer.ggml.tokens"],
        keys["tokenizer.ggml.token_type"],
        decoders.ByteLevel(),
    )
    for index, token in enumerate(tokens):
        if types[index] == gguf.TokenType.UNUSED or not decoder.decode([token]).isascii():
            tokens[index], types[index] = f"\u0120w{index}x", int(gguf.TokenType.NORMAL)
    known, merges = set(tokens), keys["tokenizer.ggml.merges"]
    return keys | {"tokenizer.ggml.merges": [merge for merge in merges if merge.replace(" ", "") in known]}
