"""Applies transformers' rules for loading a checkpoint to its stored names."""

import copy
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming

# Marks the name of a tensor that lies outside the text model of a multimodal checkpoint.
OUTSIDE = "outside:"
# Where multimodal checkpoints usually keep the text model.
_USUAL_PREFIXES = ("language_model.model.", "model.language_model.")


class Target(NamedTuple):
    """What a stored tensor becomes."""

    # In the model. Of several, the first.
    name: str
    converter: Any = None
    # Which of the converter's source patterns it matched.
    pattern: str | None = None

    @property
    def names(self) -> list[str]:
        patterns = self.converter.target_patterns if self.converter else [self.name]
        return [self.name.replace(patterns[0], pattern) for pattern in patterns]

    @property
    def operations(self) -> list[str]:
        return [type(each).__name__ for each in self.converter.operations] if self.converter else []


class ConversionRules:
    """The renames and converters of a text model, and of the multimodal model that it may be a part of."""

    def __init__(self, model: Any, stored_config: Mapping[str, Any], wanted: Collection[str]) -> None:
        """`wanted` has the names of the model's tensors."""
        self._model, self._wanted = model, wanted
        rules = get_model_conversion_mapping(model)
        stored_type = stored_config["model_type"]
        has_parts = bool(transformers.CONFIG_MAPPING[stored_type].sub_configs)
        self._is_part = has_parts and stored_type != model.config.model_type
        if self._is_part:
            rules = [*(get_checkpoint_conversion_mapping(stored_type) or ()), *rules]
        self._renames = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        paths = {module: path for path, module in model.named_modules()}
        self._base = f"{paths[model.base_model]}.".lstrip(".")
        # Llama 4's text model states the prefix that it has inside the multimodal one.
        if not self._base and any(name.startswith("model.") for name in wanted):
            self._base = "model."
        inner = [name.removeprefix(self._base) for name in wanted if name.startswith(self._base)]
        self._base_children = set(map(_first_step, inner))
        # The modules outside the base model.
        self._heads = {_first_step(name) for name in wanted if not name.startswith(self._base)}
        # The prefix that stands for `base` in the renamed names.
        self._prefix = self._base

    def find_text_model(self, stored: Collection[str]) -> None:
        """In a multimodal checkpoint, it is under the prefix that has most of its tensors."""
        if not self._is_part:
            return
        names = {self._rename(name) for name in stored}
        inner = [name.removeprefix(self._base) for name in self._wanted if name.startswith(self._base)]
        # The first is the embedding, and the last the final norm.
        ends = (inner[0], inner[-1])
        prefixes = {name.removesuffix(end) for name in names for end in ends if name.endswith(f".{end}")}
        self._prefix = max(
            sorted(prefixes),
            key=lambda prefix: sum(prefix + end in names for end in inner),
            default=self._base,
        )

    def target(self, stored: str) -> Target:
        """Its name is not among the wanted ones if the model has no use for it."""
        renamed = self._rename(stored)
        target = Target(self._in_model(renamed))
        for converter in self._converters:
            name, pattern = converter.rename_source_key(renamed)
            if pattern is not None:
                converted = Target(self._in_model(name), converter, pattern)
                if converted.name in self._wanted:
                    return converted
                break
        # As in transformers, a name that was right before the renames stays.
        return Target(stored) if target.name not in self._wanted and stored in self._wanted else target

    def likely_names(self, name: str) -> list[str]:
        """What a checkpoint whose names are not known yet may call it, to match with the lists in config.json."""
        names = [name]
        if self._is_part and name.startswith(self._base):
            names += [prefix + name.removeprefix(self._base) for prefix in _USUAL_PREFIXES]
        return names

    def convert(self, inputs: Mapping[str, Target], tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """Runs the converter that these stored tensors share."""
        first = next(iter(inputs.values()))
        converter = copy.deepcopy(first.converter)
        for name in sorted(inputs, key=_natural_order):
            converter.add_tensor(first.name, name, inputs[name].pattern, tensors[name])
        results = converter.convert(first.name, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    def _rename(self, name: str) -> str:
        for rule in self._renames:
            name, _ = rule.rename_source_key(name)
        return name

    def _in_model(self, name: str) -> str:
        if self._prefix != self._base:
            return self._from_multimodal(name)
        if name in self._wanted:
            return name
        if (bare := name.removeprefix(f"{self._model.base_model_prefix}.")) in self._wanted:
            return bare
        if _first_step(name.removeprefix(self._base)) in self._base_children:
            # A base model is saved without its prefix.
            return self._base + name.removeprefix(self._base)
        return OUTSIDE + name if self._is_part and _first_step(name) not in self._heads else name

    def _from_multimodal(self, name: str) -> str:
        if name.startswith(self._prefix):
            inner = name.removeprefix(self._prefix)
            return inner if _first_step(inner) in self._heads else self._base + inner
        # The head lies beside the text model, or beside a module above it.
        steps = self._prefix.split(".")
        for count in range(len(steps)):
            head = name.removeprefix("".join(f"{step}." for step in steps[:count]))
            if _first_step(head) in self._heads:
                return head
        return OUTSIDE + name


def _first_step(name: str) -> str:
    return name.partition(".")[0]


def _natural_order(name: str) -> list[str]:
    return [piece.zfill(12) if piece.isdigit() else piece for piece in re.split(r"(\d+)", name)]
