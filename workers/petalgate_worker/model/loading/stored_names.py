"""Says where each tensor of a model lies in a checkpoint."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from petalgate_common.errors import StartupError
from petalgate_worker.model.loading.conversion_rules import ConversionRules, Target
from petalgate_worker.model.loading.left_over import LeftOverCheck
from petalgate_worker.model.loading.quantization.stored import unquantized_name
from petalgate_worker.model.loading.source import Conversion, Selection, StoredPart, TensorSpec, WeightSource

_EXPERT_TENSOR = re.compile(r"(.+)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")
_EXPERT_INDEX = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
# The operations that do nothing but stack experts.
_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])
# So few, as shared experts are, may all be converted for the sake of each.
_MAX_CONVERTED_EXPERTS = 8


class _Projection(NamedTuple):
    """Where one projection of each expert lies in the model's stacked parameter."""

    stacked: str
    # For expert 0.
    part: StoredPart
    # Of two projections in one parameter, 0 or 1.
    position: int


class StoredNames:
    """Maps a checkpoint's names as transformers would when it loads `model`, which needs no weights.

    An expert's tensors are named `{experts}.{i}.gate_proj.weight` and so on, and its matrices are [out, in],
    however the model and the files stack them.
    """

    def __init__(self, model: Any, checkpoint: WeightSource) -> None:
        self._checkpoint = checkpoint
        state = model.state_dict(keep_vars=True)
        self._shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
        self._integers = {name for name, tensor in state.items() if not tensor.is_floating_point()}
        modules = dict(model.named_modules(remove_duplicate=False))
        self._transposed = {f"{path}.weight" for path, each in modules.items() if isinstance(each, Conv1D)}
        groups = defaultdict(list)
        for name, tensor in state.items():
            groups[id(tensor)].append(name)
        self._tied = {name: group for group in groups.values() if len(group) > 1 for name in group}
        # By the name for expert 0.
        self._projections = dict(item for path, each in modules.items() for item in _projections(path, each))
        wanted = dict.fromkeys([*self._shapes, *self._projections])
        self._rules = ConversionRules(model, checkpoint.config, wanted)
        self._wanted = wanted.keys()
        self._left_over_check = LeftOverCheck(model, checkpoint)
        self._listed = self._check_due = False
        # By the name in the model: the stored tensors that it is made from.
        self._sources: dict[str, dict[str, Target]] = defaultdict(dict)
        # The stored names of the experts that have tensors of their own.
        self._own_tensors: dict[str, str] = {}
        # By the stored name: what the model would call it.
        self._left_over: dict[str, str] = {}

    def spec(self, name: str, shape: torch.Size) -> TensorSpec:
        """For a parameter or a persistent buffer. If the checkpoint lacks it, reading it says so."""
        locate = functools.partial(self._locate, name)
        stored = locate() if self._list() else _PendingNames(locate)
        return TensorSpec(name, torch.Size(shape), stored, name in self._integers, name in self._transposed)

    def check(self) -> None:
        """Refuses a checkpoint that lacks a tensor, or that has one which the model should not go without.

        It downloads no weights. Where the names are not known without them, it takes effect once they are.
        """
        self._checkpoint.fetch_tensor_names()
        self._check_due = True
        self._list()

    def _list(self) -> bool:
        """Maps the stored names once they are known."""
        if not self._listed and (names := self._checkpoint.tensor_names()) is not None:
            self._map_names(names)
            self._listed = True
        if self._listed and self._check_due:
            self._check_complete()
            self._left_over_check.check(self._left_over)
            self._check_due = False
        return self._listed

    def _check_complete(self) -> None:
        stacks = {projection.stacked for projection in self._projections.values()}
        names = [name for name in self._shapes if name not in stacks]
        for first, projection in self._projections.items():
            experts, _, rest = first.rpartition(".0.")
            names += [f"{experts}.{i}.{rest}" for i in range(projection.part.shape[0])]
        if missing := [name for name in names if not self._find(name)]:
            others = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise StartupError(
                f"{self._checkpoint.name} lacks the tensor {missing[0]}{others}; "
                "its weights do not fit its config.json"
            )

    def _map_names(self, names: Collection[str]) -> None:
        # The rules treat all experts alike, so they are applied to the first alone.
        firsts = {name: _first_expert(name) for name in names}
        self._rules.find_text_model({first for first, _ in firsts.values()})
        target_of = functools.cache(self._rules.target)
        unquantized = functools.cache(unquantized_name)
        projection_of = {(each.stacked, each.position): name for name, each in self._projections.items()}
        for stored, (first, expert) in firsts.items():
            name, target = stored, target_of(first)
            plain = unquantized(first) if self._checkpoint.quantized else None
            if plain and target.name not in self._wanted and target_of(plain).name in self._wanted:
                name, target = _with_expert(plain, expert), target_of(plain)
            own = target.name if target.name in self._projections else None
            if target.operations in _STACKING and expert:
                own = projection_of.get((target.name, target.converter.source_patterns.index(target.pattern)))
            in_model = target.name if target.converter else _with_expert(target.name, expert)
            if own and int(expert or 0) < self._projections[own].part.shape[0]:
                self._own_tensors[_with_expert(own, expert)] = name
            elif own or in_model not in self._shapes:
                self._left_over[stored] = in_model
            if in_model in self._shapes:
                for each in target.names if target.converter else [in_model]:
                    self._sources[each][name] = target

    def _locate(self, name: str) -> dict[str, Selection]:
        if self._list():
            return self._find(name) or {name: None}
        names = [name, *self._tied.get(name, ())]
        return dict.fromkeys(likely for each in names for likely in self._rules.likely_names(each))

    def _find(self, name: str) -> dict[str, Selection] | None:
        if name in self._own_tensors:
            return {self._own_tensors[name]: None}
        # As in transformers, either of a tied pair stands in for the other, but only if that is absent.
        for each in (name, *self._tied.get(name, ())):
            if sources := self._sources.get(each):
                return self._select(each, sources)
        return self._slice_of_stack(name)

    def _select(self, name: str, sources: dict[str, Target]) -> dict[str, Selection]:
        stored, target = next(iter(sources.items()))
        if not target.converter:
            return {stored: None}
        if target.operations in (["Chunk"], ["Split"]) and target.converter.operations[0].dim == 0:
            rows = [self._shapes.get(each, (0,))[0] for each in target.names]
            first = sum(rows[: target.names.index(name)])
            shape = self._shapes[name]
            return {stored: StoredPart((sum(rows), *shape[1:]), None, slice(first, first + shape[0]))}
        if absent := set(target.converter.source_patterns) - {each.pattern for each in sources.values()}:
            raise self._refusal(f"it has {stored}, but not the {min(absent)} that goes with it into {name}")
        return {stored: Conversion(tuple(sources), functools.partial(self._convert, name, sources))}

    def _convert(
        self, name: str, sources: Mapping[str, Target], tensors: Mapping[str, torch.Tensor]
    ) -> torch.Tensor:
        try:
            converted: torch.Tensor = self._rules.convert(sources, tensors)[name]
        except Exception as error:
            raise self._refusal(f"transformers cannot make {name} from {min(sources)} ({error})") from error
        return converted

    def _slice_of_stack(self, name: str) -> dict[str, Selection] | None:
        found = _EXPERT_TENSOR.fullmatch(name)
        if not found or not (projection := self._projections.get(f"{found[1]}.0.{found[3]}_proj.{found[4]}")):
            return None
        sources = self._sources.get(projection.stacked, {})
        sources = {name: each for name, each in sources.items() if "MergeModulelist" not in each.operations}
        if not sources:
            return None
        stored, target = next(iter(sources.items()))
        in_model = projection.part._replace(expert=int(found[2]))
        part: StoredPart | None = in_model
        for operation in reversed(target.converter.operations) if target.converter else ():
            part = part and _before(operation, part, projection.position)
        if part:
            return {stored: part}
        if in_model.shape[0] > _MAX_CONVERTED_EXPERTS:
            operations = " and ".join(target.operations)
            raise self._refusal(
                f"its experts in {stored} need transformers' {operations}, which takes them all at once"
            )
        convert = functools.partial(self._convert, projection.stacked, sources)
        return {stored: Conversion(tuple(sources), lambda tensors: in_model.select(convert(tensors)))}

    def _refusal(self, reason: str) -> StartupError:
        return StartupError(f"cannot run {self._checkpoint.name}: {reason}")


