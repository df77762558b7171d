"""A *shell* is a model's own `forward` around its layers, with a function of ours called in place of each layer.

Every part of a model runs through one: the embedding is what comes before the first layer, the head what comes
after the last, and a span gets each layer's arguments, such as rotary tables, as the model itself makes them.
"""

import inspect
from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor, nn

from petalgate_worker.model.tracing.skeleton import copy_module

# A layer's arguments, by position or by keyword.
Arguments = dict[int | str, Any]
# Takes the layer's index and its arguments, and gives what the layer would.
LayerFunction = Callable[[int, Arguments], Any]
# These do nothing but give each layer the last one's result and one pair of rotary tables.
_PLAIN_DECODERS = {
    f"{family}Model"
    for family in ("Llama", "Mistral", "Mixtral", "Olmo2", "Phi3", "Qwen2", "Qwen3", "Qwen3Moe")
}


class EarlyExit(BaseException):
    """Raised by a `LayerFunction` to end the pass, which then gives `result`."""

    def __init__(self, result: Tensor) -> None:
        self.result = result


class _LayerSlot(nn.Module):
    def __init__(self, shell: "Shell", index: int, layer: nn.Module) -> None:
        super().__init__()
        self._state = shell, index, layer

    def __getattr__(self, name: str) -> Any:
        """Some models ask a layer for its type."""
        return getattr(self._state[2], name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        shell, index, _ = self._state
        arguments: Arguments = kwargs  # type: ignore[assignment]
        arguments.update(enumerate(args))
        return shell.layer_function(index, arguments)


class Shell:
    """Owns a copy of a skeleton without its layers. One thread at a time may call it."""

    layer_function: LayerFunction

    def __init__(self, skeleton: Any, layers_path: str) -> None:
        layers = skeleton.get_submodule(layers_path)
        slots = nn.ModuleList(_LayerSlot(self, index, layer) for index, layer in enumerate(layers))
        self.model = copy_module(skeleton, {id(layers): slots})
        names = layers_path.split(".")
        around = (
            self.model.get_submodule(".".join(names[:count])) for count in range(len(names) - 1, -1, -1)
        )
        decoder = next(each for each in around if isinstance(each, transformers.PreTrainedModel))
        # Its decorators collect outputs and fill in defaults, which would take a tenth of a small model's step.
        self._decoder = inspect.unwrap(type(decoder).forward).__get__(decoder)
        # With it, a span can do without a pass, which would take a twentieth of a small step.
        self.plain_rotary: Any = decoder.rotary_emb if type(decoder).__name__ in _PLAIN_DECODERS else None

    def decode(self, token_ids: Tensor, positions: Tensor, layer_function: LayerFunction) -> Tensor:
        """The final hidden states. Inputs are [1, tokens]."""
        return self._run(self._decoder, token_ids, positions, layer_function)

    def logits(self, token_ids: Tensor, positions: Tensor, layer_function: LayerFunction) -> Tensor:
        return self._run(self.model.forward, token_ids, positions, layer_function)

    def _run(
        self, forward: Any, token_ids: Tensor, positions: Tensor, layer_function: LayerFunction
    ) -> Tensor:
        self.layer_function = layer_function
        try:
            result: Tensor = forward(input_ids=token_ids, position_ids=positions, use_cache=False)[0]
        except EarlyExit as early:
            return early.result
        finally:
            del self.layer_function
        return result


def find_layers(model: nn.Module) -> str | None:
    """The path of the list that holds most of the model's weights."""
    lists = {path: each for path, each in model.named_modules() if isinstance(each, nn.ModuleList)}
    return max(lists, key=lambda path: sum(each.numel() for each in lists[path].parameters()), default=None)


def call_layer(layer: nn.Module, arguments: Arguments) -> Any:
    positional: list[Any] = []
    while len(positional) in arguments:
        positional.append(arguments.pop(len(positional)))
    return layer.forward(*positional, **arguments)  # type: ignore[arg-type]
