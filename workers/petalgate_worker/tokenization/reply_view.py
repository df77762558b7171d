"""How a reply's tokens read as text. Special tokens add nothing to it, unless the caller parses them as markers."""

from collections.abc import Mapping, Sequence

from petalgate_common.chat_formats.spec import ReasoningFormat

# The most tokens that a marker of reasoning takes, with the white space after it.
_TAIL_TOKENS = 64


class ReplyView:
    def __init__(
        self,
        token_bytes: Sequence[bytes],
        special: Mapping[str, int],
        markers: Mapping[str, int],
        reasoning: ReasoningFormat,
    ) -> None:
        self.reasoning = reasoning
        # The token that opens reasoning, where one does.
        self.reasoning_token = markers.get(reasoning.start)
        self.silent_ids = {text: index for text, index in special.items() if text not in markers}
        silent = set(self.silent_ids.values())
        self.text_bytes = [b"" if index in silent else piece for index, piece in enumerate(token_bytes)]
        self._token_bytes = token_bytes

    def opens_reasoning(self, prompt: Sequence[int]) -> bool:
        start = self.reasoning.start
        tail = b"".join(self._token_bytes[token] for token in prompt[-_TAIL_TOKENS:]).rstrip()
        return bool(start) and tail.endswith(
            (start.encode(), (start + self.reasoning.label).rstrip().encode())
        )