class _PendingNames(Mapping[str, Selection]):
    """The likely names in a checkpoint of one file, and the real ones once that file has come."""

    def __init__(self, locate: Callable[[], dict[str, Selection]]) -> None:
        self._locate = locate

    def __getitem__(self, name: str) -> Selection:
        return self._locate()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._locate())

    def __len__(self) -> int:
        return len(self._locate())


def _projections(path: str, module: nn.Module) -> Iterator[tuple[str, _Projection]]:
    """Nothing unless the module stacks experts."""
    stacks = dict(module.named_parameters(recurse=False))
    first = stacks.get("gate_up_proj", stacks.get("up_proj"))
    if first is None or first.ndim != 3 or "down_proj" not in stacks:
        return
    # Llama 4's module does not say. Its gate and up projections are [hidden, 2 * width].
    wide = "gate_up_proj" in stacks and first.shape[2] == 2 * stacks["down_proj"].shape[1]
    transposed = getattr(module, "is_transposed", wide)
    for key, stack in stacks.items():
        if not (found := re.fullmatch(r"(gate_up|gate|up|down)_proj(_bias)?", key)):
            continue
        kinds, flipped = found[1].split("_"), transposed and not found[2]
        count = stack.shape[1 + flipped] // len(kinds)
        for position, kind in enumerate(kinds):
            rows = slice(position * count, (position + 1) * count)
            if len(kinds) == 1:
                rows = slice(None)
            elif not getattr(module, "is_concatenated", True):
                rows = slice(position, None, 2)
            name = f"{path}.0.{kind}_proj.{'bias' if found[2] else 'weight'}"
            yield (
                name,
                _Projection(f"{path}.{key}", StoredPart(tuple(stack.shape), 0, rows, flipped), position),
            )


def _before(operation: Any, part: StoredPart, position: int) -> StoredPart | None:
    """Where a part of a stacked tensor lay before one of transformers' operations, if we can tell."""
    kind = type(operation).__name__
    if kind == "Transpose" and {operation.dim0 % 3, operation.dim1 % 3} == {1, 2}:
        if operation.check_dims:
            return part._replace(swappable=True)
        count, rows, columns = part.shape
        return part._replace(shape=(count, columns, rows), transposed=not part.transposed)
    is_half = part.rows.stop is not None
    if kind == "Interleave" and is_half and operation.dim == 1 + part.transposed and not operation.inverse:
        return part._replace(rows=slice(position, None, 2))
    return None


def _first_expert(name: str) -> tuple[str, str | None]:
    """The name as expert 0 would have it, and the index that it had."""
    found = _EXPERT_INDEX.search(name)
    return (f"{name[: found.start()]}0{name[found.end() :]}", found[0]) if found else (name, None)


def _with_expert(name: str, expert: str | None) -> str:
    return name.replace(".experts.0.", f".experts.{expert}.", 1) if expert else name
