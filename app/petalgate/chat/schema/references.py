"""Resolves `$ref` within one document. Nothing is ever fetched."""

from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from petalgate.json_values import Json

_DATA = ("const", "enum", "default", "examples")
_ROOT = "https://schema.invalid/root"


class References:
    """Unlike a validator's, it takes a document of any draft, or of none, and ids that are no true URIs."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._by_uri: dict[str, Any] = {_ROOT: root}
        # By the id() of each schema that has a $ref.
        self._bases: dict[int, str] = {}
        self._scan(root, _ROOT)

    def resolve(self, schema: Json) -> Any:
        """None if the document does not hold the target."""
        reference = schema["$ref"]
        uri = _join(self._bases.get(id(schema), _ROOT), reference)
        document, _, fragment = uri.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._by_uri.get(uri)
        found = _follow(self._by_uri.get(document), fragment)
        # Many schemas give their parts ids, and still mean "#" to be the whole.
        return _follow(self._root, fragment) if found is None and reference.startswith("#") else found

    def _scan(self, value: Any, base: str) -> None:
        if isinstance(value, list):
            for item in value:
                self._scan(item, base)
        if not isinstance(value, dict):
            return
        if isinstance(own := value.get("$id", value.get("id")), str):
            uri = _join(base, own).removesuffix("#")
            self._by_uri.setdefault(uri, value)
            base = base if "#" in uri else uri
        if isinstance(anchor := value.get("$anchor"), str):
            self._by_uri.setdefault(f"{base}#{anchor}", value)
        if "$ref" in value:
            self._bases[id(value)] = base
        for key, item in value.items():
            if key not in _DATA or isinstance(item, dict):
                self._scan(item, base)


def _join(base: str, reference: str) -> str:
    try:
        return urldefrag(base).url + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        return reference


def _follow(value: Any, pointer: str) -> Any:
    for step in unquote(pointer).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        items = {str(index): item for index, item in enumerate(value)} if isinstance(value, list) else value
        value = items.get(key) if isinstance(items, dict) else None
    return value
