"""Where a GGUF file keeps each of transformers' tensors, and the check that it holds those and no others.

The tensors are those of transformers' model for the file's config. The gguf package has most of their names.
"""

import copy
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers

from petalgate_worker.model.loading.gguf.config.shared import Config
from petalgate_worker.model.loading.gguf.header import TensorInfo
from petalgate_worker.model.loading.gguf.metadata import UnsupportedError
from petalgate_worker.model.loading.gguf.stored_form import StoredForm, qkvz_order, stored_form

Shape = tuple[int, ...]

_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_BLOCK = re.compile(r"blk\.(\d{1,4})\.(.+)")
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)(\..+)")
_STACKED = re.compile(r"(.+\.experts)\.(\w+?)_proj(_bias)?")
# transformers stacks their experts as [experts, in, out].
_TRANSPOSED_EXPERTS = ("gpt_oss", "llama4_text")
# The converter renames these before it looks them up. By the last part of transformers' name.
_RENAMED = {
    "dt_bias": "ssm_dt.bias",
    "e_score_correction_bias": "exp_probs_b.bias",
    "layer_scalar": "layer_output_scale.weight",
    "per_expert_scale": "ffn_down_exps.scale",
    "scale": "ffn_gate_inp.scale",
    "sinks": "attn_sinks.weight",
}
# A file may hold these tensors as one, each one's rows after those of the one before.
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
# Gemma 4's checkpoints have these also for the layers that read another layer's KV.
_UNUSED_IF_KV_IS_SHARED = ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")


class Part(NamedTuple):
    """Consecutive rows of a stored tensor. A vector's rows are its items."""

    stored_name: str
    # That of the whole stored tensor.
    stored_shape: Shape
    rows: int
    first_row: int = 0
    # From one expert's first row to the next one's.
    expert_stride: int = 0


class Location(NamedTuple):
    # As transformers has it.
    shape: Shape
    parts: tuple[Part, ...]
    form: StoredForm = StoredForm()
    # Latent attention's kv_b_proj as two parts: [heads, rank, key size] and [heads, value size, rank].
    per_head: bool = False


