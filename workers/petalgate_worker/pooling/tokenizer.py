"""Tokenizes texts and pairs of texts, and cuts them to the model's length as sentence-transformers does."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import tokenizers
from tokenizers import normalizers

from petalgate_worker.errors import InvalidRequestError, TooLongError
from petalgate_worker.pooling.source import PoolingSource
from petalgate_worker.pooling.spec import refusal

# Tokenizing takes far more memory than the text, so of a long text only so much is read as fills the context.
_CHARACTERS_PER_TOKEN = 16
_MAX_CHARACTERS_PER_TOKEN = 4096
_MAX_CHARACTERS = 2**22
# A query is counted this far, to tell whether it is longer than its document.
_COUNTED_QUERY_TOKENS = 4096


class Tokenized(NamedTuple):
    token_ids: Sequence[int]
    # The position from which tokens have the type id 1, or 0 if none has.
    second_segment: int = 0


class PoolingTokenizer:
    """It does not change once it is made, so any number of threads may call it.

    It cuts texts itself, since the library also builds every combination of the parts that it cuts off a pair.
    """

    def __init__(self, source: PoolingSource, context_length: int) -> None:
        try:
            loaded = source.checkpoint.load_tokenizer()
            self._backend = tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())
        except Exception as error:
            raise refusal(source.checkpoint, f"its tokenizer cannot be read ({str(error)[:200]})") from error
        if loaded.chat_template and not source.spec.has_modules:
            raise refusal(source.checkpoint, "it takes its texts through a chat template")
        if source.spec.lower_case:
            steps = [normalizers.Lowercase(), *filter(None, [self._backend.normalizer])]
            self._backend.normalizer = normalizers.Sequence(steps)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._keeps_end = loaded.truncation_side == "left"
        self._context_length = context_length
        self._prompt = source.spec.prompt
        self.pad_id: int | None = loaded.pad_token_id
        self._before, self._after = self._special_tokens(source, "a")
        self._around_pair = (
            self._special_tokens(source, "a", "b") if source.kind == "rerank" else [[], [], []]
        )
        if (
            context_length
            < (special := sum(map(len, self._around_pair)) or len(self._before + self._after)) + 2
        ):
            reason = f"a context length of {context_length} has no room beside {special} special tokens"
            raise refusal(source.checkpoint, reason)
        # How many of the special tokens between a query and its document have the query's type id.
        self._first_segment_extra: int | None = None
        if source.kind == "rerank" and "token_type_ids" in loaded.model_input_names:
            types = self._backend.encode("a", "b").type_ids
            if types != sorted(types) or types[0] or types[-1] > 1:
                raise refusal(source.checkpoint, f"its tokenizer gives the token type ids {types}")
            if types[-1]:
                self._first_segment_extra = types.index(1) - len(self._around_pair[0] + self._read("a", 1))
        ids = self.encode("").token_ids if self._prompt else []
        # The tokens of the prompt, with the special tokens before it.
        self.prompt_length = len(ids) - bool(ids and ids[-1] in loaded.all_special_ids)
        traits = (
            self._backend.to_str(),
            self._prompt,
            context_length,
            self._keeps_end,
            self._first_segment_extra,
        )
        self.fingerprint = hashlib.sha256(repr(traits).encode()).hexdigest()

    def encode(self, text: str, document: str | None = None) -> Tokenized:
        """What the model reads: its prompt, then the text or a reranker's pair, cut to the context length."""
        if document is not None:
            return self._encode_pair(self._prompt + text, document)
        room = self._context_length - len(self._before + self._after)
        return Tokenized(self._before + self._cut(self._read(self._prompt + text, room), room) + self._after)

    def encode_whole(self, text: str, max_tokens: int, *, bare: bool = False) -> Tokenized:
        """For counting: nothing is cut, and a text of more than `max_tokens` is refused."""
        ids = self._read(text if bare else self._prompt + text, max_tokens + 1)
        if len(ids := ids if bare else self._before + ids + self._after) > max_tokens:
            raise TooLongError(f"prompt is too long: it has more than {max_tokens} tokens")
        return Tokenized(ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(token_ids), skip_special_tokens=False))

    def _encode_pair(self, query: str, document: str) -> Tokenized:
        """The library's `longest_first`: the longer is cut, down to half the room, and it keeps an odd token."""
        before, between, after = self._around_pair
        room = self._context_length - len(before + between + after)
        first = self._read(query, max(room, _COUNTED_QUERY_TOKENS))
        second = self._read(document, max(room, len(first)))
        shorter = min(len(first), len(second), room // 2)
        kept = room - shorter if len(first) > len(second) else shorter
        start = before + self._cut(first, kept)
        extra = self._first_segment_extra
        ids = start + between + self._cut(second, room - kept) + after
        second_segment = 0 if extra is None else len(start) + extra
        return Tokenized(ids, second_segment if second_segment < len(ids) else 0)

    def _cut(self, ids: list[int], count: int) -> list[int]:
        return ids[max(len(ids) - count, 0) :] if self._keeps_end else ids[:count]

    def _read(self, text: str, tokens: int) -> list[int]:
        """All its ids, or twice `tokens` from the end that is kept, so that a word cut in two changes none."""
        size = min(_CHARACTERS_PER_TOKEN * tokens, _MAX_CHARACTERS)
        most = min(_MAX_CHARACTERS_PER_TOKEN * tokens, _MAX_CHARACTERS)
        while True:
            part = text[-size:] if self._keeps_end else text[:size]
            # Unlike `encode`, this releases the GIL.
            ids: list[int] = self._backend.encode_batch_fast([part], add_special_tokens=False)[0].ids
            if size >= len(text) or len(ids) >= 2 * tokens:
                return ids
            if size == most:
                raise InvalidRequestError(
                    f"a text has over {most} characters, and hardly any tokens in that many; shorten it"
                )
            size = min(4 * size, most)

    def _special_tokens(self, source: PoolingSource, *texts: str) -> list[list[int]]:
        """Those that the tokenizer puts before, between and after the texts."""
        encoding = self._backend.encode(*texts)
        runs: list[list[int]] = [[]]
        for token, sequence in zip(encoding.ids, encoding.sequence_ids, strict=True):
            if sequence is None:
                runs[-1].append(token)
            elif sequence == len(runs) - 1:
                runs.append([])
        rebuilt = runs[0] + [
            t for text, run in zip(texts, runs[1:], strict=False) for t in self._read(text, 1) + run
        ]
        if len(runs) != len(texts) + 1 or rebuilt != encoding.ids:
            raise refusal(
                source.checkpoint, f"its tokenizer joins texts in an unknown way, as {encoding.tokens}"
            )
        return runs
