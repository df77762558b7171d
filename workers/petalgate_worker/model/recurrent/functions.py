"""Our forms of the functions with which transformers' recurrent layers mix tokens.

transformers has no registry for these, as it has for attention. But each of its modeling files calls them by the
same names, so that kernels can replace them. The replacement acts only while one of our steps is running.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from petalgate_worker.model.forward_context import ACTIVE, ForwardContext, Scan


def _causal_conv1d(
    context: ForwardContext,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: object,
) -> Tensor:
    """From [1, channels, tokens] to the same."""
    silu = activation in ("silu", "swish")
    result = context.convolve(hidden_states[0].T, weight, bias, silu=silu).T[None]
    return result if silu or activation is None else ACT2FN[activation](result)


def _delta_rule(
    context: ForwardContext,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, None]:
    """`g` is the log of the decay: one for each head, or in Kimi's form one for each dimension of a key."""
    decays = g.float().exp().view(*beta.shape[1:], -1)
    scan = Scan(query[0], key[0], value[0], decays, beta[0], use_qk_l2norm_in_kernel, query.shape[3] ** -0.5)
    return context.scan(scan)[None].to(query.dtype), None


def _mamba2(
    context: ForwardContext,
    hidden_states: Tensor,
    dt: Tensor,
    decay_rates: Tensor,
    keys: Tensor,
    queries: Tensor,
    *,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **options: Any,
) -> Tensor:
    """The three tensors after `dt` are A, B and C in the paper."""
    x, steps = hidden_states[0].float(), dt[0].float() if dt_bias is None else dt[0].float() + dt_bias
    steps = (functional.softplus(steps) if dt_softplus else steps).clamp(*dt_limit)[..., None]
    result = context.scan(Scan(queries[0], keys[0], x * steps, (steps * decay_rates[:, None]).exp()))
    skip = options.get("D")
    return (result if skip is None else result + x * skip[:, None])[None]


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _causal_conv1d,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
}


def replace_recurrent_functions(model: nn.Module) -> None:
    for name in {type(module).__module__ for module in model.modules()}:
        _replace_in(name)


@functools.cache
def _replace_in(module_name: str) -> None:
    namespace = vars(sys.modules[module_name])
    for name in _FUNCTIONS.keys() & namespace.keys():
        # Unwrapped, it is the torch form. Else the check at start would hand CPU tensors to fla, if that is installed.
        theirs = inspect.unwrap(namespace[name])
        namespace[name] = functools.partial(_dispatch, theirs, _FUNCTIONS[name])


def _dispatch(theirs: Callable[..., Any], ours: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    context = ACTIVE.get(None)
    return ours(context, *args, **kwargs) if context else theirs(*args, **kwargs)