class TensorNames:
    """Making one checks the file's table of tensors. `already_read` are those that went into the config."""

    def __init__(
        self,
        config: Config,
        metadata: Mapping[str, Any],
        tensors: Mapping[str, TensorInfo],
        already_read: set[str],
    ) -> None:
        self._config, self._tensors = config, tensors
        self._architecture = metadata["general.architecture"]
        found = _with_joined_parts(dict(self._find_all()), tensors)
        shapes = {part.stored_name: part.stored_shape for each in found.values() for part in each.parts}
        for name, shape in shapes.items():
            require_tensor(tensors, name, shape)
        predicting = metadata.get(f"{self._architecture}.nextn_predict_layers", 0)
        for name in sorted(tensors.keys() - shapes.keys() - already_read):
            if not _is_unused(name, config, predicting):
                raise UnsupportedError(
                    f"it has the tensor {name}, which could change the model's output and is not supported"
                )
        # Only now are the sizes known to be no larger than the file.
        self._locations = {name: self._with_form(name, each) for name, each in found.items()}

    def locate(self, name: str) -> Location | None:
        if not (expert := _EXPERT.fullmatch(name)):
            return self._locations.get(name)
        if not (first := self._locations.get(expert[1] + expert[3])):
            return None
        (part,), index = first.parts, int(expert[2])
        if index >= part.stored_shape[0]:
            return None
        return Location(first.shape, (part._replace(first_row=part.first_row + index * part.expert_stride),))

    def _find_all(self) -> Iterator[tuple[str, Location]]:
        """Each tensor as if none were joined. The experts are listed once, without a number."""
        for name, shape in _model_shapes(self._config).items():
            layer = _LAYER.fullmatch(name)
            block = f"blk.{layer[1]}." if layer else ""
            if stacked := _STACKED.fullmatch(name):
                yield from self._find_experts(block, stacked, shape)
            else:
                yield name, self._find(block, layer[2] if layer else name, shape)

    def _find(self, block: str, name: str, shape: Shape) -> Location:
        config = self._config
        if name == "lm_head.weight" and config["tie_word_embeddings"]:
            stored_name = "token_embd.weight"
        else:
            stored_name = block + _stored_name(self._architecture, name, in_layer=bool(block))
        if stored_name not in self._tensors and name.endswith("in_proj_qkvz.weight"):
            gate = config["linear_num_value_heads"] * config["linear_value_head_dim"]
            sizes = {"attn_qkv": shape[0] - gate, "attn_gate": gate}
            return Location(
                shape, tuple(Part(f"{block}{k}.weight", (n, shape[1]), n) for k, n in sizes.items())
            )
        if name.endswith("kv_b_proj.weight") and f"{block}attn_k_b.weight" in self._tensors:
            heads, keys, values = (
                config[k] for k in ("num_attention_heads", "qk_nope_head_dim", "v_head_dim")
            )
            parts = (
                Part(f"{block}attn_k_b.weight", (heads, shape[1], keys), heads * shape[1]),
                Part(f"{block}attn_v_b.weight", (heads, values, shape[1]), heads * values),
            )
            return Location(shape, parts, per_head=True)
        return Location(shape, (Part(stored_name, _stored_shape(name, shape, config), shape[0]),))

    def _find_experts(
        self, block: str, stacked: re.Match[str], shape: Shape
    ) -> Iterator[tuple[str, Location]]:
        count, *sizes = shape
        if self._config["model_type"] in _TRANSPOSED_EXPERTS:
            sizes.reverse()
        kinds, suffix = stacked[2].split("_"), "bias" if stacked[3] else "weight"
        one = (sizes[0] // len(kinds), *sizes[1:])
        for kind in kinds:
            part = Part(f"{block}ffn_{kind}_exps.{suffix}", (count, *one), one[0], expert_stride=one[0])
            yield f"{stacked[1]}.{kind}_proj.{suffix}", Location(one, (part,))

    def _with_form(self, name: str, location: Location) -> Location:
        if len(location.parts) > 1 and not location.per_head:
            return location._replace(form=StoredForm(row_order=qkvz_order(self._config)))
        return location._replace(form=stored_form(name, location.shape[0], self._config))


def require_tensor(tensors: Mapping[str, TensorInfo], name: str, shape: Shape) -> None:
    if name not in tensors:
        raise UnsupportedError(f"it lacks the tensor {name}")
    # llama-quantize leaves out the first dimensions if they are 1.
    found, wanted = (
        list(itertools.dropwhile(lambda n: n == 1, each)) for each in (tensors[name].shape, shape)
    )
    if found != wanted:
        raise UnsupportedError(
            f"its tensor {name} has the shape {list(tensors[name].shape)}, and its metadata implies {list(shape)}"
        )


def _model_shapes(config: Config) -> dict[str, Shape]:
    try:
        with torch.device("meta"):
            described = transformers.AutoConfig.for_model(**copy.deepcopy(config))
            model = transformers.AutoModelForCausalLM.from_config(described, attn_implementation="eager")
    except Exception as error:
        raise UnsupportedError(
            f"its metadata describes no valid model ({' '.join(str(error).split())})"
        ) from error
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


@functools.cache
def _name_map(architecture: str) -> Any:
    import gguf

    (known,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(known, 1)


def _stored_name(architecture: str, name: str, *, in_layer: bool) -> str:
    """For a layer's tensor, both names are those within the layer."""
    if renamed := _RENAMED.get(name.rpartition(".")[2]):
        return renamed
    whole = f"model.layers.0.{name}" if in_layer else name
    if architecture.startswith("nemotron_h"):
        # The map has the names of NVIDIA's checkpoints, and the MLP layers only under the dense architecture.
        whole = re.sub(r"^model\.", "backbone.", whole)
        maps = ["nemotron_h_moe", "nemotron_h"]
    else:
        maps = [architecture]
    for each in maps:
        if found := _name_map(each).get_name(whole, try_suffixes=(".weight", ".bias")):
            return str(found).removeprefix("blk.0.")
    raise UnsupportedError(f"its model needs the tensor {name}, which has no known name in GGUF")


def _stored_shape(name: str, shape: Shape, config: Config) -> Shape:
    if name.endswith("conv1d.weight"):
        return shape[0], shape[2]
    if name in ("mixer.A_log", "mixer.D"):
        return shape[0], 1
    if name == "mixer.norm.weight":
        return config["n_groups"], shape[0] // config["n_groups"]
    return shape


def _with_joined_parts(found: dict[str, Location], tensors: Mapping[str, TensorInfo]) -> dict[str, Location]:
    separate = {part.stored_name: part for each in found.values() for part in each.parts}
    moved = {}
    for name in tensors.keys() - separate.keys():
        match = re.fullmatch(r"(blk\.\d+)\.(\w+)\.(weight|bias)", name)
        members = [f"{match[1]}.{each}.{match[3]}" for each in _JOINED.get(match[2], ())] if match else []
        if not members or not all(member in separate for member in members):
            continue
        parts, first_row = [separate[member] for member in members], 0
        rows, stacked = sum(part.rows for part in parts), bool(parts[0].expert_stride)
        shape = (*parts[0].stored_shape[:stacked], rows, *parts[0].stored_shape[stacked + 1 :])
        for part in parts:
            moved[part.stored_name] = Part(name, shape, part.rows, first_row, rows * stacked)
            first_row += part.rows
    return {
        name: each._replace(parts=tuple(moved.get(part.stored_name, part) for part in each.parts))
        for name, each in found.items()
    }


def _is_unused(name: str, config: Config, predicting_blocks: int) -> bool:
    """Whether transformers too would leave out this tensor of the original checkpoint."""
    if not (block := _BLOCK.fullmatch(name)):
        return False
    past_last = int(block[1]) - config["num_hidden_layers"]
    if past_last >= 0:
        return bool(past_last < predicting_blocks)
    return block[2] in _UNUSED_IF_KV_IS_SHARED and -past_last <= config.get("num_kv_shared_layers", 0)
