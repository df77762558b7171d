"""Makes a config narrow and its windows short, and leaves everything else as it is, the number of layers too."""

import math
import re
from typing import Any

VOCAB_SIZE = 128
# Sequences of a few dozen tokens go past it.
WINDOW = 20

_WIDTH = 64
_HEADS = re.compile(
    r"(num_attention_heads|n_heads?|num_heads|(decoder_)?attention_heads|num_decoder_attention_heads)"
)
_HIDDEN = re.compile(
    r"(attention_)?hidden_size|n_embd|d_model|embed_dim|word_embed_proj_dim|embedding_size|mamba_headdim"
)
# Whatever config has them, these sizes and counts are cut down to the given value.
_CAPS = {
    r".*vocab_size.*": VOCAB_SIZE,
    r".*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size).*|n_inner|dff": _WIDTH,
    r".*lora_rank|moe_latent_size": _WIDTH,
    r"sliding_window.*|attention_chunk_size|window_size|original_max_position_embeddings|floor_scale": WINDOW,
    r".*logit_softcapping|.*logits_soft_cap": 2.0,
    r"num_experts_per_tok(en)?|top_k_experts|moe_topk|moe_top_k|moe_k|top_k": 2,
}
_EXPERTS = r"(moe_)?num_(local_|routed_)?experts|n_routed_experts"
# Groups of counts that must stay multiples of one another.
_HEAD_GROUPS = (
    r"(?!linear_).*(attention_heads|key_value_heads|kv_heads)|n_heads?|num_heads",
    r"linear_num_(key_|value_)?heads",
)
_TOKEN_ID = re.compile(r".*_token_id|.*_token_index")


def shrink(config: dict[str, Any], *, keep_heads: bool = False) -> dict[str, Any]:
    """Takes and gives what a config.json holds. With `keep_heads`, the hidden size and the heads stay too."""
    shrunk = _cap(config)
    if not keep_heads:
        _fewer_heads(shrunk)
    return shrunk


def _cap(config: dict[str, Any]) -> dict[str, Any]:
    groups = config.get("n_group") or config.get("num_expert_group") or 1
    caps = _CAPS | {_EXPERTS: max(8, 2 * groups)}

    def capped(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _cap(value)
        if _TOKEN_ID.fullmatch(key):
            return value and 0
        cap = next((cap for pattern, cap in caps.items() if re.fullmatch(pattern, key)), math.inf)
        return _map_numbers(value, lambda number: type(number)(cap) if number > cap else number)

    return {key: capped(key, value) for key, value in config.items()}


def _fewer_heads(config: dict[str, Any]) -> None:
    """Keeps the size of a head, on which rotary settings depend, and whether heads share their keys."""
    places = [config, *_nested(config)]
    before = _head_count(config)
    for group in _HEAD_GROUPS:
        keys = [(place, key) for place in places for key in place if re.fullmatch(group, str(key))]
        counts: set[int] = set()
        for place, key in keys:
            _map_numbers(place[key], counts.add)
        # The lowest count becomes 2, unless it is 1, and each higher one twice the one before.
        ladder = {count: 2 ** (rank + (min(counts) > 1)) for rank, count in enumerate(sorted(counts))}
        if all(new <= old for old, new in ladder.items()):
            for place, key in keys:
                place[key] = _map_numbers(place[key], ladder.__getitem__)
    after = _head_count(config)
    for key in filter(_HIDDEN.fullmatch, config) if before else ():
        config[key] = _map_numbers(
            config[key], lambda size: (_WIDTH if size % before else size // before) * after
        )
    _fit_mamba(config)


def _head_count(config: dict[str, Any]) -> int:
    return next(
        (value for key, value in config.items() if _HEADS.fullmatch(key) and isinstance(value, int)), 0
    )


def _fit_mamba(config: dict[str, Any]) -> None:
    """Mamba 2's heads must add up to a multiple of the hidden size."""
    if "expand" in config and "n_groups" in config:
        config["n_groups"] = min(config["n_groups"], 2)
    for groups, heads, head_dim in (
        ("n_groups", "mamba_num_heads", None),
        ("mamba_n_groups", "mamba_n_heads", "mamba_d_head"),
    ):
        if config.get(heads):
            config[groups], config[heads] = min(config.get(groups) or 1, 2), 4
        if config.get(heads) and head_dim:
            if config.get("mamba_d_ssm"):
                config["mamba_d_ssm"] = 4 * _WIDTH
            config[head_dim] = (
                config.get("mamba_d_ssm") or config["mamba_expand"] * config["hidden_size"]
            ) // 4


def _nested(config: dict[str, Any]) -> list[dict[str, Any]]:
    inner = [value for value in config.values() if isinstance(value, dict)]
    return [each for value in inner for each in (value, *_nested(value))]


def _map_numbers(value: Any, function: Any) -> Any:
    """A setting may be a list, with a value for each layer."""
    if isinstance(value, list):
        return [_map_numbers(each, function) for each in value]
    return (
        function(value)
        if isinstance(value, int | float) and not isinstance(value, bool) and value > 0
        else value
    )
