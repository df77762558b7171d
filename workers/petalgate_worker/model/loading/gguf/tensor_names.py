"""Where a GGUF file keeps each of transformers' tensors, and the check that it holds those and no others."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from petalgate_worker.model.loading.gguf.config import Config
from petalgate_worker.model.loading.gguf.header import TensorInfo
from petalgate_worker.model.loading.gguf.metadata import UnsupportedError

_EXPERT = re.compile(r"(.+\.experts)\.(\d+)(\..+)")
# In the llama architecture, rope turns neighbouring rows of Q and K. transformers pairs the two halves of a head.
_PERMUTED = ("llama", "mistral", "mixtral")


class Location(NamedTuple):
    stored_name: str
    # That of the whole stored tensor.
    stored_shape: tuple[int, ...]
    # As transformers has it.
    shape: tuple[int, ...]
    # Counted through all experts, or through Q, K and V where they are one tensor. A vector's rows are its items.
    first_row: int = 0
    permuted: bool = False


def _whole(stored_name: str, *shape: int) -> Location:
    return Location(stored_name, shape, shape)


class TensorNames:
    def __init__(self, config: Config, tensors: Mapping[str, TensorInfo]) -> None:
        table = config["vocab_size"], config["hidden_size"]
        head = "token_embd" if config["tie_word_embeddings"] else "output"
        self._locations = {
            "model.embed_tokens.weight": _whole("token_embd.weight", *table),
            "model.norm.weight": _whole("output_norm.weight", config["hidden_size"]),
            "lm_head.weight": _whole(f"{head}.weight", *table),
        }
        for index in range(config["num_hidden_layers"]):
            joined = f"blk.{index}.attn_qkv.weight" in tensors
            for name, location in (*_attention(config, joined), *_feed_forward(config), *_norms(config)):
                stored_name = f"blk.{index}.{location.stored_name}"
                self._locations[f"model.layers.{index}.{name}"] = location._replace(stored_name=stored_name)

    def locate(self, name: str) -> Location | None:
        if not (expert := _EXPERT.fullmatch(name)):
            return self._locations.get(name)
        first = self._locations.get(expert[1] + expert[3])
        return first and first._replace(first_row=int(expert[2]) * first.shape[0])

    def check(self, tensors: Mapping[str, TensorInfo], already_read: set[str]) -> None:
        shapes = {location.stored_name: location.stored_shape for location in self._locations.values()}
        for name, shape in shapes.items():
            require_tensor(tensors, name, shape)
        if extra := sorted(tensors.keys() - shapes.keys() - already_read):
            raise UnsupportedError(
                f"it has the tensor {extra[0]}, which could change the model's output and is not supported"
            )


def require_tensor(tensors: Mapping[str, TensorInfo], name: str, shape: tuple[int, ...]) -> None:
    if name not in tensors:
        raise UnsupportedError(f"it lacks the tensor {name}")
    if tensors[name].shape != shape:
        raise UnsupportedError(
            f"its tensor {name} has the shape {list(tensors[name].shape)}, and its metadata implies {list(shape)}"
        )


def _attention(config: Config, joined: bool) -> Iterator[tuple[str, Location]]:
    kind, hidden = config["model_type"], config["hidden_size"]
    q_rows, kv_rows = (
        config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads")
    )
    all_rows = q_rows + 2 * kv_rows
    yield "self_attn.o_proj.weight", _whole("attn_output.weight", hidden, q_rows)
    if kind == "phi3":
        yield "self_attn.qkv_proj.weight", _whole("attn_qkv.weight", all_rows, hidden)
        return
    columns: dict[str, tuple[int, ...]] = {"weight": (hidden,)}
    if config.get("attention_bias"):
        yield "self_attn.o_proj.bias", _whole("attn_output.bias", hidden)
    if config.get("attention_bias") or kind == "qwen2":
        columns["bias"] = ()
    for part, first_row, rows in (("q", 0, q_rows), ("k", q_rows, kv_rows), ("v", q_rows + kv_rows, kv_rows)):
        for suffix, rest in columns.items():
            location = _whole(f"attn_{part}.{suffix}", rows, *rest)
            if joined:
                location = Location(f"attn_qkv.{suffix}", (all_rows, *rest), location.shape, first_row)
            permuted = kind in _PERMUTED and part != "v"
            yield f"self_attn.{part}_proj.{suffix}", location._replace(permuted=permuted)
        if part != "v" and kind in ("gemma3_text", "olmo2", "qwen3", "qwen3_moe"):
            size = rows if kind == "olmo2" else config["head_dim"]
            yield f"self_attn.{part}_norm.weight", _whole(f"attn_{part}_norm.weight", size)


def _feed_forward(config: Config) -> Iterator[tuple[str, Location]]:
    hidden, width = config["hidden_size"], config.get("moe_intermediate_size") or config["intermediate_size"]
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    if config["model_type"] == "phi3":
        yield "mlp.gate_up_proj.weight", _whole("ffn_up.weight", 2 * width, hidden)
        yield "mlp.down_proj.weight", _whole("ffn_down.weight", hidden, width)
    elif experts := config.get("num_local_experts"):
        yield "mlp.gate.weight", _whole("ffn_gate_inp.weight", experts, hidden)
        for part, shape in shapes.items():
            yield (
                f"mlp.experts.{part}_proj.weight",
                Location(f"ffn_{part}_exps.weight", (experts, *shape), shape),
            )
    else:
        for part, shape in shapes.items():
            yield f"mlp.{part}_proj.weight", _whole(f"ffn_{part}.weight", *shape)
            if config.get("mlp_bias"):
                yield f"mlp.{part}_proj.bias", _whole(f"ffn_{part}.bias", shape[0])


def _norms(config: Config) -> Iterator[tuple[str, Location]]:
    after = {"post_attention": "post_attention_norm", "post_feedforward": "post_ffw_norm"}
    names = {
        "gemma3_text": {"input": "attn_norm", "pre_feedforward": "ffn_norm", **after},
        "olmo2": after,
    }.get(config["model_type"], {"input": "attn_norm", "post_attention": "ffn_norm"})
    for name, stored in names.items():
        yield f"{name}_layernorm.weight", _whole(f"{stored}.weight", config["hidden_size"])
