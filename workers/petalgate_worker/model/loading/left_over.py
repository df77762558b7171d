"""Decides about the stored tensors for which the model has no place."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from petalgate_common.errors import StartupError
from petalgate_worker.model.loading.conversion_rules import OUTSIDE
from petalgate_worker.model.loading.source import TensorSpec, WeightSource

_log = logging.getLogger(__name__)

_KNOWN_EXTRAS = (
    f"^{OUTSIDE}",
    # Towers and their projectors.
    r"^(model\.)?\w*(vision|visual|audio|image|multi_?modal|mm_projector)",
    # Layers that predict more than one token.
    r"(^|\.)(mtp|nextn)[._]",
    # Buffers that older versions of transformers saved.
    r"(inv_freq|(cos|sin)_cached|position_ids|masked_bias|causal_mask|_extra_state)$",
    r"\.(attn|attention)\.bias$",
    # Statistics of training and calibration.
    r"(tokens_per_expert|num_batches_tracked|_amax)$",
    # How to round activations, keys and values.
    r"[._](input|output|activation|k|v|kv|q|prob)_(global_)?(scale|zero_point)$",
)
_PREDICTION_LAYER_KEYS = (
    "num_nextn_predict_layers",
    "num_mtp_layers",
    "mtp_num_hidden_layers",
    "num_mtp_modules",
)
_OUTER_NORM = re.compile(r"(model|transformer)\.\w*(norm|ln_)\w*\.(weight|bias)")
_MAX_LOGGED_NAMES = 20


class LeftOverCheck:
    """transformers loads a model without them, even where its logits are then wrong."""

    def __init__(self, model: Any, checkpoint: WeightSource) -> None:
        self._checkpoint = checkpoint
        modules = dict(model.named_modules(remove_duplicate=False))
        ignored = [
            getattr(each, "_keys_to_ignore_on_load_unexpected", None) or () for each in modules.values()
        ]
        self._known = re.compile("|".join({*_KNOWN_EXTRAS, *(each for some in ignored for each in some)}))
        self._lists = {path: len(each) for path, each in modules.items() if isinstance(each, nn.ModuleList)}
        # The number of outputs of each module that has a weight.
        weights = {
            path: dict(each.named_parameters(recurse=False)).get("weight") for path, each in modules.items()
        }
        self._widths = {path: weight.shape[:1] for path, weight in weights.items() if weight is not None}
        parts = [checkpoint.config, checkpoint.config.get("text_config") or {}]
        counts = [part.get(key) for part in parts for key in _PREDICTION_LAYER_KEYS]
        self._prediction_layers = max((count for count in counts if isinstance(count, int)), default=0)

    def check(self, left_over: Mapping[str, str]) -> None:
        """`left_over` gives, by each stored name, what the model would call that tensor."""
        # DeepSeek's prediction layers have this projection, also where config.json no longer counts them.
        predicting = tuple(
            name.partition("eh_proj.")[0] for name in left_over.values() if ".eh_proj." in name
        )
        logged = []
        for stored, name in sorted(left_over.items()):
            if self._known.search(name) or self._known.search(stored) or name.startswith(predicting):
                continue
            layer, beyond = self._layer_of(name)
            if 0 < beyond <= self._prediction_layers:
                continue
            in_model = layer or _OUTER_NORM.fullmatch(name) or name.rpartition(".")[0] in self._widths
            if in_model and not self._is_zero_bias(stored, name):
                cause = f"has no {layer}" if beyond else "has no place for it"
                raise StartupError(
                    f"cannot run {self._checkpoint.name}: it has the tensor {stored}, but the model in its "
                    f"config.json {cause}, and without it the logits would be wrong"
                )
            logged.append(stored)
        if logged:
            more = len(logged) - _MAX_LOGGED_NAMES
            _log.warning(
                "%s has tensors that the model does not use: %s%s",
                self._checkpoint.name,
                ", ".join(logged[:_MAX_LOGGED_NAMES]),
                f" and {more} more" if more > 0 else "",
            )

    def _is_zero_bias(self, stored: str, name: str) -> bool:
        """AutoGPTQ gives every linear layer a bias, which is 0 where the model has none."""
        checkpoint = self._checkpoint
        owner, _, leaf = name.rpartition(".")
        if leaf != "bias":
            return False
        beside_gptq = f"{stored.removesuffix(leaf)}qweight" in (checkpoint.tensor_names() or ())
        if owner not in self._widths:
            return beside_gptq
        bias = TensorSpec(stored, self._widths[owner], {stored: None})
        if (checkpoint.folder / checkpoint.shard_for(bias)).is_file():
            return not checkpoint.read(bias).any()
        # A machine of a cluster holds only some shards, and the one that has them all has looked.
        return beside_gptq or not checkpoint.revision

    def _layer_of(self, name: str) -> tuple[str, int]:
        """The layer that it is in, if any, and by how many that is past the model's last."""
        found = re.match(r"(.+?)\.(\d+)\.", name)
        if not found or found[1] not in self._lists:
            return "", 0
        return f"{found[1]}.{found[2]}", max(int(found[2]) + 1 - self._lists[found[1]], 0)
