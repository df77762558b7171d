"""transformers' config of a checkpoint's text model, and its context length."""

import json
import logging
from typing import Any

import transformers

from petalgate_common.errors import StartupError
from petalgate_common.security.runtime_dir import runtime_subfolder
from petalgate_worker.model.loading.source import WeightSource
from petalgate_worker.model.loading.text_model import NoTextModelError, text_config

_log = logging.getLogger(__name__)

# The first takes precedence.
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length"),
    *("max_target_positions", "context_length", "seq_length", "n_ctx"),
)
# BLOOM and Mamba state no length. They were trained on this many tokens, and stock servers allow BLOOM no more.
_UNSTATED_CONTEXT_LENGTH = 2048


def unsupported_model(checkpoint: WeightSource, reason: str) -> StartupError:
    return StartupError(
        f"cannot run {checkpoint.name}: {' '.join(reason.split())}; "
        "docs/types.md lists the types of model that run"
    )


def read_config(checkpoint: WeightSource) -> Any:
    """The config from which `AutoModelForCausalLM.from_config` builds the text model. It reads no weights."""
    kind = checkpoint.config.get("model_type")
    if kind is None:
        raise unsupported_model(checkpoint, "its config.json has no model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise unsupported_model(
            checkpoint,
            f"its type is {kind}, which transformers {transformers.__version__} does not have, "
            "and code in a model's folder is never run",
        )
    # Reading this refuses a quantisation format that we do not support.
    _ = checkpoint.quantized
    try:
        whole = _parse(_with_yarn_in_text_part(checkpoint.config))
        config = text_config(whole)
    except NoTextModelError as error:
        raise unsupported_model(checkpoint, str(error)) from error
    except Exception as error:
        raise unsupported_model(checkpoint, f"its config.json is invalid ({error})") from error
    # MiniMax-M2's files have only this key for their partial rotation, and transformers 5.17 ignores it.
    if config.model_type == "minimax_m2" and (rotary_dim := checkpoint.config.get("rotary_dim")):
        config.rope_parameters.setdefault("partial_rotary_factor", rotary_dim / config.head_dim)
    # Fine-tunes often leave these on. They add outputs for training, and change no logit.
    for key in ("output_router_logits", "output_hidden_states", "output_attentions"):
        if getattr(config, key, False):
            setattr(config, key, False)
    _warn_of_lost_theta(checkpoint, config)
    return config


def context_length(config: Any) -> int:
    """Model cards have people add a YaRN block and leave `max_position_embeddings` as it was."""
    lengths = (getattr(config, key, None) for key in _LENGTH_KEYS)
    stated = next((n for n in lengths if isinstance(n, int) and n > 0), _UNSTATED_CONTEXT_LENGTH)
    extended = [
        int((table.get("factor") or 0) * (table.get("original_max_position_embeddings") or stated))
        for table in _yarn_tables(getattr(config, "rope_parameters", None))
    ]
    return max([stated, *extended])


def _with_yarn_in_text_part(given: dict[str, Any]) -> dict[str, Any]:
    """At the top of a multimodal config, transformers fails on a YaRN block or ignores it."""
    key = next((key for key in _ROPE_KEYS if _yarn_tables(given.get(key))), None)
    text = given.get("text_config")
    if key is None or not isinstance(text, dict):
        return given
    own = next((each for each in _ROPE_KEYS if text.get(each)), key)
    if not _yarn_tables(text.get(own)):
        text = text | {own: (text.get(own) or {}) | given[key] | {"rope_type": "yarn"}}
    return {name: value for name, value in given.items() if name != key} | {"text_config": text}


def _warn_of_lost_theta(checkpoint: WeightSource, config: Any) -> None:
    """transformers lets `rope_scaling` replace all of `rope_parameters`, and so do we."""
    given = (checkpoint.config.get("text_config") or checkpoint.config).get("rope_parameters")
    stated = given.get("rope_theta") if isinstance(given, dict) else None
    used = (getattr(config, "rope_parameters", None) or {}).get("rope_theta")
    if stated and used and stated != used:
        _log.warning(
            "%s: transformers takes a rope_theta of %s, not the %s in its rope_parameters; "
            "if you added rope_scaling to config.json, move its keys into rope_parameters",
            *(checkpoint.name, used, stated),
        )


def _parse(given: dict[str, Any]) -> Any:
    """AutoConfig corrects some types and decodes special floats, but only when it reads a folder."""
    with runtime_subfolder() as folder:
        (folder / "config.json").write_text(json.dumps(given))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = ""
    return config


def _yarn_tables(rope: object) -> list[dict[str, Any]]:
    """`rope` is one table, or one for each type of layer."""
    if not isinstance(rope, dict):
        return []
    tables = [value for value in rope.values() if isinstance(value, dict)] or [rope]
    return [table for table in tables if table.get("rope_type", table.get("type")) == "yarn"]
