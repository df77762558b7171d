"""What llama.cpp's converter does to a tensor's order and values, so that it can be undone."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from petalgate_worker.model.loading.gguf.config.shared import Config

# In these, llama.cpp's rope turns neighbouring rows of Q and K. transformers pairs the two halves of a head.
_PERMUTED = ("llama", "mistral", "mixtral", "nemotron_h")
_QWEN3_5 = ("qwen3_5_text", "qwen3_5_moe_text")
# Their norms scale by one plus their weight, and the file holds that sum.
_SHIFTED_NORMS = ("gemma3_text", "qwen3_next", *_QWEN3_5)


class StoredForm(NamedTuple):
    # As in `PackedWeight`. A vector's rows are its items.
    row_order: torch.Tensor | None = None
    column_order: torch.Tensor | None = None
    # From the stored values to transformers'.
    restore: Callable[[torch.Tensor], torch.Tensor] | None = None


def stored_form(name: str, rows: int, config: Config) -> StoredForm:
    kind, found = config["model_type"], StoredForm()
    if kind in _PERMUTED and re.search(r"\.[qk]_proj\.", name):
        found = StoredForm(row_order=_transposed(rows // config["head_dim"], 2, config["head_dim"] // 2, 1))
    elif kind in _QWEN3_5 and ".linear_attn." in name:
        found = _value_heads(name.partition(".linear_attn.")[2].removesuffix(".weight"), config)
    if name.endswith(".A_log"):
        return found._replace(restore=lambda stored: torch.log(-stored))
    if kind in _SHIFTED_NORMS and name.endswith("norm.weight") and ".linear_attn." not in name:
        return found._replace(restore=lambda stored: stored - 1)
    return found


def qkvz_order(config: Config) -> torch.Tensor:
    """Qwen3-Next has Q, K, V and Z for one key head after another. The file has all of Q, then all of K, and so on."""
    heads, key_rows = config["linear_num_key_heads"], config["linear_key_head_dim"]
    value_rows = config["linear_num_value_heads"] // heads * config["linear_value_head_dim"]
    rows = torch.arange(2 * heads * (key_rows + value_rows), dtype=torch.int32).view(heads, -1)
    return torch.cat([part.flatten() for part in rows.split([key_rows] * 2 + [value_rows] * 2, dim=1)])


def _value_heads(part: str, config: Config) -> StoredForm:
    """transformers has the value heads of one key head side by side. The file cycles through the key heads."""
    heads, size = config["linear_num_key_heads"], config["linear_value_head_dim"]
    repeats = config["linear_num_value_heads"] // heads
    if repeats == 1 or part == "norm":
        return StoredForm()
    if part == "out_proj":
        return StoredForm(column_order=_transposed(1, heads, repeats, size))
    if part in ("in_proj_qkv", "conv1d"):
        return StoredForm(_transposed(1, heads, repeats, size, 2 * heads * config["linear_key_head_dim"]))
    return StoredForm(_transposed(1, heads, repeats, size if part == "in_proj_z" else 1))


@functools.cache
def _transposed(count: int, outer: int, inner: int, size: int, unmoved: int = 0) -> torch.Tensor:
    """The order that swaps the middle dimensions of [count, outer, inner, size], after `unmoved` first rows."""
    rows = torch.arange(unmoved + count * outer * inner * size, dtype=torch.int32)
    return torch.cat(
        (rows[:unmoved], rows[unmoved:].view(count, outer, inner, size).transpose(1, 2).flatten())
    )
