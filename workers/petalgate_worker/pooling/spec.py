"""Reads what sentence-transformers saves beside a model: its prompt, length limit, pooling and later modules."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from petalgate_common.errors import StartupError
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource

Kind = Literal["embedding", "rerank"]

MODULES_FILE = "modules.json"
MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILE = "sentence_bert_config.json"
# Older files have a flag for each mode. The vectors of several modes are joined in this order.
_MODE_BY_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU")
# For each kind: the first module's task, the output that it takes from the model, and its name for that output.
_TASKS = {
    "embedding": ("feature-extraction", "last_hidden_state", "token_embeddings"),
    "rerank": ("sequence-classification", "logits", "scores"),
}
_SENTENCE_VECTOR = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


@dataclass(frozen=True)
class Dense:
    # The folder of its weights, within the model's.
    path: str
    in_features: int
    out_features: int
    bias: bool
    activation: type[torch.nn.Module]


@dataclass(frozen=True)
class Normalize:
    pass


@dataclass(frozen=True)
class Truncate:
    dimensions: int


@dataclass(frozen=True)
class PoolingSpec:
    """How a text becomes a vector, or a pair of texts a score, around transformers' model."""

    kind: Kind
    # Whether the model has a modules.json. Without one, sentence-transformers' defaults apply.
    has_modules: bool = False
    max_seq_length: int | None = None
    lower_case: bool = False
    # Goes before each text, or before a pair's query.
    prompt: str = ""
    modes: tuple[str, ...] = ("mean",)
    include_prompt: bool = True
    layers: tuple[Dense | Normalize | Truncate, ...] = ()
    # Of a cross-encoder's score.
    activation: type[torch.nn.Module] = torch.nn.Sigmoid


class _File(BaseModel):
    model_config = ConfigDict(extra="allow", protected_namespaces=())


class _Module(_File):
    path: str
    type: str


class _ModelFile(_File):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = Field(None, gt=0)
    activation_fn: str | None = None


class _TransformerFile(_File):
    max_seq_length: int | None = Field(None, gt=0)
    do_lower_case: bool = False


class _PoolingFile(_File):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _DenseFile(_File):
    in_features: int = Field(gt=0)
    out_features: int = Field(gt=0)
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"


def refusal(checkpoint: SafetensorsSource, reason: str) -> StartupError:
    return StartupError(
        f"cannot run {checkpoint.name}: {' '.join(reason.split())}; "
        "docs/embeddings.md says which embedding and reranking models run"
    )


def read_spec(checkpoint: SafetensorsSource, kind: Kind) -> PoolingSpec:
    """Refuses by name whatever could change the result and is not understood."""
    if not (listed := checkpoint.find(MODULES_FILE)):
        if kind == "embedding":
            return PoolingSpec(kind)
        return PoolingSpec(kind, activation=_score_activation(checkpoint, None))
    try:
        modules = TypeAdapter(list[_Module]).validate_python(json.loads(listed.read_bytes()))
        return _from_modules(checkpoint, kind, modules)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or MODULES_FILE
        raise refusal(checkpoint, f"its modules are invalid ({place}: {first['msg']})") from error
    except (OSError, ValueError) as error:
        raise refusal(checkpoint, f"cannot read {listed} ({error})") from error


def _from_modules(checkpoint: SafetensorsSource, kind: Kind, modules: list[_Module]) -> PoolingSpec:
    model = _ModelFile.model_validate(checkpoint.read_json(MODEL_FILE))
    if model.model_type != ("CrossEncoder" if kind == "rerank" else "SentenceTransformer"):
        raise refusal(checkpoint, f"it is a {model.model_type} on {checkpoint.config.get('architectures')}")
    names = [_module_name(checkpoint, module) for module in modules]
    start = ["Transformer"] if kind == "rerank" else ["Transformer", "Pooling"]
    allowed = () if kind == "rerank" else ("Dense", "Normalize", "Dropout")
    if names[: len(start)] != start or any(name not in allowed for name in names[len(start) :]):
        raise refusal(checkpoint, f"its modules are {', '.join(names) or 'none'}")
    if PurePosixPath(modules[0].path).parts:
        raise refusal(checkpoint, f"its Transformer module is in the folder {modules[0].path}")
    if model.default_prompt_name not in (None, *model.prompts):
        raise refusal(checkpoint, f"its default prompt {model.default_prompt_name} is not among its prompts")

    transformer = _TransformerFile.model_validate(checkpoint.read_json(_TRANSFORMER_FILE))
    task, output, output_name = _TASKS[kind]
    usual = {
        "transformer_task": task,
        "modality_config": {"text": {"method": "forward", "method_output_name": output}},
        "module_output_name": output_name,
    }
    _refuse_unknown(checkpoint, _TRANSFORMER_FILE, transformer, usual, ignored=("unpad_inputs",))
    prompt = model.prompts.get(model.default_prompt_name or "") or ""
    shared = (kind, True, transformer.max_seq_length, transformer.do_lower_case, prompt)
    if kind == "rerank":
        return PoolingSpec(*shared, activation=_score_activation(checkpoint, model.activation_fn))
    layers: list[Dense | Normalize | Truncate] = []
    for name, module in zip(names[2:], modules[2:], strict=True):
        if name != "Dropout":
            layers.append(_read_layer(checkpoint, name, module.path))
    if model.truncate_dim:
        layers.append(Truncate(model.truncate_dim))
    return PoolingSpec(*shared, *_read_pooling(checkpoint, modules[1].path), tuple(layers))


