"""Finds the causal language model in a config that may also describe a vision or audio tower."""

import copy
import logging
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

_log = logging.getLogger(__name__)

# What the type of a multimodal model's text part adds to that of the language model that it was made from.
_MODALITY = re.compile(r"_text(_model)?$|_(vl|omni)(?=_|$)|(?<=\d)v(?=_|$)")
_MINOR_VERSION = re.compile(r"(?<=\d)_\d+")
# These spread a head's frequencies over the axes of an image. A text token has one position on all axes.
_IMAGE_ROPE_KEYS = ("mrope_section", "mrope_interleaved")
_TRIAL_LAYERS = 2


class NoTextModelError(Exception):
    """Its message is the reason, to follow the model's name."""


def text_config(whole: Any) -> Any:
    text = whole.get_text_config(decoder=True) if whole.sub_configs else whole
    own_class = _causal_class(whole)
    if own_class and (text is whole or not (_causal_class(text) or _unlisted_class(text, own_class))):
        return whole
    if whole.is_encoder_decoder:
        raise NoTextModelError(f"its type {whole.model_type} is an encoder with a decoder")
    # The head belongs to the whole model, unless transformers itself builds the text model alone.
    tied = getattr(text, "tie_word_embeddings", False)
    tied = getattr(whole, "tie_word_embeddings", tied) or (tied and _takes(own_class, text))
    if not _causal_class(text):
        if unlisted := _unlisted_class(text, own_class):
            # In transformers 5.17, `register` ignores the library's own configs.
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING._extra_content[type(text)] = unlisted
        else:
            text = _sibling_config(text, whole.model_type)
    text.tie_word_embeddings = bool(tied)
    text.dtype = text.dtype or whole.dtype
    return text


def _causal_class(config: Any) -> Any:
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)


def _unlisted_class(text: Any, own_class: Any) -> Any:
    """A causal language model for this config that AutoModelForCausalLM does not know by it, as Mistral 4's."""
    named = getattr(transformers, f"{type(text).__name__.removesuffix('Config')}ForCausalLM", None)
    return next((each for each in (own_class, named) if _takes(each, text)), None)


def _takes(model_class: Any, config: Any) -> bool:
    return model_class is not None and model_class.config_class is type(config)


def _sibling_types(kind: str) -> Iterator[str]:
    plain = _MODALITY.sub("", kind)
    for name in dict.fromkeys((plain, _MINOR_VERSION.sub("", plain))):
        if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            yield name


def _sibling_config(text: Any, whole_type: str) -> Any:
    """For a text part that has no class with a head, such as Qwen3-VL's, which is a Qwen3."""
    values = {key: value for key, value in text.to_dict().items() if key != "model_type"}
    for kind in _sibling_types(text.model_type):
        # A text part may fix in its code what its sibling reads from keys, with other defaults.
        values["head_dim"] = values.get("head_dim") or text.hidden_size // text.num_attention_heads
        values.setdefault("norm_topk_prob", True)
        if _computes_the_same(type(text), kind, values):
            return _as_type(kind, values)
    raise NoTextModelError(
        f"transformers {transformers.__version__} has no causal language model for its type {whole_type}"
    )


def _as_type(kind: str, values: dict[str, Any]) -> Any:
    values = copy.deepcopy(values)
    for key in _IMAGE_ROPE_KEYS:
        (values.get("rope_parameters") or {}).pop(key, None)
    return transformers.CONFIG_MAPPING[kind].from_dict(values)


def _computes_the_same(own: Any, kind: str, values: dict[str, Any]) -> bool:
    """A likeness of names proves nothing, so both run a few narrow random layers."""
    layers = min(values["num_hidden_layers"], _TRIAL_LAYERS)
    small = values | {key: 16 for key in values if key.endswith("intermediate_size")}
    small |= {key: value[:layers] for key, value in values.items() if key.endswith("layer_types") and value}
    small |= {"num_hidden_layers": layers, "num_attention_heads": 2, "num_key_value_heads": 1}
    small |= {"hidden_size": 2 * values["head_dim"], "initializer_range": 0.2, "vocab_size": 8}
    small |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    try:
        with torch.device("cpu"), torch.random.fork_rng([]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            first, second = (
                transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
                for config in (own.from_dict(copy.deepcopy(small)), _as_type(kind, small))
            )
            second.load_state_dict(first.state_dict())
            expected, found = (model(torch.arange(8)[None], use_cache=False)[0] for model in (first, second))
            return torch.allclose(found, expected, atol=1e-3)
    except Exception:
        _log.debug("%s is not a %s", own.model_type, kind, exc_info=True)
        return False
