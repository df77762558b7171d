"""Departures from CommonMark where it would drop characters of a model's code, formulas or paths."""

import re
import unicodedata

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, table
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline, emphasis, strikethrough

_FORMULA_ENDS = {"\\[": "\\]", "$$": "$$"}
_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_CELL_BORDER = re.compile(r"(?<!\\)\|")
# Unicode categories: spaces, dashes, and opening or closing brackets and quotes.
_BEFORE_EMPHASIS = ("Zs", "Cc", "Pd", "Ps", "Pi")
_AFTER_EMPHASIS = ("Zs", "Cc", "Pd", "Pe", "Pf")


class LosslessMarkdown(MarkdownIt):
    """A parser that takes a character for markup only where it can hardly be anything else."""

    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False, "breaks": True})
        self.enable(["table", "strikethrough"])
        # These would drop the backslash of `\(`, the name of `&lt;`, and a line that is only `=`.
        self.disable(["escape", "entity", "lheading"])
        self.inline.ruler.at("emphasis", _emphasis)
        self.inline.ruler.at("strikethrough", _emphasis)
        self.block.ruler.at("table", _table, {"alt": ["paragraph"]})
        self.block.ruler.before("fence", "formula", _formula, {"alt": ["paragraph"]})
        self.core.ruler.push("attributes", _keep_as_attributes)

    def validateLink(self, url: str) -> bool:
        """Anything else is more likely code, such as `handlers[0](event)`."""
        return bool(_LINK.match(url))


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Only around whole words, so `2*3*4` and `**/*.py` stay. Never with underscores, so `__init__` stays."""
    rule = {"*": emphasis.tokenize, "~": strikethrough.tokenize}.get(state.src[state.pos])
    start, known = state.pos, len(state.delimiters)
    if not rule or not rule(state, silent):
        return False
    before, after = state.src[start - 1 : start] or " ", state.src[state.pos : state.pos + 1] or " "
    for delimiter in state.delimiters[known:]:
        delimiter.open &= _ends_word(before, _BEFORE_EMPHASIS, "\"'*~") and after not in "./"
        delimiter.close &= _ends_word(after, _AFTER_EMPHASIS, "\"'*~.,:;!?…،؛؟।") and before != "/"
    return True


def _ends_word(character: str, categories: tuple[str, ...], others: str) -> bool:
    # Chinese and Japanese have no spaces between words.
    wide = unicodedata.east_asian_width(character) in ("W", "F")
    return wide or character in others or unicodedata.category(character) in categories


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A row with more cells than the header would lose them, so such a table shows as it was written."""
    known = len(state.tokens)
    if not table(state, start, end, silent):
        return False
    if not silent:
        rows = [
            _line(state, number).removeprefix("|").removesuffix("|") for number in range(start, state.line)
        ]
        borders = [len(_CELL_BORDER.findall(row)) for row in rows]
        if max(borders) > borders[0]:
            del state.tokens[known:]
            _push_verbatim(state, start, "")
    return True


def _formula(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A LaTeX formula of several lines, where a line that begins with `-` or `>` is no list or quote."""
    closer = _FORMULA_ENDS.get(_line(state, start))
    if closer and not silent:
        state.line = start + 1
        while (
            state.line < end and not state.isEmpty(state.line) and state.sCount[state.line] >= state.blkIndent
        ):
            state.line += 1
            if closer in _line(state, state.line - 1):
                break
        _push_verbatim(state, start, "latex")
    return bool(closer)


def _keep_as_attributes(state: StateCore) -> None:
    """HTML would number a list's items anew, and keep only the first word after a code fence."""
    for token in state.tokens:
        if token.info and (name := {"list_item_open": "value", "fence": "data-info"}.get(token.type)):
            token.attrSet(name, token.info.strip())


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].strip()


def _push_verbatim(state: StateBlock, start: int, language: str) -> None:
    token = state.push("fence", "code", 0)
    token.info, token.map = language, [start, state.line]
    token.content = state.getLines(start, state.line, state.blkIndent, True)
