"""Markdown to HTML that is safe to put in a page, whoever wrote it."""

import html

import nh3
from markdown_it.token import Token
from pydantic import BaseModel

from petalgate.console.markdown_rules import LosslessMarkdown

MAX_CHARACTERS = 2**15

# An image would be a request to a host of the model's choosing. A reference would let later text change earlier HTML.
_RISKY = ["image", "reference"]
_PARSER = LosslessMarkdown().disable(_RISKY)
# A short row of a table is padded, so a small text could expand to a huge table.
_MAX_CELLS = 20_000
_TABLELESS = LosslessMarkdown().disable([*_RISKY, "table"])
# At this depth the parser drops the rest of the text.
_MAX_LEVEL = _PARSER.options["maxNesting"] - 1
_CLEANER = nh3.Cleaner(
    tags={"p", "br", "hr", "blockquote", "pre", "code", "em", "strong", "s", "a", "ul", "ol", "li"}
    | {"table", "thead", "tbody", "tr", "th", "td"}
    | {f"h{level}" for level in range(1, 7)},
    attributes={"a": {"href", "title"}, "ol": {"start"}, "li": {"value"}, "code": {"class", "data-info"}},
    set_tag_attribute_values={"a": {"target": "_blank"}},
    url_schemes={"http", "https", "mailto"},
    link_rel="noopener noreferrer nofollow",
)
# The last block may yet turn out to continue the one before it, as "2" does when it becomes "2.".
_OPEN_BLOCKS = 2


class RenderedMarkdown(BaseModel):
    """Nothing that is appended can change `settled`, so a growing text need not send those lines again."""

    settled: str
    settled_lines: int
    open: str


def render(text: str) -> RenderedMarkdown:
    lines_of_text = text.split("\n")
    cells = max(line.count("|") for line in lines_of_text) * len(lines_of_text)
    tokens = (_PARSER if cells <= _MAX_CELLS else _TABLELESS).parse(text)
    if any(token.level >= _MAX_LEVEL for token in tokens):
        return RenderedMarkdown(settled="", settled_lines=0, open=f"<pre>{html.escape(text)}</pre>")
    starts = [(index, token.map[0]) for index, token in enumerate(tokens) if token.level == 0 and token.map]
    cut, lines = starts[-_OPEN_BLOCKS] if len(starts) > _OPEN_BLOCKS else (0, 0)
    return RenderedMarkdown(settled=_html(tokens[:cut]), settled_lines=lines, open=_html(tokens[cut:]))


def _html(tokens: list[Token]) -> str:
    return _CLEANER.clean(_PARSER.renderer.render(tokens, _PARSER.options, {}))
