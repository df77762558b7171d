"""Runs a skeleton on a few tokens and records a `Trace`. No product with a weight is computed."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface

from petalgate_worker.model.attention.interface import ATTENTION_NAME, attention
from petalgate_worker.model.forward_context import ACTIVE, ForwardContext, Scan
from petalgate_worker.model.kv_cache.spec import KVCacheSpec
from petalgate_worker.model.layers.experts import StackedExperts
from petalgate_worker.model.rows import Row
from petalgate_worker.model.tracing.chains import ModuleCalls, identify
from petalgate_worker.model.tracing.masks import Window, read_window
from petalgate_worker.model.tracing.shell import Arguments, Shell, call_layer, find_layers
from petalgate_worker.model.tracing.skeleton import DenseLinear, stored_tensors
from petalgate_worker.model.tracing.trace import LayerTrace, Segment, Trace

_TRACING_NAME = "petalgate_tracing"
# No other dimension of a model is likely to have this size.
_TOKENS = 11
_MAX_REASONS = 3
# The arguments of the attention interface that we honour, and those that do not change its result.
_KNOWN_OPTIONS = {
    *("attention_mask", "scaling", "sliding_window", "softcap", "s_aux"),
    *("dropout", "position_ids", "position_embeddings", "cache_position", "is_causal", "deterministic"),
}
_MATMUL = (torch.matmul, torch.bmm, Tensor.matmul, Tensor.__matmul__)
_SOFTMAX = (nn.functional.softmax, torch.softmax, Tensor.softmax)


class TraceError(Exception):
    """Not even the embedding and the head can be told apart from the layers."""


@torch.inference_mode(False)
def trace_model(skeleton: Any) -> Trace:
    """Leaves the skeleton set to use our attention function."""
    if not (path := find_layers(skeleton)):
        raise TraceError("it has no list of layers")
    shell = Shell(skeleton, path)
    tracer = _Tracer(skeleton, path, ModuleCalls(shell.model))
    skeleton.config._attn_implementation = _TRACING_NAME
    try:
        with torch.no_grad(), tracer.activate(), tracer:
            logits = shell.logits(tracer.token_ids, tracer.positions[None], tracer.run_layer)
    except TraceError:
        raise
    except Exception as error:
        cause = f"its forward pass fails on a packed step ({type(error).__name__}: {error!s:.200})"
        raise TraceError(tracer.trace.refusal or cause) from error
    skeleton.config._attn_implementation = ATTENTION_NAME
    trace = tracer.finish(logits)
    for name in trace.dense:
        if type(owner := skeleton.get_submodule(name.rpartition(".")[0])) is nn.Linear:
            owner.__class__ = DenseLinear
    return trace


class _Tracer(ForwardContext, TorchFunctionMode):
    """Sees every torch call. A tensor depends on the weights exactly if it holds a NaN."""

    def __init__(self, skeleton: Any, path: str, calls: ModuleCalls) -> None:
        TorchFunctionMode.__init__(self)
        self.rows, self.positions = [Row(0, 0, _TOKENS, _TOKENS)], torch.arange(_TOKENS)
        self.token_ids = torch.ones(1, _TOKENS, dtype=torch.int64)
        self.trace = Trace(path)
        self._calls = calls
        self._last_result = self.token_ids, identify(self.token_ids)
        self._reasons: dict[str, None] = {}
        self._layers = skeleton.get_submodule(path)
        self._names: dict[int, list[str]] = defaultdict(list)
        for prefix, module in skeleton.named_modules(remove_duplicate=False):
            for name, tensor in stored_tensors(module):
                self._names[id(tensor)].append(f"{prefix}.{name}".lstrip("."))
        # The layer that each tensor comes from.
        self._origins = WeakIdKeyDictionary()
        # These go by a tensor's id or address, and keep the tensor alive.
        self._windows: dict[int, tuple[Tensor, Window | None]] = {}
        self._keys: dict[int, tuple[Tensor, int]] = {}
        self._inputs: dict[int, tuple[Tensor, Segment]] = {}

    def run_layer(self, index: int, arguments: Arguments) -> Any:
        key: int | str = 0 if 0 in arguments else "hidden_states"
        hidden, segments = arguments[key], self.trace.segments
        if index != len(self.trace.layers):
            raise TraceError("it runs its layers more than once, or out of order")
        if not index:
            segments.append(Segment(0, hidden.shape[2:]))
            self.trace.embedding_chain = self._calls.chain(self._last_result[1], identify(hidden))
        if hidden.shape != (1, _TOKENS, *segments[0].shape):
            raise TraceError(f"the hidden states before layer {index} are not one vector for each token")
        if self.trace.head:
            raise TraceError(f"it uses {min(self.trace.head)} between its layers")
        layer = LayerTrace(key, needs=index)
        self.trace.layers.append(layer)
        for name, value in arguments.items():
            if name != key and value is not None:
                self._record_input(layer, name, value)
        if any(name.endswith("indexer") for name, _ in self._layers[index].named_modules()):
            self._refuse(
                "an indexer with a cache of its own picks the keys that it attends to (sparse attention)"
            )
        self.layer = index
        arguments[key] = torch.full(hidden.shape, torch.nan)
        result = call_layer(self._layers[index], arguments)
        for experts in self._layers[index].modules():
            if isinstance(experts, StackedExperts):
                layer.experts_per_token = experts.last_choices // _TOKENS
                layer.widest = max(layer.widest, layer.experts_per_token * experts.width)
        self.layer = None
        layer.outputs = 0 if isinstance(result, Tensor) else len(result)
        hidden = result[0] if layer.outputs else result
        self._last_result = hidden, identify(hidden)
        return result

    def finish(self, logits: Tensor) -> Trace:
        trace = self.trace
        if not trace.layers:
            raise TraceError("it runs none of its layers")
        trace.vocab_size = logits.shape[-1]
        trace.head_chain = self._calls.chain(self._last_result[1], identify(logits))
        if not any(layer.kv or layer.state_size for layer in trace.layers):
            self._refuse("its layers do not call transformers' attention interface")
        return trace

    def attend_heads(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor | None, options: Mapping[str, Any]
    ) -> Tensor:
        traced, mask = self.trace.layers[layer], options["attention_mask"]
        for name, given in options.items():
            if name not in _KNOWN_OPTIONS and given is not None and given is not False:
                self._refuse(f"its attention takes `{name}`, which Petalgate's lacks")
        window = self._window(mask) if mask is not None else Window(options.get("sliding_window"))
        if traced.kv:
            self._refuse("its layers attend more than once")
        if key.shape[2] != _TOKENS or query.shape[2] != _TOKENS:
            self._refuse("its attention does not have one key for each token")
        width = key.shape[3] if value is None else value.shape[3]
        traced.heads = query.shape[1]
        # A latent is padded to whole vectors, for the kernel.
        dim = -(-width // 16) * 16 if value is None else max(key.shape[3], width)
        traced.kv = KVCacheSpec(key.shape[1], dim, torch.float32, *window, value is None)
        _, source = self._keys.setdefault(id(key), (key, layer))
        if source != layer and self.trace.layers[source].kv == traced.kv:
            traced.kv_source = source
        self._record_reads([key] if value is None else [key, value])
        return torch.full((1, _TOKENS, traced.heads, width), torch.nan)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        self._add_state(weight.shape[0] * (weight.shape[1] - 1), [weight, bias])
        return torch.full(x.shape, torch.nan)

    def scan(self, scan: Scan) -> Tensor:
        self._add_state(scan.state_size, list(scan))
        return torch.full(scan.values.shape, torch.nan)

    def make_mask(self, mask_function: Callable[..., Tensor]) -> Tensor:
        mask = torch.zeros(1, 1, _TOKENS, _TOKENS)
        self._windows[mask.data_ptr()] = mask, read_window(mask_function)
        return mask

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = list(_tensors([args, kwargs]))
        matrix = args[1] if function in (nn.functional.linear, nn.functional.embedding) else None
        if function in _MATMUL and not any(args[1].stride()):
            result = torch.full(function(*(each.to("meta") for each in args)).shape, torch.nan)
        elif matrix is None:
            result = function(*args, **kwargs or {})
        elif function is nn.functional.linear:
            result = torch.full((*args[0].shape[:-1], matrix.shape[0]), torch.nan)
        else:
            result = torch.full((*args[0].shape, matrix.shape[1]), torch.nan)
        made = [each for each in _tensors(result) if not any(each is given for given in inputs)]
        # A call that makes no tensor and is not in place only asks for a shape or a type, or casts to the same type.
        if made or (getattr(function, "__name__", "").endswith("_") and not function.__name__.endswith("__")):
            self._record_call(function, inputs, made, matrix)
        return result

    def _record_call(
        self, function: Any, inputs: list[Tensor], made: list[Tensor], matrix: Tensor | None
    ) -> None:
        origin = self._record_reads(inputs, matrix)
        for each in made if origin is not None else ():
            self._origins[each] = origin
        if self.layer is None:
            return
        layer = self.trace.layers[-1]
        if function is nn.functional.linear:
            layer.widest = max(layer.widest, made[0].shape[-1])
        elif function is torch.arange and len(made[0]) == _TOKENS:
            self._refuse("its layers count positions from the start of the batch")
        elif function is nn.functional.scaled_dot_product_attention or (
            function in _SOFTMAX and inputs[0].shape[-2:] == (_TOKENS, _TOKENS)
        ):
            self._refuse("its layers do not call transformers' attention interface")

    def _record_reads(self, tensors: list[Any], matrix: Tensor | None = None) -> int | None:
        """Gives the layer that a result of these tensors comes from."""
        trace, origins = self.trace, []
        for tensor in _tensors(tensors):
            names = self._names.get(id(tensor), [])
            if tensor.dim() > 1 and tensor is not matrix:
                trace.dense.update(names)
            if self.layer is None:
                (trace.head if trace.layers else trace.embedding).update(names)
            elif names and not any(name.startswith(f"{trace.layers_path}.{self.layer}.") for name in names):
                self._refuse(f"its layers use {names[0]}, which is not theirs")
            if tensor in self._origins:
                origins.append(self._origins[tensor])
        if self.layer is None:
            return min(origins, default=None)
        trace.layers[-1].needs = min([trace.layers[-1].needs, *origins])
        return self.layer

    def _record_input(self, layer: LayerTrace, name: int | str, value: Any) -> None:
        """What the embedding gives a layer travels with the hidden states."""
        for tensor in _tensors(value):
            if tensor is self.token_ids:
                self._refuse("its layers read token ids")
            if tensor in self._origins or not tensor.isnan().any():
                continue
            if tensor is not value or tensor.shape[:2] != (1, _TOKENS):
                self._refuse(
                    f"its layers take argument {name!r}, which has weights but is not one for each token"
                )
                continue
            if id(tensor) not in self._inputs:
                self.trace.segments.append(Segment(self.trace.width, tensor.shape[2:]))
                self._inputs[id(tensor)] = tensor, self.trace.segments[-1]
            layer.inputs[name] = self._inputs[id(tensor)][1]

    def _window(self, mask: Tensor) -> Window:
        if mask.data_ptr() not in self._windows or mask.numel() != _TOKENS**2:
            self._refuse("its layers make attention masks of their own")
        elif window := self._windows[mask.data_ptr()][1]:
            return window
        else:
            self._refuse("its attention is not causal")
        return Window()

    def _add_state(self, size: int, inputs: list[Any]) -> None:
        if self.layer is None:
            raise TraceError("it mixes tokens outside its layers")
        self._record_reads(inputs)
        self.trace.layers[-1].state_size += size

    def _refuse(self, reason: str) -> None:
        self._reasons[reason] = None
        self.trace.refusal = ", and ".join(list(self._reasons)[:_MAX_REASONS])


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)


def _mask(mask_function: Callable[..., Tensor], **_: object) -> Tensor:
    mask: Tensor = ACTIVE.get().make_mask(mask_function)
    return mask


AttentionInterface.register(_TRACING_NAME, attention)
AttentionMaskInterface.register(_TRACING_NAME, _mask)
