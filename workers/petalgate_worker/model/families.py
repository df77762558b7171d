"""The model types that we run, and where each keeps its parts."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import transformers

from petalgate_proto.process import StartupError
from petalgate_worker.model.loading.source import WeightSource

# `dynamic` makes a new table for every length, so a cached key would depend on how its prompt was cut.
_ROPE_TYPES = ("default", "linear", "llama3", "longrope", "yarn")


@dataclass(frozen=True)
class Family:
    """Modules go by their names in transformers."""

    # Applied to token ids in this order.
    embedding: tuple[str, ...] = ("model.embed_tokens",)
    norm: str = "model.norm"
    # Each is a way in which checkpoints spell names: the replacements that lead to it.
    spellings: tuple[dict[str, str], ...] = ()
    # Its layers take no attention function of ours, so only stock Petals servers can hold its blocks.
    stock_only: bool = False

    def spell(self, tensor: str) -> Iterator[str]:
        yield tensor
        for replacements in self.spellings:
            name = tensor
            for old, new in replacements.items():
                name = name.replace(old, new)
            yield name


_FALCON = Family(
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
    "gemma3": Family(
        spellings=(
            {"model.": "language_model.model.", "lm_head.": "language_model.lm_head."},
            {"model.": "model.language_model."},
        )
    ),
    "gemma3_text": Family(),
    "llama": Family(),
    "mistral": Family(),
    "mixtral": Family(spellings=(_MIXTRAL_NAMES,)),
    "olmo2": Family(),
    "phi3": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "qwen3_moe": Family(),
}


def refusal(checkpoint: WeightSource, reason: str) -> StartupError:
    ours = ", ".join(name for name, family in FAMILIES.items() if not family.stock_only)
    stock = " and ".join(name for name, family in FAMILIES.items() if family.stock_only)
    return StartupError(
        f"cannot run {checkpoint.name}: {' '.join(reason.split())}; choose a model of one of these types: "
        f"{ours}; {stock} work only with a worker whose --peer is a stock Petals server"
    )


def identify(checkpoint: WeightSource) -> tuple[Family, Any]:
    """The family and transformers' config of the text model, from config.json alone."""
    kind = checkpoint.config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise refusal(checkpoint, f"its type is {kind}")
    # This also refuses a quantisation that we cannot read.
    if checkpoint.quantized and FAMILIES[kind].stock_only:
        raise refusal(
            checkpoint, "its weights are already quantised, and stock Petals servers cannot read them"
        )
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(checkpoint.config))
    except Exception as error:
        raise refusal(checkpoint, f"its config.json is invalid ({error})") from error
    whole, config = config, config.get_text_config()
    # The head belongs to the whole model, not to its text part.
    config.tie_word_embeddings = whole.tie_word_embeddings
    # transformers takes such a config for Ministral's.
    if (
        kind == "mistral"
        and config.sliding_window
        and "full_attention" in (checkpoint.config.get("layer_types") or ())
    ):
        raise refusal(checkpoint, "it is a Mistral whose layers differ in their window")
    if getattr(config, "use_bidirectional_attention", False):
        raise refusal(checkpoint, "its attention is not causal")
    if not FAMILIES[kind].stock_only:
        rope = config.rope_parameters
        for table in [value for value in rope.values() if isinstance(value, dict)] or [rope]:
            if (scaling := table.get("rope_type", "default")) not in _ROPE_TYPES or (
                scaling == "longrope" and table is not rope
            ):
                raise refusal(checkpoint, f"it uses {scaling} rope scaling")
    return FAMILIES[kind], config
