"""Markdown to HTML that is safe to put in a page, whoever wrote it."""

import nh3
from markdown_it import MarkdownIt
from markdown_it.token import Token
from pydantic import BaseModel

MAX_CHARACTERS = 2**15

# An image would be a request to a host of the model's choosing. A reference would let later text change earlier HTML.
_PARSER = (
    MarkdownIt("commonmark", {"html": False, "breaks": True})
    .enable(["table", "strikethrough"])
    .disable(["image", "reference"])
)
_CLEANER = nh3.Cleaner(
    tags={"p", "br", "hr", "blockquote", "pre", "code", "em", "strong", "s", "a", "ul", "ol", "li"}
    | {"table", "thead", "tbody", "tr", "th", "td"}
    | {f"h{level}" for level in range(1, 7)},
    attributes={"a": {"href"}, "ol": {"start"}, "code": {"class"}},
    set_tag_attribute_values={"a": {"target": "_blank"}},
    url_schemes={"http", "https", "mailto"},
    link_rel="noopener noreferrer nofollow",
)
# The last block may yet turn out to continue the one before it, as "2" does when it becomes "2.".
_OPEN_BLOCKS = 2


class Rendered(BaseModel):
    """Nothing that is appended can change `settled`, so a growing text need not send those lines again."""

    settled: str
    settled_lines: int
    open: str


def render(text: str) -> Rendered:
    tokens = _PARSER.parse(text)
    starts = [(index, token.map[0]) for index, token in enumerate(tokens) if token.level == 0 and token.map]
    cut, lines = starts[-_OPEN_BLOCKS] if len(starts) > _OPEN_BLOCKS else (0, 0)
    return Rendered(settled=_html(tokens[:cut]), settled_lines=lines, open=_html(tokens[cut:]))


def _html(tokens: list[Token]) -> str:
    return _CLEANER.clean(_PARSER.renderer.render(tokens, _PARSER.options, {}))
