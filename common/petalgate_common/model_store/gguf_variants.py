"""Reads GGUF file names: the parts of a split file, and the variants in a repository or folder."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from petalgate_common.config.values import format_size
from petalgate_common.errors import StartupError

MAX_PARTS = 256
_MAX_LISTED = 64
_SPLIT = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_TYPE = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q[0-9](?:_[a-z0-9]{1,3})*|B?FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)(?![a-z0-9])",
    re.IGNORECASE,
)


def split_variant(model: str) -> tuple[str, str | None]:
    """From `ORG/REPO:VARIANT` or `FOLDER:VARIANT` to its two halves."""
    base, _, variant = model.rpartition(":")
    return (base, variant or None) if base and not Path(model).expanduser().exists() else (model, None)


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def part_names(name: str) -> list[str]:
    """The names of all the parts of the file that has this part."""
    if not (split := _SPLIT.fullmatch(name)):
        return [name]
    if not 1 <= int(split[2]) <= int(split[3]) <= MAX_PARTS:
        raise StartupError(f"{name} is not named as one of at most {MAX_PARTS} parts of a split file")
    return [f"{split[1]}-{number:05}-of-{split[3]}{split[4]}" for number in range(1, int(split[3]) + 1)]


def gguf_sizes(folder: Path) -> dict[str, int]:
    """By path within the folder, its GGUF files and those of its sub-folders."""
    paths = (path for pattern in ("*", "*/*") for path in folder.glob(f"{pattern}.[gG][gG][uU][fF]"))
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths if path.is_file()}


def gguf_files_at(path: Path) -> list[Path]:
    """The GGUF files in a folder, or a file and its other parts."""
    if path.is_dir():
        return [path / name for name in sorted(gguf_sizes(path))]
    return [path.with_name(name) for name in part_names(path.name)] if path.is_file() else []


def find_variants(sizes: Mapping[str, int]) -> dict[str, str]:
    """By the name to choose it with, each variant's first part. That part may be missing from `sizes`."""
    firsts = sorted({_first_part(name) for name in sizes if _is_model(name)})
    labels = [_label(first) for first in firsts]
    counts = Counter(label.lower() for label in labels)
    return {
        label if counts[label.lower()] == 1 else first: first
        for label, first in zip(labels, firsts, strict=True)
    }


def choose_variant(where: str, sizes: Mapping[str, int], choice: str | None) -> list[str]:
    """The chosen variant's parts, in order. `where` names the repository or folder that has these files."""
    variants = find_variants(sizes)
    if not variants:
        raise StartupError(f"{where} holds no GGUF model; check --model")
    matches = _matching(variants, choice.lower()) if choice else variants
    if len(matches) != 1:
        problem = (
            f"has no variant {choice}"
            if not matches
            else f"has {len(matches)} variants{f' named {choice}' if choice else ''}"
        )
        raise StartupError(f"{where} {problem}; {offer_variants(where, matches or variants, sizes)}")
    names = part_names(*matches.values())
    if missing := [name for name in names if name not in sizes]:
        raise StartupError(f"{where} lacks {missing[0]}, one of the {len(names)} parts of a split file")
    return names


def offer_variants(where: str, variants: Mapping[str, str], sizes: Mapping[str, int]) -> str:
    totals: Counter[str] = Counter()
    for name, size in sizes.items():
        totals[_first_part(name)] += size
    by_size = sorted((totals[first], label) for label, first in variants.items())
    listed = ", ".join(f"{label} ({format_size(size)})" for size, label in by_size[:_MAX_LISTED])
    more = f" and {len(by_size) - _MAX_LISTED} more" if len(by_size) > _MAX_LISTED else ""
    return f"choose one as {where}:VARIANT, from {listed}{more}"


def _matching(variants: Mapping[str, str], choice: str) -> dict[str, str]:
    for spelling in (
        lambda first: first,
        lambda first: PurePosixPath(first).name,
        _label,
        lambda first: _label(first).removeprefix("UD-"),
    ):
        if found := {label: first for label, first in variants.items() if spelling(first).lower() == choice}:
            return found
    return {}


def _first_part(name: str) -> str:
    return _SPLIT.sub(r"\1-00001-of-\3\4", name)


def _label(first: str) -> str:
    """The last type in the path, or else the path without its suffixes."""
    types: list[str] = _TYPE.findall(first)
    split = _SPLIT.fullmatch(first)
    return types[-1].upper() if types else split[1] if split else first[: -len(".gguf")]


def _is_model(path: str) -> bool:
    """Projectors for images and importance matrices are GGUF files too."""
    name = PurePosixPath(path).name.lower()
    if not (is_gguf_name(name) and path.isprintable()) or any(p.startswith(".") for p in path.split("/")):
        return False
    return "mmproj" not in path.lower() and not ("imatrix" in name and not _TYPE.search(name))