def _module_name(checkpoint: SafetensorsSource, module: _Module) -> str:
    path = PurePosixPath(module.path)
    if path.is_absolute() or ".." in path.parts:
        raise refusal(checkpoint, f"{MODULES_FILE} names a folder outside the model's: {module.path}")
    if not module.type.startswith("sentence_transformers."):
        raise refusal(checkpoint, f"its module {module.type} is its own code, which is never run")
    return module.type.rpartition(".")[2]


def _read_pooling(checkpoint: SafetensorsSource, folder: str) -> tuple[tuple[str, ...], bool]:
    name = str(PurePosixPath(folder, "config.json"))
    checkpoint.require(name)
    given = checkpoint.read_json(name)
    pooling = _PoolingFile.model_validate(given)
    ignored = (*_MODE_BY_FLAG, "word_embedding_dimension", "embedding_dimension")
    _refuse_unknown(checkpoint, name, pooling, {}, ignored)
    flagged = [mode for flag, mode in _MODE_BY_FLAG.items() if given.get(flag)]
    chosen = pooling.pooling_mode or flagged or "mean"
    modes = (chosen,) if isinstance(chosen, str) else tuple(chosen)
    if unknown := set(modes) - set(_MODE_BY_FLAG.values()):
        raise refusal(checkpoint, f"its pooling mode {min(unknown)} is not supported")
    return modes, pooling.include_prompt


def _read_layer(checkpoint: SafetensorsSource, module: str, folder: str) -> Dense | Normalize:
    name = str(PurePosixPath(folder, "config.json"))
    given = checkpoint.read_json(name)
    if module == "Normalize":
        _refuse_unknown(checkpoint, name, _File.model_validate(given), _SENTENCE_VECTOR)
        return Normalize()
    checkpoint.require(name)
    dense = _DenseFile.model_validate(given)
    _refuse_unknown(checkpoint, name, dense, _SENTENCE_VECTOR)
    activation = _activation(checkpoint, dense.activation_function)
    return Dense(folder, dense.in_features, dense.out_features, dense.bias, activation)


def _score_activation(checkpoint: SafetensorsSource, saved: str | None) -> type[torch.nn.Module]:
    """Three generations of sentence-transformers each keep it in another place. The newest takes precedence."""
    section = checkpoint.config.get("sentence_transformers")
    older = section.get("activation_fn") if isinstance(section, dict) else None
    oldest = checkpoint.config.get("sbert_ce_default_activation_function")
    return _activation(checkpoint, str(saved or older or oldest or "torch.nn.Sigmoid"))


def _activation(checkpoint: SafetensorsSource, path: str) -> type[torch.nn.Module]:
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in _ACTIVATIONS:
        raise refusal(checkpoint, f"its activation {path} is not supported")
    found: type[torch.nn.Module] = getattr(torch.nn, name)
    return found


def _refuse_unknown(
    checkpoint: SafetensorsSource,
    name: str,
    file: _File,
    usual: Mapping[str, Any],
    ignored: Collection[str] = (),
) -> None:
    """A key that is not read must be empty, or have its `usual` value."""
    for key, value in (file.model_extra or {}).items():
        if value and key not in ignored and value != usual.get(key):
            raise refusal(checkpoint, f"{name} sets {key} to {json.dumps(value)[:200]}")
