"""Reads config.json's `quantization_config`, and gives each quantised matrix its linear method."""

import json
import logging
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import ValidationError

from petalgate_common.errors import StartupError
from petalgate_worker.model.loading.quantization.awq import AwqConfig
from petalgate_worker.model.loading.quantization.compressed_tensors import CompressedTensorsConfig
from petalgate_worker.model.loading.quantization.config import QuantizationConfig
from petalgate_worker.model.loading.quantization.floats import FloatMatrix
from petalgate_worker.model.loading.quantization.fp8 import Fp8Config
from petalgate_worker.model.loading.quantization.gptq import GptqConfig
from petalgate_worker.model.loading.quantization.method import ExpectedMatrix, MatrixRows
from petalgate_worker.model.loading.quantization.mxfp4 import Mxfp4Config
from petalgate_worker.model.loading.quantization.nf4 import BitsAndBytesConfig
from petalgate_worker.model.loading.quantization.stored import StackedModule, StoredModule, StoredTensors
from petalgate_worker.model.loading.source import Conversion, LinearMethod, Selection, StoredPart, TensorSpec

_log = logging.getLogger(__name__)

_METHODS: dict[str, type[QuantizationConfig]] = {
    "awq": AwqConfig,
    "bitsandbytes": BitsAndBytesConfig,
    "compressed-tensors": CompressedTensorsConfig,
    "fp8": Fp8Config,
    "gptq": GptqConfig,
    "mxfp4": Mxfp4Config,
}
# MLX's, transformers', and that of early compressed-tensors.
_KEYS = ("quantization", "quantization_config", "compression_config")
_MAX_QUOTED_CHARACTERS = 80


class QuantizedWeights:
    """The quantised matrices of a safetensors checkpoint.

    The names of the stored tensors say which those are, and config.json says how to read them. Until a
    checkpoint of one file is on this machine, config.json says both.
    """

    def __init__(self, tensors: StoredTensors, config: QuantizationConfig) -> None:
        self._config, self._tensors = config, tensors
        if config.rounds_activations:
            _log.info(
                "%s: only its weights are quantised as config.json says, not its activations",
                tensors.source.name,
            )

    def linear_method(self, matrix: TensorSpec) -> LinearMethod:
        method = self.quantized_method(matrix) or FloatMatrix(StoredModule(self._tensors, matrix), matrix)
        return method if self._tensors.listed else ExpectedMatrix(method, matrix, self._tensors.source)

    def quantized_method(self, matrix: TensorSpec) -> LinearMethod | None:
        """None for a matrix in floats."""
        module = StoredModule(self._tensors, matrix)
        if not self._tensors.listed:
            return self._config.linear_method(module) if self._expects(module) else None
        for name, part in matrix.stored_names.items():
            if part and (method := self._part_method(matrix, name, part)):
                return method
        return self._config.linear_method(module) if module.quantized else None

    def _part_method(self, matrix: TensorSpec, name: str, part: Selection) -> LinearMethod | None:
        if isinstance(part, Conversion):
            module = StoredModule(self._tensors, matrix)
            if module.quantized:
                raise module.refusal(f"is quantised, and {matrix.name} can be made only from its floats")
            return None
        if isinstance(part, StoredPart) and part.expert is None:
            whole = self.quantized_method(TensorSpec(name, torch.Size(part.shape), {name: None}))
            return whole and MatrixRows(whole, matrix, part)
        known = part if isinstance(part, StoredPart) else StoredPart((), None, slice(None))
        stack = StackedModule(self._tensors, matrix, name, known)
        if stack.quantized and known is not part:
            raise stack.unsupported()
        return self._config.stacked_method(stack) if stack.quantized else None

    def _expects(self, module: StoredModule) -> bool:
        """Tools differ over embeddings, tied heads and routers. Counted as dense, they never need more memory."""
        tied = module.is_head and any(name.endswith(".embed_tokens") for name in module.stored_names)
        return (
            not tied
            and not module.name.endswith((".embed_tokens", ".gate", ".router"))
            and self._config.covers(module)
        )


def read_quantization(model: str, config: Mapping[str, Any]) -> QuantizationConfig | None:
    """None for an unquantised model. What we cannot run exactly is refused by name."""
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, Mapping)]
    key, given = next(((key, part[key]) for part in parts for key in _KEYS if part.get(key)), ("", None))
    if given is None:
        return None
    method = given.get("quant_method") if isinstance(given, dict) else None
    if not isinstance(method, str) or method.lower() not in _METHODS:
        found = f"has the quant_method {_quote(method)}" if method else "has no quant_method, like MLX's"
        raise StartupError(
            f"cannot run {model}: its {key} {found}; choose a GGUF file, an unquantised model, "
            f"or one of these methods: {', '.join(_METHODS)}"
        )
    if method.lower() == "fp8":
        # DeepSeek-V4 has this key at the top.
        given = {"expert_dtype": config.get("expert_dtype")} | given
    try:
        return _METHODS[method.lower()].model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        where = _quote(".".join(str(step) for step in problem["loc"] if step != "[key]"))
        if problem["type"] == "missing":
            reason = f"lacks {where}"
        elif problem["type"] == "extra_forbidden":
            reason = f"sets {where}, which is not supported and could change the logits"
        else:
            rule = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
            reason = f"has {where}: {_quote(problem['input'])}, which {rule}"
        raise StartupError(
            f"cannot run {model}: its {key} for {method} {reason}; choose another quantisation of the model"
        ) from error


def _quote(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= _MAX_QUOTED_CHARACTERS else f"{text[:_MAX_QUOTED_CHARACTERS]}..."
