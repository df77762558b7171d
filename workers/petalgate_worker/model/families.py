"""The model families that we run, and the names of their modules. A new family starts with a row of FAMILIES."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import transformers

from petalgate_common.errors import StartupError
from petalgate_worker.model.loading.source import WeightSource

# `dynamic` makes a new table for every length, so a cached key would depend on how its prompt was cut.
_ROPE_TYPES = ("default", "linear", "llama3", "longrope", "yarn")


@dataclass(frozen=True)
class ModelFamily:
    """Where a family differs from Llama. Modules go by their names in transformers."""

    # Applied to token ids in this order.
    embedding: tuple[str, ...] = ("model.embed_tokens",)
    norm: str = "model.norm"
    # Each turns transformers' name of a tensor into one that a checkpoint may use, by replacing substrings.
    name_maps: tuple[dict[str, str], ...] = ()
    # Its layers cannot use our attention function, so only stock Petals servers can hold its blocks.
    stock_only: bool = False

    def checkpoint_names(self, tensor: str) -> Iterator[str]:
        yield tensor
        for replacements in self.name_maps:
            name = tensor
            for old, new in replacements.items():
                name = name.replace(old, new)
            yield name


_FALCON = ModelFamily(
    ("transformer.word_embeddings",), "transformer.ln_f", ({"transformer.": ""},), stock_only=True
)
_MIXTRAL_NAMES = {
    ".mlp.": ".block_sparse_moe.",
    ".gate_proj.": ".w1.",
    ".down_proj.": ".w2.",
    ".up_proj.": ".w3.",
}

FAMILIES = {
    "bloom": replace(_FALCON, embedding=(*_FALCON.embedding, "transformer.word_embeddings_layernorm")),
    "falcon": _FALCON,
    # The text part of a checkpoint that also reads images.
    "gemma3": ModelFamily(
        name_maps=(
            {"model.": "language_model.model.", "lm_head.": "language_model.lm_head."},
            {"model.": "model.language_model."},
        )
    ),
    "gemma3_text": ModelFamily(),
    "llama": ModelFamily(),
    "mistral": ModelFamily(),
    "mixtral": ModelFamily(name_maps=(_MIXTRAL_NAMES,)),
    "olmo2": ModelFamily(),
    "phi3": ModelFamily(),
    "qwen2": ModelFamily(),
    "qwen3": ModelFamily(),
    "qwen3_moe": ModelFamily(),
}


def unsupported_model(checkpoint: WeightSource, reason: str) -> StartupError:
    ours = ", ".join(name for name, family in FAMILIES.items() if not family.stock_only)
    stock = " and ".join(name for name, family in FAMILIES.items() if family.stock_only)
    return StartupError(
        f"cannot run {checkpoint.name}: {' '.join(reason.split())}; choose a model of one of these types: "
        f"{ours}; {stock} work only with a worker whose --peer is a stock Petals server"
    )


def identify_family(checkpoint: WeightSource) -> tuple[ModelFamily, Any]:
    """The family and transformers' config of the text model, from config.json alone."""
    kind = checkpoint.config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise unsupported_model(checkpoint, f"its type is {kind}")
    family = FAMILIES[kind]
    # Reading `quantized` also refuses a quantisation format that we do not support.
    if checkpoint.quantized and family.stock_only:
        reason = "its weights are already quantised, and stock Petals servers cannot read them"
        raise unsupported_model(checkpoint, reason)
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(checkpoint.config))
    except Exception as error:
        raise unsupported_model(checkpoint, f"its config.json is invalid ({error})") from error
    whole, config = config, config.get_text_config()
    # The head belongs to the whole model, not to its text part.
    config.tie_word_embeddings = whole.tie_word_embeddings
    # transformers would load such a config as Ministral.
    layer_types = checkpoint.config.get("layer_types") or ()
    if kind == "mistral" and config.sliding_window and "full_attention" in layer_types:
        raise unsupported_model(checkpoint, "it is a Mistral whose layers differ in their window")
    if getattr(config, "use_bidirectional_attention", False):
        raise unsupported_model(checkpoint, "its attention is not causal")
    if not family.stock_only:
        rope = config.rope_parameters
        for table in [value for value in rope.values() if isinstance(value, dict)] or [rope]:
            scaling = table.get("rope_type", "default")
            if scaling not in _ROPE_TYPES or (scaling == "longrope" and table is not rope):
                raise unsupported_model(checkpoint, f"it uses {scaling} rope scaling")
    return family, config
