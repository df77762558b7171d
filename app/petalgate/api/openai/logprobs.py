"""Aligns logprobs with the text, and encodes them as chat completions and as completions have them."""

import codecs
from collections import deque
from collections.abc import Sequence
from typing import Any

from petalgate.pool.request import Delta
from petalgate_proto.v1.worker_pb2 import TokenScore

# JSON has no minus infinity.
_FLOOR = -9999.0

# A token, and the character of the text at which it starts.
PlacedToken = tuple[TokenScore, int]


class LogprobAligner:
    """Holds a token back as long as its text is held, so that no stop string leaks through the logprobs."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held: deque[PlacedToken] = deque()
        self._decoded = self._released = 0

    def release(self, delta: Delta) -> list[PlacedToken]:
        for score in delta.logprobs:
            self._held.append((score, self._decoded))
            self._decoded += 0 if score.silent else len(self._decoder.decode(score.piece))
        self._released += len(delta.text)
        ready = []
        while self._held and (self._held[0][1] < self._released or delta.finish):
            score, offset = self._held.popleft()
            if offset < self._released or score.silent or delta.finish == "length":
                ready.append((score, min(offset, self._released)))
        return ready


def locate_prompt_tokens(text: str, scores: Sequence[TokenScore]) -> list[PlacedToken]:
    """Finds a prompt's tokens in its text. One that the tokenizer added, such as BOS, takes no room."""
    data, cursor, offset = text.encode(), 0, 0
    placed = []
    for score in scores:
        placed.append((score, offset))
        # SentencePiece puts a space before the first word.
        spellings = (score.piece, score.piece.removeprefix(b" "))
        piece = next((each for each in spellings if data.startswith(each, cursor)), b"")
        # The offset moves past a UTF-8 character only with its last byte.
        offset += sum(byte & 0xC0 != 0x80 for byte in data[cursor + 1 : cursor + len(piece) + 1])
        cursor += len(piece)
    return placed


def chat_logprobs(placed: Sequence[PlacedToken]) -> dict[str, Any]:
    def entry(score: TokenScore) -> dict[str, Any]:
        text = score.piece.decode(errors="replace")
        return {"token": text, "logprob": _value(score), "bytes": list(score.piece)}

    content = [{**entry(score), "top_logprobs": list(map(entry, score.top))} for score, _ in placed]
    return {"content": content, "refusal": None}


def completion_logprobs(placed: Sequence[PlacedToken]) -> dict[str, Any]:
    return {
        "tokens": [_name(score) for score, _ in placed],
        "token_logprobs": [_value(score) for score, _ in placed],
        "top_logprobs": [_top_by_name(score) if score.HasField("logprob") else None for score, _ in placed],
        "text_offset": [offset for _, offset in placed],
    }


def _top_by_name(chosen: TokenScore) -> dict[str, float | None]:
    """Where two tokens are spelt alike, the likelier one is kept."""
    found: dict[str, float | None] = {}
    for score in [*chosen.top, chosen]:
        found.setdefault(_name(score), _value(score))
    return found


def _value(score: TokenScore) -> float | None:
    return max(_FLOOR, score.logprob) if score.HasField("logprob") else None


def _name(score: TokenScore) -> str:
    """Names are the keys of `top_logprobs`, so partial characters must not all become U+FFFD."""
    try:
        return score.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in score.piece)
