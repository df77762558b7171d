"""Multi-head latent attention (MLA), in the absorbed form: the cache holds the latent, never keys or values.

A head's key is [K @ latent, rotary part] and its value is V @ latent. So the query is multiplied by K instead, all
heads attend to [latent, rotary part] as to one shared key and value, and V is applied to the result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from petalgate_worker.model.block_formats import FLOAT_FORMATS, PackedWeight
from petalgate_worker.model.kernels.matmul import grouped_matmul_for


class LatentProjection(nn.Module):
    """Stands in for `kv_b_proj`. Its `forward` only keeps the latent, for the attention call that follows."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.weight = attention.kv_b_proj.weight
        self._rows, self._rank = self.weight.shape
        self._key_dim, self._value_dim = attention.qk_nope_head_dim, attention.v_head_dim
        self._latent = torch.empty(0)
        # Until `load`, they give only the right shapes.
        self._keys: Callable[[Tensor], Tensor] = lambda x: x.new_zeros(*x.shape[:2], self._rank)
        self._values: Callable[[Tensor], Tensor] = lambda x: x.new_zeros(*x.shape[:2], self._value_dim)

    def load(self, weight: Tensor) -> None:
        by_head = weight.view(-1, self._key_dim + self._value_dim, self._rank)
        self._keys = _per_head(by_head[:, : self._key_dim].transpose(1, 2).contiguous())
        self._values = _per_head(by_head[:, self._key_dim :].contiguous())
        del self.weight

    def forward(self, latent: Tensor) -> Tensor:
        self._latent = latent
        return latent.new_zeros(()).expand(*latent.shape[:-1], self._rows)

    def absorb(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """The query and the one key in the latent's space. All four are [1, heads, tokens, dim]."""
        absorbed = self._keys(query[0, :, :, : self._key_dim].transpose(0, 1)).transpose(0, 1)
        latent = self._latent.reshape(1, 1, -1, self._rank)
        return (
            torch.cat((absorbed[None], query[..., self._key_dim :]), 3),
            torch.cat((latent, key[:, :1, :, self._key_dim :]), 3),
        )

    def expand(self, attended: Tensor) -> Tensor:
        return self._values(attended[0, :, :, : self._rank])[None]


def _per_head(matrices: Tensor) -> Callable[[Tensor], Tensor]:
    """The product of [tokens, heads, columns] with [heads, rows, columns]."""
    packed = (
        [[PackedWeight.from_floats(each)] for each in matrices] if matrices.dtype in FLOAT_FORMATS else []
    )
    if not packed or not (kernel := grouped_matmul_for(packed)):
        return lambda x: torch.einsum("thc,hrc->thr", x, matrices.to(x.dtype))
    heads = torch.arange(len(matrices))
    return lambda x: kernel(x, heads.repeat(len(x))).unflatten(0, x.shape[:2])
